"""Schedules that follow half a cosine wave."""

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.schedules.polynomial import progress
from gradtx.schedules.warmup import with_warmup


def cosine_between(start: Scalar, end: Scalar, steps: Scalar, exponent: Scalar = 1) -> Schedule:
    """Half a wave from `start` to `end`."""

    def schedule(step: Scalar) -> jax.Array:
        weight = (0.5 + 0.5 * jnp.cos(jnp.pi * progress(step, steps))) ** as_float(exponent)
        return weight * as_float(start) + (1 - weight) * as_float(end)

    return schedule


@checks.checked
def cosine_decay_schedule(
    init_value: checks.Finite,
    decay_steps: checks.Positive,
    alpha: checks.Finite = 0.0,
    exponent: checks.NonNegative = 1.0,
) -> Schedule:
    """`init·(α + (1 − α)·((1 + cos πx)/2)^exponent)`, as `x` goes from 0 to 1 in `decay_steps`.

    Paper: [Loshchilov and Hutter, 2017](https://arxiv.org/abs/1608.03983).

    Examples:
        >>> round(float(gradtx.cosine_decay_schedule(1.0, decay_steps=100)(50)), 6)
        0.5
    """
    return cosine_between(init_value, init_value * alpha, decay_steps, exponent)


@checks.checked
def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: checks.Finite,
    warmup_steps: checks.NonNegative,
    decay_steps: checks.Positive,
    end_value: checks.Finite = 0.0,
    exponent: checks.NonNegative = 1.0,
) -> Schedule:
    """A straight rise to `peak_value`, then a cosine decay to `end_value`.

    `decay_steps` is the length of the whole schedule, warm-up included.

    Examples:
        >>> rate = gradtx.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=10, decay_steps=110)
        >>> [round(float(rate(t)), 6) for t in (5, 10, 60, 110)]
        [0.5, 1.0, 0.5, 0.0]
    """
    checks.require(
        decay_steps > warmup_steps,
        f"decay_steps={decay_steps} must exceed warmup_steps={warmup_steps}: "
        "it is the length of the whole schedule.",
    )
    decay = cosine_between(peak_value, end_value, decay_steps - warmup_steps, exponent)
    return with_warmup(decay, warmup_steps, init_value)
