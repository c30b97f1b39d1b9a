"""Auxiliary outputs are those of the whole batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.train.losses import stepped
from tests.trees import assert_close

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"span_devices": False}], ids=str)
def test_auxiliary_maxima_and_sums(options):
    def loss_fn(w, x):
        y = w * x
        aux = {"max": jnp.abs(y).max(), "min": y.min(), "sum": y.sum(), "mean": y.mean(), "each": y}
        return y.mean(), aux | {
            "longest": y.astype(int).max(),
            "count": (y > 2).sum(),
            "load": jnp.zeros(2).at[(y > 2).astype(int)].add(1.0),
            "peaks": jnp.stack([y.max(), (-y).max()]) / 2,
            "all": jnp.all(y < 9),
            "none": ~jnp.any(y > 9),
            "both": jnp.all(y < 9) & jnp.all(y > 1),
            "clipped": jnp.ceil(jnp.clip(y.max(), 0, 11.5)).astype(int),
            "shifted": 1 - jnp.nanmax(y),
            "second": jnp.stack([y, -y], 1).max(0)[1] - 1,
            "by parity": jax.ops.segment_max(y, x.astype(int) % 2, 2),
            "pair": jnp.stack([y.sum(), (x > 2).astype(float).sum()]),
        }

    x = np.arange(8, dtype="f")
    _, metrics = stepped(loss_fn, 2.0, x, has_aux=True, **options)
    expected = loss_fn(2.0, jnp.asarray(x))[1]
    assert_close({name: metrics[name] for name in expected}, expected)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_auxiliary_outputs_that_the_loss_reduces_over_the_devices(microbatches):
    def loss_fn(w, x):
        sums = jax.lax.psum((x.sum(), jnp.sum(x > 2)), "data")
        return jnp.mean(w * x), (*sums, jax.lax.pmax(x.max(), "data"), 4 * x.sum())

    options = {"has_aux": True, "microbatches": microbatches, "span_devices": False}
    _, metrics = stepped(loss_fn, 2.0, np.arange(16, dtype="f"), **options)
    assert_close(metrics["aux"], (120, 13, 15, 480))


def test_auxiliary_outputs_that_a_loop_carries():
    def loss_fn(w, x):
        def add(carry, value):
            highest, counts, steps = carry
            new = jnp.maximum(highest, value), counts.at[value.astype(int) % 2].add(1.0), steps + 1
            return new, None

        return jnp.mean(w * x), jax.lax.scan(add, (0.0, jnp.zeros(2), 0.0), x)[0]

    x = np.arange(16, dtype="f")
    assert_close(
        stepped(loss_fn, 2.0, x, has_aux=True, microbatches=2)[1]["aux"], (15, np.full(2, 8), 16)
    )


def unrolled(join):
    return lambda y: functools.reduce(join, list(y))


def summed_in_a_while_loop(y):
    def add(state):
        return state[0] + 1, state[1] + jax.lax.stop_gradient(y)[state[0]]

    return jax.lax.while_loop(lambda state: state[0] < len(y), add, (0, 0.0))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "output",
    [
        unrolled(jnp.add),
        unrolled(jnp.maximum),
        lambda y: unrolled(jnp.minimum)(y.astype(int)),
        summed_in_a_while_loop,
        lambda y: jnp.sqrt(unrolled(jnp.add)(y**2) / len(y)),
        lambda y: jnp.stack([value - y.mean() for value in y]),
    ],
    ids=["sum", "max", "integer min", "while loop", "root", "centred"],
)
def test_an_output_of_a_loop_over_the_examples(output):
    def loss_fn(w, x):
        return jnp.mean(w * x), output(w * x)

    x = np.arange(16, dtype="f")
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), None, 2, has_aux=True)
    assert_close(dp.step(dp.init(2.0), x)[1]["aux"], loss_fn(2.0, jnp.asarray(x))[1])
    for first, last in [(5, 16), (1, 2)]:
        results = dp.evaluate(dp.init(2.0), [x[:first], x[first:last]])
        assert_close(results, loss_fn(2.0, jnp.asarray(x[:last])))


def test_a_mean_and_a_count_that_a_loop_hides_are_right():
    def loss_fn(w, x):
        return jnp.mean(w * x), (unrolled(jnp.add)(w * x) / len(x), jnp.sum(x > 2))

    x = np.arange(16, dtype="f")
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), None, 2, has_aux=True)
    assert_close(dp.step(dp.init(2.0), x)[1]["aux"], (15, 13))
    assert_close(dp.evaluate(dp.init(2.0), [x[:5], x[5:]])[1], (15, 13))


@pytest.mark.parametrize("weight_fn", [None, lambda x: jnp.sum(x > 2)], ids=["sizes", "weights"])
def test_evaluate_of_a_masked_mean_keeps_a_weightless_batchs_counts(weight_fn):
    def measure(w, x):
        return {"mean": jnp.mean(w * x, where=x > 2), "examples": jnp.sum(x >= 0), "axes": 1}

    x = np.arange(8, dtype="f")
    dp = gradtx.data_parallel(measure, gradtx.sgd(1.0), weight_fn=weight_fn)
    results = dp.evaluate(dp.init(1.0), [x[:2], x[2:4], x[4:]])
    assert results == {"mean": 5, "examples": 8, "axes": 1}


def test_a_random_key_and_a_constant_pass_through():
    def loss_fn(w, x, step):
        return jnp.mean(w * x), {"key": jax.random.key(3), "at": step}

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), None, 2, has_aux=True)
    _, metrics = dp.step(dp.init(1.0), np.ones(16, "f"), loss_args={"step": 7})
    assert metrics["key"] == jax.random.key(3)
    assert metrics["at"] == 7


def test_an_output_as_long_as_a_fixed_batch_is_refused():
    def loss_fn(w, x):
        return jnp.mean(w * x), x.reshape(4)

    function = gradtx.value_and_grad(loss_fn, None, 2, has_aux=True, loss_per_microbatch=True)
    with pytest.raises(ValueError, match="fails on a batch of 8"):
        function(1.0, np.ones(8, "f"))
