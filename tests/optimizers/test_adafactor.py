"""Adafactor gives Optax's numbers however its factors are sharded."""

import ast
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import gradtx
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train

P = jax.P
# Halved, "tall" has its longest axis elsewhere, and "edge" is too short to factor.
SHAPES = {"tall": (12, 8), "edge": (8, 8), "cube": (8, 8, 8), "thin": (16, 2), "bias": (8,)}
SPECS = dict.fromkeys(SHAPES, P()) | {"tall": P("model"), "edge": P(None, "model")}
PARAMS, GRADS = random_tree(0, SHAPES), gradients(5, SHAPES)


def build(library):
    return library.adafactor(0.1, 8, momentum=0.5, weight_decay_rate=0.01)


def expected():
    with lenient():
        return train(build(optax), PARAMS, GRADS)[0]


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (getattr(AxisType, kind),) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["bare", "in Optax's chain"])
def test_under_shard_optimizer(wrap, check_vma):
    tx = gradtx.shard_optimizer(wrap(build(gradtx)), "data", elementwise=True, param_specs=SPECS)
    mesh = mesh_of("Auto")
    shards, options = (
        gradtx.state_specs(tx, PARAMS, mesh, SPECS),
        {"mesh": mesh, "check_vma": check_vma},
    )

    @jax.jit
    @jax.shard_map(in_specs=(SPECS, shards, SPECS), out_specs=(SPECS, shards), **options)
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state

    params = PARAMS
    state = jax.jit(jax.shard_map(tx.init, in_specs=(SPECS,), out_specs=shards, **options))(params)
    for t in range(5):
        params, state = step(params, state, jax.tree.map(lambda g, t=t: g[t], GRADS))
    assert_close(params, expected())
    assert_close(jax.tree.leaves(state), jax.tree.leaves(train(build(gradtx), PARAMS, GRADS)[1]))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh_with_a_model_axis(kind):
    def loss_fn(params, batch):
        return sum(jnp.sum(params[k] * batch[k].mean(0)) for k in params)

    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        placed = jax.device_put(PARAMS, SPECS)
        own = jax.jit(lambda p: first_update(build(gradtx), p, p))(placed)
    assert_close(own, first_update(build(gradtx), PARAMS, PARAMS))
    dp = gradtx.data_parallel(loss_fn, build(gradtx), mesh)
    state = dp.init(placed)
    for t in range(5):
        state, _ = dp.step(state, jax.tree.map(lambda g, t=t: np.stack([g[t]] * 2), GRADS))
    assert_close(state.params, expected())
    factors = state.opt_state[0]
    assert factors.v_col["tall"].shape == (12, 1)
    assert factors.v_col["tall"].sharding.spec == P("model")
    assert factors.v_row["tall"].sharding.spec == P(None, "data")


def test_factors_leave_boxes_whose_sharding_would_not_fit():
    tx = gradtx.adafactor(0.1, 4)
    boxed = {"w": nn.Partitioned(jnp.ones((8, 4)), (None, "model"))}
    assert isinstance(tx.init(boxed)[0].v_col["w"], jax.Array)
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(mesh_of("Auto")), lenient():
        model = nnx.Linear(8, 4, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close(model.kernel[...], np.full((8, 4), 0.9))


def test_an_offset_beyond_the_count_is_finite():
    assert_close(first_update(gradtx.adafactor(0.5, decay_offset=100), 2.0, 3.0), -1.0)


def test_it_is_written_with_public_names():
    source = ast.parse(inspect.getsource(inspect.getmodule(gradtx.adafactor)))
    imports = [node for node in source.body if isinstance(node, ast.ImportFrom)]
    # gradtx.base has argument checks and arithmetic, and nothing of the engine.
    ours = [n for n in imports if n.module.startswith("gradtx") and "gradtx.base" not in n.module]
    type_aliases = {"AxesByGlob", "Choice", "Moments"}
    assert {name.name for node in ours for name in node.names} - type_aliases <= set(gradtx.__all__)
