"""`large_batch_optimizer` is the chain that its formula describes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train


def rates(tx, steps):
    def step(state, _):
        state = tx.update(1.0, state, 1.0)[1]
        return state, gradtx.metrics(state)["learning_rate"]

    return jax.lax.scan(step, tx.init(1.0), length=steps)[1]


MODEL = {
    "embed": (9, 4),
    "up": {"kernel": (4, 20), "bias": (20,)},
    "down": (20, 4),
    "head": (4, 7),
}


def by_hand(method, params, peak=0.018, beta=0.84, decay=0.02 / 0.018, head=96, tied=False):
    """The formula for 100 steps, from Optax's parts wherever it has them."""
    rise = {"shampoo": 2, "muon": 10, "adamw": 20}[method]
    adam = optax.scale_by_adam(beta, 0.95, 1e-12, nesterov=True)
    shampoo = functools.partial(gradtx.scale_by_shampoo, beta, beta, stronger=True)

    def steps(direction, size, decays=True):
        return optax.chain(direction, optax.scale(size), optax.add_decayed_weights(decay * decays))

    def hidden(inputs, outputs):
        root = min(1, 4 * outputs / inputs) ** 0.5
        muon = optax.chain(optax.contrib.muon(1.0, beta=beta, eps=1e-12), optax.scale(-1))
        options = {"shampoo": (shampoo(), 14 * root), "muon": (muon, 5 * root)}
        return steps(*options.get(method, (adam, 64 / inputs)))

    rms = float(np.sqrt(np.mean(np.square(params["embed"]))))
    by_token = shampoo(consistent_rms=2 * (4 / 9) ** 0.5)  # a spectral norm of 2√width
    table = steps(by_token if method == "shampoo" else adam, 30 * rms, False)
    parts = {"head": steps(adam, head / 4), "kernel": hidden(4, 20), "down": hidden(20, 4)}
    parts |= {"embed": parts["head"] if tied else table, "bias": adam}
    return optax.chain(
        optax.clip_by_global_norm(1e-3),
        optax.partition(parts, jax.tree.map_with_path(lambda path, _: path[-1].key, params)),
        optax.scale_by_learning_rate(
            lambda t: peak * jnp.minimum((t + 1) / (rise + 1), (100 - t) / (100 - rise))
        ),
    )


@pytest.mark.parametrize(
    ("options", "method", "settings"),
    [
        ({"batch_size": 128}, "shampoo", {}),
        ({"batch_size": 127}, "muon", {}),
        ({"batch_size": 4}, "adamw", {"peak": 0.004, "decay": 5}),
        ({"batch_size": 4, "tokens_per_example": 8}, "muon", {"peak": 0.004, "decay": 5}),
        ({"method": "adamw", "axes": {"embed": gradtx.Axes(kind="tied")}}, "adamw", {"tied": True}),
        (
            {"method": "muon", "learning_rate": 0.005, "momentum": 0.5, "weight_decay": 0.3},
            "muon",
            {"peak": 0.005, "beta": 0.5, "decay": 0.3},
        ),
        ({"method": "muon", "learning_rate_factors": {"head": 0.5}}, "muon", {"head": 48}),
    ],
)
def test_it_equals_its_formula(options, method, settings):
    shapes = {k: v for k, v in MODEL.items() if k != "head" or "tied" not in settings}
    tx = gradtx.large_batch_optimizer(**{"batch_size": 8192, "total_steps": 100} | options)
    params, grads = random_tree(0, shapes), gradients(30, shapes)
    with lenient():
        expected, _ = train(by_hand(method, params, **settings), params, grads)
    atol = 5e-3 if method == "shampoo" else 5e-5  # whitening enlarges rounding errors
    assert_close(train(tx, params, grads)[0], expected, rtol=1e-4, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["shampoo", "muon", "adamw"])
