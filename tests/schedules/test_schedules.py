"""gradtx's own schedules against closed forms, and what all schedules promise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.processes import ROOT
from tests.trees import assert_close, lenient

T = np.arange(500)


def values(schedule):
    return jax.jit(jax.vmap(schedule))(jnp.asarray(T))


def test_inverse_power():
    assert_close(values(gradtx.inverse_power_schedule(0.3, 0.7, 5)), 0.3 * (1 + T / 5) ** -0.7)


@pytest.mark.parametrize("every", [1, 41, 47, 55, 97])
def test_step_decay_falls_exactly_on_its_boundaries(every):
    assert_close(values(gradtx.step_decay_schedule(2.0, every, 0.9)), 2 * 0.9 ** (T // every))


def test_cyclic():
    triangle = np.interp(T % 41, [0, 20.5, 41], [0, 1, 0])
    expected = 0.1 + 0.9 * triangle * 0.5 ** (T // 41)
    assert_close(values(gradtx.cyclic_schedule(0.1, 1.0, 41, 0.5)), expected)


def test_warmup_leads_into_the_schedule():
    schedule = gradtx.with_warmup(gradtx.inverse_power_schedule(2.0), 10, init_value=0.5)
    expected = np.where(T < 10, 0.5 + 0.15 * T, 2 / np.sqrt(np.maximum(T - 9, 1)))
    assert_close(values(schedule), expected)


def test_no_warmup_starts_at_the_peak():
    assert_close(values(gradtx.warmup_constant_schedule(0, 1, 0)), np.ones(500))
    assert_close(values(gradtx.with_warmup(0.5, 0)), np.full(500, 0.5))


def test_the_first_steps_of_a_long_warmup_are_not_zero():
    assert gradtx.warmup_constant_schedule(0.0, 1.0, 10**8)(1) == pytest.approx(1e-8)


@pytest.mark.parametrize("step", [3, 3.0, np.int64(3), np.uint32(3), np.float32(3)])
@pytest.mark.parametrize("as_array", [False, True])
def test_steps_of_any_type(step, as_array):
    schedule = gradtx.warmup_cosine_decay_schedule(0, 1, np.int64(6), 20)
    assert_close(schedule(jnp.asarray(step) if as_array else step), 0.5)


def test_arguments_may_be_traced():
    def at_step_20(peak, warmup):
        return gradtx.warmup_cosine_decay_schedule(0.0, peak, warmup, 30)(20)

    assert_close(jax.jit(jax.value_and_grad(at_step_20))(2.0, 10), (1.0, 0.5))


@pytest.mark.parametrize(
    "step", [5 * 10**10, np.int64(5e10), np.array([5 * 10**10]), 5e10], ids=repr
)
def test_a_count_of_tokens_beyond_int32(step):
    rate = gradtx.warmup_cosine_decay_schedule(0, 3e-4, 10**9, 10**11)
    expected = 1.5e-4 * (1 + np.cos(np.pi * 49 / 99))
    assert_close(np.squeeze(rate(step)), expected, atol=0)
    joined = gradtx.join_schedules([rate, gradtx.with_warmup(rate, 10)], [100])
    assert_close(np.squeeze(joined(step)), expected, atol=0)


def test_a_peak_of_zero_still_reaches_the_end_value_and_the_manual_says_so():
    arguments = 0.0, 0.0, 2, 10, 0.5
    assert gradtx.warmup_cosine_decay_schedule(*arguments)(10) == 0.5
    with lenient():
        assert optax.warmup_cosine_decay_schedule(*arguments)(10) == 0
    assert "`warmup_cosine_decay_schedule` with a peak of 0" in (
        ROOT / "docs/migrating.md"
    ).read_text("utf-8")
