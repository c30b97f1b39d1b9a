"""Meshes and placements that users bring: each trains as they mean it, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from tests.tokens import mesh_of
from tests.trees import assert_close

P = jax.P
W, X = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("f")


def loss_fn(w, x):
    return jnp.tanh(x @ w).mean()


def replicas():
    return jax.make_mesh((2, 4), ("replica", "fsdp"), (AxisType.Auto,) * 2)


def test_an_explicit_loss_gets_a_replicated_scale_as_it_was_placed():
    def scaled(params, x, **annotation):
        return jnp.tanh(jnp.dot(x * params["scale"][None], params["w"], **annotation)).mean()

    mesh, params = jax.make_mesh((4,), ("data",)), {"w": W, "scale": W[0]}
    dp = gradtx.data_parallel(
        lambda params, x: scaled(params, x, out_sharding=P("data")),
        gradtx.sgd(1.0, 0.9),
        mesh,
        2,
        shard="params",
        explicit_sharding=True,
    )
    with jax.set_mesh(mesh):
        placed = jax.device_put(params, {"w": P("data"), "scale": P()})
    state, _ = dp.step(dp.init(placed), X)
    assert_close(state.params, jax.tree.map(jnp.subtract, params, jax.grad(scaled)(params, X)))


def test_a_mesh_axis_that_nothing_uses_is_refused():
    dp = gradtx.data_parallel(
        loss_fn, gradtx.sgd(1.0), replicas(), axis_name="fsdp", shard="params"
    )
    state = dp.init(W)
    for call in (lambda: dp.step(state, X), lambda: dp.plan(W, X)):
        with pytest.raises(ValueError, match=r"nothing uses the mesh axis 'replica'.*axis_name="):
            call()


@pytest.mark.parametrize("user", ["a constraint", "a keyword", "a closure"])
def test_an_axis_that_only_the_loss_uses_is_allowed(user):
    mesh = replicas()
    frozen = jax.device_put(W, NamedSharding(mesh, P("replica")))

    def adapted(w, x, base=frozen if user == "a closure" else W):
        x = (
            jax.lax.with_sharding_constraint(x, P("fsdp", "replica"))
            if user == "a constraint"
            else x
        )
        return loss_fn(base + w, x)

    dp = gradtx.data_parallel(adapted, gradtx.sgd(1.0), mesh, axis_name="fsdp")
    loss_args = {"base": frozen} if user == "a keyword" else None
    assert_close(dp.step(dp.init(W), X, loss_args=loss_args)[1]["loss"], loss_fn(2 * W, X))


def test_the_state_of_weights_placed_on_one_data_axis_is_split_over_the_others_too():
    mesh = replicas()
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0, 0.9), mesh, 2, axis_name=mesh.axis_names)
    state, _ = dp.step(dp.init(jax.device_put(W, NamedSharding(mesh, P("fsdp")))), X)
    assert state.params.sharding.spec == P("fsdp")
    assert jax.tree.leaves(state.opt_state)[0].addressable_data(0).size == W.size / 8
    assert_close(state.params, W - jax.grad(loss_fn)(W, X))


def test_init_says_which_large_leaves_it_cannot_shard():
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(3), shard="params")
    with pytest.warns(UserWarning, match=r'cannot shard "w" of shape \(128, 512\)') as caught:
        dp.init({"w": np.ones((128, 512), "f")})
    assert caught[0].filename == __file__


def test_moments_in_host_memory_are_refused():
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0, 0.9), mesh_of(2))
    state = dp.init(W)
    moved = jax.tree.map(
        lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), state.opt_state
    )
    with pytest.raises(ValueError, match=r"state.opt_state.* is in pinned_host memory"):
        dp.step(state._replace(opt_state=moved), X)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_sparse_lookup_sends_rows_and_not_the_table(microbatches):
    def looked_up(table, ids):
        return jnp.sin(table[ids]).mean()

    table, ids = np.random.default_rng(0).normal(size=(4096, 8)).astype("f"), np.arange(16) ** 3
    dp = gradtx.data_parallel(looked_up, gradtx.sgd(1.0), mesh_of(4), microbatches, shard="params")
    assert dp.plan(table, ids).sent < table.nbytes / 20
    assert_close(dp.step(dp.init(table), ids)[0].params, table - jax.grad(looked_up)(table, ids))


def test_an_inner_jit_keeps_its_shardings():
    mesh = replicas()
    layer = jax.jit(jnp.dot, out_shardings=NamedSharding(mesh, P("fsdp", "replica")))
    dp = gradtx.data_parallel(
        lambda w, x: jnp.tanh(layer(x, w)).mean(), gradtx.sgd(1.0), mesh, 2, axis_name="fsdp"
    )
    assert '[{"fsdp"}, {"replica"}]' in dp.lower(dp.init(W), X).as_text()
    assert_close(dp.step(dp.init(W), X)[0].params, W - jax.grad(loss_fn)(W, X))


def test_a_constraint_in_a_backward_rule_alone():
    pinned = jax.custom_vjp(lambda x: x)
    pinned.defvjp(
        lambda x: (x, None), lambda _, g: (jax.lax.with_sharding_constraint(g, P("data")),)
    )
    dp = gradtx.data_parallel(
        lambda w, x: jnp.tanh(pinned(x @ w)).mean(), gradtx.sgd(1.0), mesh_of(4), 2
    )
    assert_close(dp.step(dp.init(W), X)[0].params, W - jax.grad(loss_fn)(W, X))
