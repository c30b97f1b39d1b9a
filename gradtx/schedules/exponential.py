"""Schedules that multiply the value, smoothly or in steps."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.base.numerics import divide_or


@checks.checked
def exponential_decay(
    init_value: checks.Finite,
    transition_steps: checks.Finite,
    decay_rate: checks.NonNegative,
    transition_begin: checks.Finite = 0,
    staircase: bool = False,
    end_value: checks.Finite | None = None,
) -> Schedule:
    """`init·decay_rate^((t − transition_begin) / transition_steps)`.

    Args:
        init_value: The value up to `transition_begin`.
        transition_steps: The steps in which the value is multiplied by `decay_rate`.
        decay_rate: The factor. If it is 0, or `transition_steps` is 0 or less, nothing decays.
        transition_begin: The step at which the decay starts. Less than 0 counts as 0.
        staircase: Whether to round the exponent down.
        end_value: Where the decay, or growth, stops.

    Examples:
        >>> float(gradtx.exponential_decay(1.0, transition_steps=10, decay_rate=0.5)(20))
        0.25
    """

    def schedule(step: Scalar) -> jax.Array:
        period, factor = as_float(transition_steps), as_float(decay_rate)
        elapsed = jnp.maximum(as_float(step) - jnp.maximum(as_float(transition_begin), 0), 0)
        # Division by a constant becomes a multiplication, which can land just under a whole number.
        periods = elapsed // period if staircase else divide_or(0, elapsed, period)
        value = as_float(init_value) * factor**periods
        if end_value is not None:
            end = as_float(end_value)
            value = jnp.where(factor < 1, jnp.maximum(value, end), jnp.minimum(value, end))
        return jnp.where((period > 0) & (factor > 0), value, as_float(init_value))

    return schedule


@checks.checked
def step_decay_schedule(
    init_value: Scalar, every: checks.Positive, factor: checks.Positive = 0.1
) -> Schedule:
    """`init·factor^⌊t/every⌋`, as PyTorch's `StepLR`.

    Examples:
        >>> [float(gradtx.step_decay_schedule(1.0, every=30, factor=0.5)(t)) for t in (29, 30, 60)]
        [1.0, 0.5, 0.25]
    """
    return exponential_decay(init_value, every, factor, staircase=True)


@checks.checked
def piecewise_constant_schedule(
    init_value: checks.Finite, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Schedule:
    """`init_value` times the scale of every boundary that has been reached.

    Examples:
        >>> float(gradtx.piecewise_constant_schedule(1.0, {10: 0.5, 20: 0.5})(20))
        0.25
    """
    scales = [
        (checks.finite("each boundary", boundary), checks.non_negative("each scale", scale))
        for boundary, scale in dict(boundaries_and_scales or {}).items()
    ]

    def schedule(step: Scalar) -> jax.Array:
        value = as_float(init_value)
        for boundary, scale in scales:
            value = jnp.where(as_float(step) < as_float(boundary), value, value * as_float(scale))
        return value

    return schedule
