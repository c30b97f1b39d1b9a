"""Auxiliary outputs are those of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.train.losses import stepped
from tests.trees import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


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
        }

    x = np.arange(8, dtype="f")
    _, metrics = stepped(loss_fn, 2.0, x, has_aux=True, **options)
    expected = loss_fn(2.0, jnp.asarray(x))[1]
    assert_close({name: metrics[name] for name in expected}, expected)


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


def test_an_integer_count_that_overflows_over_the_parts():
    dp = gradtx.data_parallel(lambda w, n: (w, n.sum()), gradtx.sgd(1.0), None, 2, has_aux=True)
    batch = np.full(16, 203_750_000, np.int32)
    state, metrics = dp.step(dp.init(0.0), batch)
    assert metrics["aux"] == 2**31 - 1
    with pytest.raises(OverflowError, match="Return it as a float"):
        dp.step(state, batch)


def test_the_brightest_pixel_is_no_overflow():
    dp = gradtx.data_parallel(lambda w, x: (w, x.max()), gradtx.sgd(1.0), None, 2, has_aux=True)
    state = dp.init(0.0)
    for _ in range(2):
        state, metrics = dp.step(state, np.full(16, 255, np.uint8))
    assert metrics["aux"] == 255
