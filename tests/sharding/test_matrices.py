"""`per_matrix` gives one device's result and state, however its leaves are sharded."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx.engine import as_stage
from gradtx.optimizers.matrix_rule import PerMatrix
from gradtx.sharding import block_devices, buckets, exchange
from gradtx.sharding.programs import collectives
from gradtx.testing import check_transform
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal, first_update, lenient, random_tree

P, Axes = jax.P, gradtx.Axes


@gradtx.declare_state("mine", gram="block", total="block")
class State(NamedTuple):
    gram: Any
    total: Any


def rule(g, matrix, *, gram, total, mean):
    """Any element in a wrong place, or any state with a wrong block, changes the result."""
    gram = gram / 2 + jnp.cumsum(g, 0).T @ mean / len(g)
    return g @ gram + total * matrix.inputs / matrix.outputs, {"gram": gram, "total": g.sum()}


def first_state(blocks):
    return State(blocks.each(lambda g: jnp.eye(g.shape[1])), blocks.each(lambda g: 1.0))


def mine(block_size=4, **told):
    beside = {"mean": gradtx.ema(0.5)}
    return gradtx.per_matrix(rule, init=first_state, beside=beside, block_size=block_size, **told)


# Each leaf's shape, axes and sharding over a mesh of 4 × 2.
LEAVES = {
    "layers": ((8, 8, 6), Axes(layers=0), P(None, "data")),
    "late layers": ((6, 8, 8), Axes(layers=1), P("model", None, "data")),
    "few layers": ((3, 8, 8), Axes(layers=0), P(None, ("model", "data"))),
    "many columns": ((4, 15), Axes(), P("data")),
    "many rows": ((30, 8), Axes(), P(None, "data")),
    "experts": ((2, 8, 4, 5), Axes(layers=0, experts=1), P(None, "model", "data")),
    "whole experts": ((4, 5, 6), Axes(experts=0), P("data")),
    "heads": ((2, 4, 6), Axes(inputs=(0, 1)), P("model", "data")),
    "fused": ((6, 12), Axes(parts=(6, 3, 3)), P(None, "data")),
    "odd": ((5, 3), Axes(), P()),
    "twin 1": ((8, 3), Axes(), P("data")),
    "twin 2": ((8, 3), Axes(), P("data")),
    "bias": ((8,), Axes(), P("data")),
}
SHAPES, AXES, SPECS = ({name: leaf[i] for name, leaf in LEAVES.items()} for i in range(3))
GRADS = [random_tree(seed, SHAPES) for seed in range(2)]
TX = mine(axes=AXES)


def two_steps(init, update, grads):
    return update(grads[1], update(grads[0], init(grads[0]))[1])


@pytest.fixture(scope="module")
def expected():
    return two_steps(jax.jit(TX.init), jax.jit(TX.update), GRADS)


@pytest.fixture
def small_memory(monkeypatch):
    """Makes these leaves count as large."""
    monkeypatch.setattr(buckets, "_BUCKET", 6)
    monkeypatch.setattr(exchange, "_BATCH", 100)
    monkeypatch.setattr(block_devices, "_TOO_LARGE_TO_GATHER", 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
def test_one_device_follows_the_rule_block_by_block(expected):
    grads = [np.pad(g["late layers"][:, 5], [(0, 2), (0, 0)])[4:, :4] for g in GRADS]
    state = {"gram": np.eye(4), "total": 1}
    for g, mean in zip(grads, (grads[0], (grads[0] + 2 * grads[1]) / 3), strict=True):
        with lenient():
            update, state = rule(g, gradtx.Matrix(6, 8, 4), mean=mean, **state)
    assert_close(expected[0]["late layers"][4:, 5, :4], update[:2], atol=1e-5)
    assert_close(expected[1].own.gram["late layers"][5, 1, 0], state["gram"])
    assert_equal(expected[0]["bias"], GRADS[1]["bias"])


@pytest.mark.slow
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("mode", ["Explicit", "Auto", "shard_map"])
def test_any_sharding_gives_one_devices_updates_and_state(mode, large, expected, request):
    if large:
        request.getfixturevalue("small_memory")
    kind = AxisType.Explicit if mode == "Explicit" else AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("data", "model"), (kind,) * 2)
    grads = jax.device_put(GRADS, [{k: NamedSharding(mesh, s) for k, s in SPECS.items()}] * 2)
    init, update = TX
    if mode == "shard_map":
        tx = gradtx.shard_optimizer(TX, "data", param_specs=SPECS)
        specs = SPECS, gradtx.state_specs(tx, GRADS[0], mesh, SPECS)
        init = jax.jit(jax.shard_map(tx.init, mesh=mesh, in_specs=(SPECS,), out_specs=specs[1]))
        update = jax.shard_map(tx.update, mesh=mesh, in_specs=specs, out_specs=specs)
    actual = two_steps(init, jax.jit(update), grads)
    assert_close(actual, expected, atol=2e-5)
    if mode != "Auto":
        placed = jax.tree.map(
            lambda x: x.sharding.shard_shape(x.shape), (init(grads[0]), actual[1])
        )
        assert placed[0] == placed[1] and placed[0].own.gram["layers"] == (2, 2, 2, 4, 4)


def test_it_conforms():
    check_transform(mine())


def trainer(tx, devices, shard):
    def loss_fn(params, x):
        return x.mean() * sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(params))

    return gradtx.data_parallel(loss_fn, tx, mesh_of(devices), shard=shard)


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["none", "state", "params"])
def test_no_device_repeats_anothers_matrix(shard):
    shapes = {"blocks": (8, 12, 8), "others": [(16, 16)] * 4}
    tx, params = gradtx.shampoo(0.1, stacked="blocks"), random_tree(0, shapes)
    alone, each = (trainer(tx, n, shard).plan(params, np.ones(4)).optimizer_flops for n in (1, 4))
    assert alone == 4 * each > 0


@pytest.mark.compiler
def test_under_fsdp_only_the_gradient_momentum_and_update_travel():
    dp = trainer(gradtx.shampoo(0.1, stacked="blocks"), 4, "params")
    params = random_tree(0, {"blocks": (8, 128, 64), "bias": (3,)})
    text = dp.lower(dp.init(params), np.ones(4)).compile().as_text()
    sent = [each for each in collectives(text) if each.result_bytes > 100]
    assert {each.kind for each in sent} == {"all-to-all"}
    assert sum(each.result_bytes for each in sent) == 3 * (4 * 8 * 128 * 64) / 4


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["own", "in Optax's chain"])
def test_an_accelerators_skipped_step_keeps_the_state_with_no_branch(wrap, request):
    tx = wrap(gradtx.chain(mine(), gradtx.sgd(0.1)))
    on_cpu, dp = trainer(tx, 2, "params"), trainer(tx, 2, "params")
    expected, _ = on_cpu.step(on_cpu.init(random_tree(0)), np.ones(2))
    request.getfixturevalue("accelerator_branches")
    start = dp.init(random_tree(0))
    assert not re.search(r"stablehlo\.(case|if)", dp.lower(start, np.ones(2)).as_text())
    first = jax.tree.map(np.array, start.opt_state)
    state, _ = dp.step(start, np.full(2, np.nan))
    assert_equal(state.opt_state, first)
    assert_close(dp.step(state, np.ones(2))[0].opt_state, expected.opt_state)


def test_the_recipe_updates_its_blocks_in_place_too():
    assert as_stage("tx", gradtx.large_batch_optimizer(64, 9)).holds(PerMatrix)


def test_a_fused_matrix_in_nnx():
    model = nnx.Linear(4, 6, rngs=nnx.Rngs(0))
    tx, params = mine(axes={"kernel": Axes(parts=(4, 2))}), nnx.to_pure_dict(nnx.state(model))
    with lenient():
        nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(
            model, nnx.Optimizer(model, tx, wrt=nnx.Param)
        )
    assert_close(model.kernel[...], params["kernel"] + first_update(tx, params, params)["kernel"])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: (mine(2), mine(4)), ValueError, 'does not fit "dense/kernel"'),
        (lambda: [gradtx.per_matrix(lambda g, m: (g.T, {}))] * 2, TypeError, "of the shapes"),
    ],
)
def test_mistakes_are_named(make, error, message):
    (first, second), params = make(), random_tree(0)
    with pytest.raises(error, match=f"^per_matrix: .*{message}"):
        second.update(params, first.init(params))
