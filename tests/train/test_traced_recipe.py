"""What `large_batch_optimizer` does once it has the traced loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.engine.declarations import instances
from gradtx.states import MuonState, ShampooState, WhitenedMuonState
from tests.tokens import mesh_of
from tests.trees import assert_close, lenient, random_tree

IDS = np.random.default_rng(0).integers(0, 12, (64, 9))
PARAMS = random_tree(
    0, {"wte": (12, 4), "up": (4, 32), "down": (32, 4), "head": (4, 12)}, scale=0.1
)


def outputs(params, ids):
    first = params["wte"][ids]
    second = jnp.tanh(first @ params["up"]) @ params["down"]
    return first, second, (first + second) @ params["head"]


def loss_fn(params, ids):
    logits = outputs(params, ids[:, :-1])[-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def trainer(batch_size=64, loss=loss_fn, **options):
    return gradtx.data_parallel(
        loss, gradtx.large_batch_optimizer(batch_size, 100, **options), mesh_of(1)
    )


def method_of(state):
    kinds = {"whitened": WhitenedMuonState, "shampoo": ShampooState, "muon": MuonState}
    used = (
        k
        for k, v in kinds.items()
        if any(x.ndim for x in jax.tree.leaves([*instances(state, v).values()]))
    )
    return next(used, "adamw")


@pytest.mark.parametrize(
    ("width", "length", "examples", "method"),
    [
        (64, 32, 2, "adamw"),
        (64, 32, 8, "muon"),
        (64, 32, 16, "whitened"),
        (4096, 32, 256, "adamw"),
        (4096, 2048, 8, "whitened"),
    ],
)
def test_the_tokens_in_the_trace_choose_the_method(width, length, examples, method):
    sizes = {
        "wte": (256, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
        "head": (width, 256),
    }
    shapes = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}
    with lenient():
        state = trainer(examples).init(
            shapes, batch=jax.ShapeDtypeStruct((2, length + 1), jnp.int32)
        )
    assert method_of(state.opt_state) == method


def stepped(dp, state=None, steps=2, **given):
    with lenient():
        first = dp.init(PARAMS, batch=IDS, **given)
        state = first if state is None else state
        for _ in range(steps):
            state, _ = dp.step(state, IDS)
    return state


def by_hand(direction, sizes, warmup, decay):
    rate = lambda t: 0.016 * jnp.minimum((t + 1) / (warmup + 1), (100 - t) / (100 - warmup))  # noqa: E731
    return gradtx.chain(
        gradtx.clip_by_global_norm(1e-3),
        direction,
        optax.stateless(lambda updates, _: {name: sizes[name] * x for name, x in updates.items()}),
        gradtx.add_decayed_weights(decay / 0.016, exclude="wte"),
        gradtx.scale_by_learning_rate(rate),
    )


RMS = {name: float(np.sqrt(np.mean(np.square(x)))) for name, x in PARAMS.items()}


def test_the_whitened_recipe_equals_its_formula():
    sizes = {name: 14 * (RMS[name] * len(x) ** 0.5) ** 0.25 for name, x in PARAMS.items()}
    sizes |= {
        "down": sizes["down"] * 0.5**0.5,
        "head": sizes["head"] * 20 / 14,
        "wte": 55 * RMS["wte"] * 12**0.5,
    }
    tx = by_hand(gradtx.scale_by_whitened_muon(0.84), sizes, 3, 0.02)
    expected = stepped(gradtx.data_parallel(loss_fn, tx, mesh_of(1)))
    assert_close(stepped(trainer()).params, expected.params, 1e-4, 1e-5)


def test_traced_adamw_with_batch_statistics_equals_its_formula():
    def loss(params, ids, model_state):
        return loss_fn(params, ids), outputs(params, ids)[1].mean((0, 1))

    sizes = {"wte": 30 * RMS["wte"], "up": 13 / 2, "down": 13 / 32**0.5, "head": 20 / 2}
    tx = by_hand(optax.scale_by_adam(0.84, 0.95, 1e-12, nesterov=True), sizes, 20, 0.06)
    found, expected = (
        stepped(dp, model_state=jnp.zeros(4)).params
        for dp in (trainer(loss=loss, method="adamw"), gradtx.data_parallel(loss, tx, mesh_of(1)))
    )
    assert_close(found, expected, 1e-4, 1e-5)


def test_a_stored_run_goes_on_with_its_method_named_and_a_whitened_one_needs_the_trace():
    with lenient():
        old = trainer().init(PARAMS)
        assert method_of(stepped(trainer(method="muon"), old, 1).opt_state) == "muon"
        state = trainer().init(PARAMS, batch=IDS)
        with pytest.raises(
            ValueError, match=r"with the traced loss.*dp.init\(params, batch=batch\)"
        ):
            trainer().step(state, IDS)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_resuming_without_the_batch_is_refused(batch_size, tmp_path):
    with lenient():
        gradtx.save(tmp_path, trainer(batch_size).init(PARAMS, batch=IDS))
        axes = gradtx.find_axes(PARAMS, loss_fn, IDS)
        with pytest.raises(ValueError, match="a batch only if that run did"):
            gradtx.restore(tmp_path, trainer(batch_size, axes=axes).init(PARAMS))


def test_a_large_table_alone_does_not_pay_for_whitening():
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in PARAMS.items()}
    shapes["wte"] = jax.ShapeDtypeStruct((2**20, 4), jnp.float32)
    with lenient():
        assert method_of(trainer(4096).init(shapes, batch=IDS).opt_state) == "adamw"


@pytest.mark.slow
def test_a_whitened_step_changes_each_layers_outputs_alike_at_any_width():
    def changes(width):
        shapes = {
            "wte": (12, width),
            "up": (width, width),
            "down": (width, width),
            "head": (width, 12),
        }
        params = random_tree(0, shapes, scale=width**-0.5)
        params["wte"] *= width**0.5
        ids = np.random.default_rng(0).integers(0, 12, (64, 9))
        dp = trainer(method="whitened", learning_rate=1e-3)
        with lenient():
            moved = dp.step(dp.init(params, batch=ids), ids)[0].params
        own = ({**params, name: moved[name]} for name in ("wte", "down", "head"))
        return [np.std(outputs(x, ids)[n] - outputs(params, ids)[n]) for n, x in enumerate(own)]

    ratios = np.divide(changes(256), changes(32))
    assert 0.5 < ratios.min() <= ratios.max() < 2
