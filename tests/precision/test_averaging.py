"""`average_weights`, against the weighted mean of the weights that a run passes through."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
from tests import tokens
from tests.trees import SHAPES, assert_close, assert_equal, gradients, lenient, random_tree, train


def mean_of(history, decay):
    weights = decay ** np.arange(len(history))[::-1]
    return jax.tree.map(lambda *x: np.average(np.array(x, float), 0, weights), *history)


def history_of(tx, params, grads):
    state, history = tx.init(params), []
    for step in range(len(jax.tree.leaves(grads)[0])):
        one = jax.tree.map(lambda g, step=step: g[step : step + 1], grads)
        params, state = train(tx, params, one, state)
        history.append(params)
    return history, state


def averaged(tx):
    return gradtx.average_weights(tx, 0.8)


@pytest.mark.parametrize(
    "tx",
    [
        averaged(gradtx.lamb(0.1)),
        averaged(optax.lion(0.1)),
        gradtx.chain(averaged(gradtx.scale_by_adam()), optax.scale(-0.1)),
        optax.chain(optax.clip(1.0), averaged(gradtx.sgd(0.1))),
        gradtx.partition(
            {"a": averaged(gradtx.sgd(0.1)), "b": averaged(gradtx.adam(0.1))},
            {"gain": "a", "*": "b"},
        ),
        gradtx.narrow_moments(averaged(gradtx.adam(0.1)), 8),
    ],
    ids=["gradtx", "optax", "followed", "in optax", "partition", "8 bits"],
)
def test_it_is_the_debiased_average_of_the_weights_after_each_update(tx):
    with lenient():
        history, state = history_of(tx, random_tree(0), gradients(4))
    assert_close(gradtx.averaged_params(state), mean_of(history, 0.8))


@pytest.mark.compiler
def test_it_averages_the_master_weights_of_bfloat16_parameters():
    tx, w = gradtx.average_weights(gradtx.sgd(1e-4), 0.999), jnp.ones(3, jnp.bfloat16)
    params, state = train(gradtx.chain(tx, gradtx.scale(0.5)), w, jnp.ones((10, 3), w.dtype))
    assert_equal(params, w)
    expected = mean_of([np.full(3, 1 - 5e-5 * t) for t in range(1, 11)], 0.999)
    assert_close(gradtx.averaged_params(state), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("shard", ["state", "params"])
def test_data_parallel_shards_it_and_evaluates_it(shard):
    tx = gradtx.chain(averaged(gradtx.adam(0.1)), gradtx.freeze("head"))
    dp = gradtx.data_parallel(tokens.loss_fn, tx, tokens.mesh_of(3), shard=shard)
    state, history = dp.init(tokens.PARAMS), []
    for batch in tokens.BATCHES:
        state, _ = dp.step(state, batch)
        history.append(jax.device_get(state.params))
    own, expected = state.opt_state[0], mean_of(history, 0.8)
    assert own.average["mix"].sharding == own.inner_state[0].mu["mix"].sharding
    assert not own.average["mix"].is_fully_replicated and not jax.tree.leaves(own.average["head"])
    assert_close(gradtx.averaged_params(state), expected)
    averages, used_up = gradtx.averaged_params(state), state.params
    state, _ = dp.step(state, batch)
    with pytest.raises(ValueError, match="already given to a step"):
        dp.evaluate(state, [batch], params=used_up)
    loss = dp.evaluate(state, [batch], params=averages)
    assert_close(loss, tokens.loss_fn(jax.tree.map(np.float32, expected), batch))


def test_adopt_state_starts_an_average_during_a_run_and_carries_one():
    tx, params = gradtx.adam(0.1), random_tree(0)
    params, state = train(tx, params, gradients(2))
    state = gradtx.adopt_state(averaged(tx).init(params), state)
    params, state = train(averaged(tx), params, gradients(1), state)
    assert_close(gradtx.averaged_params(state), params)
    assert_equal(gradtx.adopt_state(averaged(tx).init(random_tree(1)), state)[:2], state[:2])


def test_what_it_cannot_see_or_tell_is_refused():
    tx, params = averaged(gradtx.sgd(0.1)), random_tree(0, SHAPES)
    with pytest.raises(ValueError, match="would not see a later transform"):
        optax.chain(tx, optax.scale(2.0)).init(params)
    with pytest.raises(ValueError, match="Put average_weights around schedule_free"):
        optax.contrib.schedule_free(tx, 0.1).init(params)
    with pytest.raises(ValueError, match="later transform would be lost"):
        train(gradtx.chain(gradtx.skip_nonfinite(tx), gradtx.scale(2.0)), params, gradients(1))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
    for state, message in [
        (gradtx.sgd(0.1).init(params), "has no average"),
        ([averaged(tx).init(params)], "several averages"),
        (gradtx.chain(tx, gradtx.freeze("gain")).init(params), "pass params"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradtx.averaged_params(state)
    with pytest.raises(ValueError, match="in the average but None in params"):
        gradtx.averaged_params(tx.init(params), {"params": params})


def test_a_leaf_that_thaws_is_averaged_from_its_current_value():
    def loss_fn(params, x, key):
        return 0 * x.mean() * sum(params.values())

    frozen = averaged(gradtx.chain(gradtx.sgd(0.1), gradtx.freeze("a")))
    old, new = (gradtx.data_parallel(loss_fn, tx) for tx in (frozen, averaged(gradtx.sgd(0.1))))
    state, _ = old.step(old.init({"a": 5.0, "b": 1.0}, key=jax.random.key(0)), np.ones(8, "f"))
    state, _ = new.step(gradtx.adopt_state(new.init({"a": 0.0, "b": 0.0}), state), np.ones(8, "f"))
    assert_close(gradtx.averaged_params(state), {"a": 5, "b": 1})


def test_nnx_merges_the_average_as_parameters():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, averaged(gradtx.sgd(0.1)), wrt=nnx.Param)
    merged = nnx.merge(nnx.graphdef(model), gradtx.averaged_params(optimizer.opt_state))
    assert_equal(nnx.state(merged, nnx.Param), nnx.state(model, nnx.Param))


@pytest.mark.parametrize(
    "holding_back",
    [
        lambda tx: gradtx.accumulate(tx, 8),
        lambda tx: optax.MultiSteps(tx, 8),
        lambda tx: gradtx.chain(tx, optax.apply_every(8), gradtx.scale(1 / 8)),
        lambda tx: gradtx.skip_nonfinite(gradtx.accumulate(gradtx.accumulate(tx, 2), 4)),
        lambda tx: gradtx.accumulate(gradtx.partition({"a": tx}, "a"), 8),
    ],
    ids=["accumulate", "MultiSteps", "apply_every", "nested", "around groups"],
)
def test_calls_that_only_accumulate_do_not_count(holding_back):
    tx = gradtx.average_weights(holding_back(gradtx.sgd(1.0)), 0.9)
    with lenient():
        w, state = train(tx, jnp.zeros(()), jnp.ones(8 * 20 + 3))
    assert_close((w, gradtx.averaged_params(state)), (-20, mean_of(-np.arange(1, 21), 0.9)))
    assert_close(gradtx.averaged_params(state), -13.77, atol=0.005)


@pytest.mark.parametrize(
    "skipping", [gradtx.skip_nonfinite, lambda tx: optax.apply_if_finite(tx, 9)]
)
def test_skipped_steps_do_not_count(skipping):
    with lenient():
        _, state = train(
            averaged(skipping(gradtx.sgd(1.0))), 0.0, jnp.array([1, np.nan, np.inf, 1])
        )
    assert_close(gradtx.averaged_params(state), mean_of([-1, -2], 0.8))


@pytest.mark.compiler
@pytest.mark.parametrize("start", [1, -0.9995, 1 + 1j])
def test_a_slow_average_reaches_weights_that_rest(start):
    tx, w = gradtx.average_weights(gradtx.sgd(1.0), 0.9999), jnp.full(16, start + 0.0)
    grads = jnp.zeros((200_000, 16), w.dtype).at[100_000].set(-1e-3 * start)
    w, state = train(tx, w, grads[:110_000])
    assert_close((gradtx.averaged_params(state) / start).mean(), 1.000632, 0, 1e-5)
    w, state = train(tx, w, grads[110_000:], state)
    assert_close(gradtx.averaged_params(state), np.full(16, 1.001 * start), rtol=3e-7, atol=0)


@pytest.mark.parametrize("library", [gradtx, optax])
def test_a_group_that_accumulates_by_itself_is_refused_and_its_state_can_be_moved(library):
    def groups(first, second):
        return library.partition({"a": first, "b": second}, {"a": "a", "b": "b"})

    params, often = {"a": jnp.zeros(()), "b": jnp.zeros(())}, gradtx.sgd(1.0)
    tx = averaged(groups(often, seldom := gradtx.accumulate(often, 2)))
    with pytest.raises(ValueError, match="Put average_weights inside each group"):
        tx.update(params, tx.init(params), params)
    new = groups(averaged(often), averaged(seldom))
    state = gradtx.adopt_state(new.init(params), tx.init(params))
    _, state = train(new, params, dict.fromkeys("ab", jnp.ones(4)), state)
    expected = {"a": mean_of([-1, -2, -3, -4], 0.8), "b": mean_of([-1, -2], 0.8)}
    assert_close(gradtx.averaged_params(state), expected)