def test_a_step_changes_each_layers_outputs_alike_at_any_width(method):
    def changes(width):
        rng = np.random.default_rng(0)
        tokens, targets = rng.integers(0, 16, (2, 64))
        shapes = {"embed": (16, width), "hidden": (width, width), "head": (width, 16)}
        params = random_tree(0, shapes, scale=width**-0.5)
        params["head"] *= width**-0.5  # as in μP: a larger one magnifies the hidden layer's change

        def outputs(params):
            first = params["embed"][tokens] * width**0.5
            second = jnp.tanh(first) @ params["hidden"]
            return first, second, jnp.tanh(second) @ params["head"]

        grads = jax.grad(lambda p: -jax.nn.log_softmax(outputs(p)[2])[np.arange(64), targets].sum())
        tx = gradtx.large_batch_optimizer(64, 100, method=method, learning_rate=1e-3)
        moved = gradtx.apply_updates(
            params, jax.jit(first_update, static_argnums=0)(tx, params, grads(params))
        )
        return [np.std(a - b) for a, b in zip(outputs(moved), outputs(params), strict=True)]

    ratios = np.divide(changes(512), changes(32))
    assert 0.5 < ratios.min() <= ratios.max() < 2


@pytest.mark.parametrize("frozen", ["embed", "head"])
def test_freezing_a_leaf_leaves_the_others_steps(frozen):
    tx, params = gradtx.large_batch_optimizer(128, 100, max_grad_norm=np.inf), random_tree(0, MODEL)
    expected = first_update(tx, params, params) | {frozen: 0 * params[frozen]}
    assert_close(first_update(gradtx.chain(tx, gradtx.freeze(frozen)), params, params), expected)


def test_optax_can_map_over_its_state():
    tx, params = gradtx.large_batch_optimizer(8192, 100), random_tree(0, MODEL)
    sums = optax.tree_map_params(
        tx,
        lambda moment, param: moment + param if hasattr(moment, "shape") else moment,
        tx.init(params),
        params,
        is_leaf=lambda node: isinstance(node, optax.MaskedNode),
    )
    adam = sums[1].recipe_2[0].inner_states["adamw"].inner_state
    assert_close(adam.mu["head"], params["head"])


def test_the_rate_rises_holds_and_falls():
    tx = gradtx.large_batch_optimizer(8, 8, learning_rate=6.0, warmup_steps=2, decay_steps=3)
    assert_close(rates(tx, 9), np.array([2, 4, 6, 6, 6, 6, 4, 2, 0]))


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_every_step_of_a_very_short_run_moves_and_none_erases(steps):
    each = rates(gradtx.large_batch_optimizer(10**6, steps), steps)
    assert each.min() > 0 and each.max() <= 0.0361


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_steps": 0}, "total_steps must be"),
        ({"warmup_steps": 101}, "do not fit"),
        ({"decay_steps": 101}, "do not fit"),
        ({"learning_rate": lambda step: 1.0, "warmup_steps": 5}, "its own warm-up"),
        ({"momentum": 1}, "momentum must be"),
        ({"learning_rate_factors": {"bias": 2}}, "each key of"),
        ({"method": "lion"}, "method must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"^large_batch_optimizer: .*{message}"):
        gradtx.large_batch_optimizer(**{"batch_size": 64, "total_steps": 100} | options)


@pytest.mark.parametrize("method", ["shampoo", "muon", "adamw"])
def test_only_true_matrices_decay(method):
    shapes = {
        "kernel": (2, 2),
        "bias": (2, 2),
        "shift": (2, 1, 1),
        "table": (2, 2),
        "gains": (2, 2),
    }
    params = random_tree(0, shapes)
    tx = gradtx.large_batch_optimizer(64, 100, method=method, exclude="table", stacked="gains")
    updates = first_update(tx, params, jax.tree.map(jnp.zeros_like, params))
    assert [path for path, update in updates.items() if update.any()] == ["kernel"]
