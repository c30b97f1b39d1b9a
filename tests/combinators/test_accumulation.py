import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.tokens import BATCHES, OPTIMIZERS, PARAMS, count, loss_fn, mesh_of, on_one_device
from tests.trees import assert_close, gradients, lenient, random_tree, train


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weighted_calls_equal_the_whole_batch(name):
    tx = gradtx.accumulate(OPTIMIZERS[name], np.int64(6))

    @jax.jit
    def step(params, state, part):
        updates, state = tx.update(
            jax.grad(loss_fn)(params, part), state, params, weight=count(part)
        )
        return gradtx.apply_updates(params, updates), state

    params, state = PARAMS, tx.init(PARAMS)
    for batch in BATCHES:
        for part in gradtx.minibatches(batch, 8, shuffle=False):  # the first is all padding
            params, state = step(params, state, part)
    assert_close((params, state.inner_state), on_one_device(name)[:2], 1e-4, 1e-5)


def test_it_matches_multi_steps_and_schedules_count_real_updates():
    params, grads = random_tree(0), gradients(12)
    inner = gradtx.adam(gradtx.linear_schedule(1.0, 0.0, 10))
    result, state = train(gradtx.accumulate(inner, 4), params, grads)
    with lenient():
        assert_close(result, train(optax.MultiSteps(inner, 4), params, grads)[0])
    assert_close(gradtx.metrics(state), {"learning_rate": 0.8})


def test_the_inner_optimizer_runs_once_a_window():
    runs = []

    def update(updates, state, params=None):
        jax.debug.callback(lambda: runs.append(1))
        return updates, state

    tx = gradtx.accumulate(optax.GradientTransformation(lambda _: (), update), 4)
    jax.block_until_ready(train(tx, random_tree(0), gradients(8)))
    jax.effects_barrier()
    assert len(runs) == 2


def test_a_window_with_no_weight_changes_nothing():
    tx = gradtx.accumulate(gradtx.adam(0.1), 1)
    updates, state = tx.update(jnp.nan, tx.init(0.0), weight=0)
    assert (updates, state.inner_state[0].count, state.grad_sum) == (0, 0, 0)


def test_windows_can_grow():
    tx = gradtx.accumulate(gradtx.sgd(1.0), lambda updates: updates + 1)
    assert train(tx, jnp.zeros(()), jnp.array([1.0, 2, 4, 10, 20, 30]))[0] == -(1 + 3 + 20)


@pytest.mark.parametrize("sharding_is", ["outside", "inside"])
def test_with_a_sharded_state(sharding_is):
    params, grads, lamb = random_tree(0), gradients(4), gradtx.lamb(0.1, max_grad_norm=1.0)
    if sharding_is == "outside":
        tx = gradtx.shard_optimizer(gradtx.accumulate(lamb, 2), "data")
    else:
        tx = gradtx.accumulate(gradtx.shard_optimizer(lamb, "data"), 2)
    mapped = jax.shard_map(
        lambda p, g: train(tx, p, g)[0], mesh=mesh_of(2), in_specs=jax.P(), out_specs=jax.P()
    )
    assert_close(
        jax.jit(mapped)(params, grads), train(gradtx.accumulate(lamb, 2), params, grads)[0]
    )
