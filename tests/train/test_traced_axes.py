"""`data_parallel` reads each weight's role from the loss, or checks what the optimizer assumed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import Axes
from tests.tokens import mesh_of
from tests.trees import assert_close, lenient

RNG = np.random.default_rng(0)
SHAPES = {"wte": (40, 8), "wpe": (6, 8), "up": (2, 8, 24), "down": (2, 12, 8), "lm_head": (8, 40)}
WEIGHTS = {name: (0.2 * RNG.normal(size=shape)).astype("f") for name, shape in SHAPES.items()}
BATCHES = RNG.integers(0, 40, (3, 64, 7))


def loss_fn(params, ids):
    def block(x, w):
        gate, value = jnp.split(x @ w[0], 2, -1)
        return x + (jax.nn.silu(gate) * value) @ w[1], None

    x = params["wte"][ids[:, :-1]] + params["wpe"][None]
    x, _ = jax.lax.scan(block, x, (params["up"], params["down"]))
    logits = x @ params.get("lm_head", params["wte"].T)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def recipe(method="muon", **options):
    return gradtx.large_batch_optimizer(64, 25, method=method, **options)


def trained(loss, params, tx, **given):
    dp = gradtx.data_parallel(loss, tx, mesh_of(2))
    with lenient():
        state = dp.init(params, **given)
        for batch in BATCHES:
            state, _ = dp.step(state, batch)
    return state.params


@pytest.mark.parametrize(
    ("method", "is_tied"), [("muon", True), pytest.param("shampoo", False, marks=pytest.mark.slow)]
)
def test_names_and_layouts_do_not_change_a_run(method, is_tied):
    params = {name: w for name, w in WEIGHTS.items() if name != "lm_head" or not is_tied}
    names = dict(
        zip(
            params, RNG.permutation(["bias", "scale", "kernel", "head", "x"]).tolist(), strict=False
        )
    )

    def plain(stored):
        return {name: stored[own].mT for name, own in names.items()}

    stored = {names[name]: w.mT for name, w in params.items()}
    ours = trained(lambda p, ids: loss_fn(plain(p), ids), stored, recipe(method), batch=BATCHES[0])
    table = Axes(inputs=0, outputs=1, kind="embedding")
    axes = {"wte": Axes(kind="tied") if is_tied else table, "wpe": table, "up": Axes(parts=2)}
    declared = trained(loss_fn, params, recipe(method, stacked=["up", "down"], axes=axes))
    assert_close(plain(ours), declared, 1e-3, 1e-4)


FLAT = {"wte": WEIGHTS["wte"], "w": WEIGHTS["up"][0], "lm_head": WEIGHTS["up"][1].T}


def flat_loss(params, ids):
    return jnp.sin(jnp.tanh(params["wte"][ids] @ params["w"]) @ params["lm_head"]).mean()


def test_declared_experts_that_all_see_every_token_need_no_batch():
    def loss(experts, ids):
        x = jnp.asarray(FLAT["wte"])[ids]
        return jnp.sin(jnp.einsum("ebti,eio->bto", jnp.stack([x, x**2]), experts)).mean()

    experts, tx = WEIGHTS["up"][:2], gradtx.muon(0.1, axes={"*": Axes(experts=0)})
    expected = trained(loss, experts, tx, batch=BATCHES[0])
    assert_close(trained(loss, experts, tx), expected, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("tx", "params", "loss", "cause"),
    [
        (
            recipe(),
            {"t": FLAT["wte"][:8], "w": FLAT["w"], "lm_head": FLAT["lm_head"]},
            lambda p, ids: flat_loss(p | {"wte": p["t"]}, ids % 8),
            r"""took "t" .* for .*kind='matrix'.* uses it as .*kind='embedding'""",
        ),
        (
            recipe(),
            FLAT,
            lambda p, ids: flat_loss(p, ids) + (p["wte"][ids] @ p["wte"].T).mean(),
            r"""took "wte" .* uses it as .*kind='tied'""",
        ),
        (
            optax.chain(gradtx.muon(0.1)),
            FLAT | {"w": FLAT["w"].T},
            lambda p, ids: flat_loss(p | {"w": p["w"].T}, ids),
            r"""took "w" .* uses it as Axes\(inputs=\(1,\), outputs=\(0,\)\)""",
        ),
    ],
    ids=["an embedding", "a tie", "an orientation"],
)
def test_with_no_batch_the_first_step_refuses_a_misreading(tx, params, loss, cause):
    dp = gradtx.data_parallel(loss, tx, mesh_of(2))
    for step in (dp.step, jax.jit(dp.step)):
        with (
            pytest.raises(ValueError, match=cause + r".*dp.init\(params, batch=batch\)"),
            lenient(),
        ):
            step(dp.init(params), BATCHES[0])
    with lenient():
        dp.lower(dp.init(params, batch=BATCHES[0]), BATCHES[0])


def test_a_declared_reading_and_a_harmless_one_are_accepted():
    def loss(params, ids):
        return flat_loss(
            params | {"w": params["w"].T, "wte": params["wte"] @ params["square"].T}, ids
        )

    params = FLAT | {"w": FLAT["w"].T, "square": np.eye(8, dtype="f")}
    dp = gradtx.data_parallel(loss, gradtx.muon(0.1, axes={"w": Axes(inputs=0)}), mesh_of(2))
    assert np.isfinite(dp.step(dp.init(params), BATCHES[0])[1]["loss"])


def test_shapes_are_enough_and_a_plan_leaves_the_run_alone():
    shapes = jax.eval_shape(lambda: (WEIGHTS, BATCHES[0]))
    dp = gradtx.data_parallel(loss_fn, recipe(), mesh_of(2))
    with lenient():
        assert dp.plan(*shapes).optimizer_flops > 0
        assert isinstance(dp.init(shapes[0], batch=shapes[1]).step, jax.ShapeDtypeStruct)
    with pytest.raises(ValueError, match=r"cannot tell the axes.*batch=batch"):
        dp.init(WEIGHTS)


@pytest.mark.parametrize("head", [None, "lm_head"])
@pytest.mark.parametrize("name", ["tok_emb", "shared"])
def test_a_table_of_any_name_trains_as_one_named_wte(name, head):
    """The head, if there is one, is stored as vocabulary × width."""

    def loss(table, params, ids):
        logits = (
            jnp.tanh(params[table][ids] @ params["h0"]["mix"]["kernel"]) @ params[head or table].T
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, 1)).mean()

    def run(table, **given):
        params = {table: WEIGHTS["wte"], "h0": {"mix": {"kernel": WEIGHTS["down"][0, :8]}}}
        params |= {head: WEIGHTS["lm_head"].T} if head else {}
        return trained(functools.partial(loss, table), params, recipe(), **given)[table]

    assert_close(run(name, batch=BATCHES[0]), run("wte"))


def test_lamb_keeps_optaxs_numbers():
    tx = gradtx.lamb(0.1)
    assert_close(trained(loss_fn, WEIGHTS, tx, batch=BATCHES[0]), trained(loss_fn, WEIGHTS, tx))
