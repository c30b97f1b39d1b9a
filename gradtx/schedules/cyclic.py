"""Schedules that rise and fall."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.schedules.cosine import cosine_between, warmup_cosine_decay_schedule
from gradtx.schedules.warmup import join_schedules


@checks.checked
def cyclic_schedule(
    min_value: checks.Finite,
    max_value: checks.Finite,
    period: checks.Positive,
    decay: checks.Fraction = 1.0,
) -> Schedule:
    """Triangles: from `min_value` up to `max_value` and back in each `period` steps.

    Each triangle is `decay` times as high as the one before.

    Examples:
        >>> rate = gradtx.cyclic_schedule(0.0, 1.0, period=8, decay=0.5)
        >>> [float(rate(t)) for t in (0, 2, 4, 8, 12)]
        [0.0, 0.5, 1.0, 0.0, 0.5]
    """
    checks.require(min_value <= max_value, f"min_value={min_value} exceeds max_value={max_value}.")

    def schedule(step: Scalar) -> jax.Array:
        cycle, within = jnp.divmod(as_float(step), as_float(period))
        height = (1 - jnp.abs(2 * within / as_float(period) - 1)) * as_float(decay) ** cycle
        return as_float(min_value) + height * (as_float(max_value) - as_float(min_value))

    return schedule


@checks.checked
def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Cosine decay with restarts: one `warmup_cosine_decay_schedule` for each dict of arguments.

    Paper: [Loshchilov and Hutter, 2017](https://arxiv.org/abs/1608.03983).

    Examples:
        >>> cycle = dict(init_value=0.0, peak_value=1.0, warmup_steps=0, decay_steps=10)
        >>> [round(float(gradtx.sgdr_schedule([cycle, cycle])(t)), 6) for t in (0, 5, 10)]
        [1.0, 0.5, 1.0]
    """
    cycles = list(cosine_kwargs)
    checks.require(cycles, "cosine_kwargs is empty. Give one dict of arguments for each cycle.")
    schedules = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    ends = itertools.accumulate(cycle["decay_steps"] for cycle in cycles[:-1])
    return join_schedules(schedules, list(ends))


@checks.checked
def cosine_onecycle_schedule(
    transition_steps: checks.Positive,
    peak_value: checks.Finite,
    pct_start: checks.Decay = 0.3,
    div_factor: checks.Positive = 25.0,
    final_div_factor: checks.Positive = 1e4,
) -> Schedule:
    """One cosine rise and one cosine fall.

    Paper: [Smith and Topin, 2017](https://arxiv.org/abs/1708.07120).

    Args:
        transition_steps: The length of both together.
        peak_value: The value between them.
        pct_start: The share of the steps spent rising.
        div_factor: The peak divided by the first value.
        final_div_factor: The first value divided by the last.

    Examples:
        >>> rate = gradtx.cosine_onecycle_schedule(100, peak_value=1.0)
        >>> [round(float(rate(t)), 6) for t in (0, 30, 100)]
        [0.04, 1.0, 4e-06]
    """
    first = peak_value / div_factor
    last = first / final_div_factor
    rise = pct_start * transition_steps // 1
    parts = [
        cosine_between(first, peak_value, rise),
        cosine_between(peak_value, last, transition_steps // 1 - rise),
    ]
    return join_schedules(parts, [rise])
