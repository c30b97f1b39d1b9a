"""Constant, linear and polynomial schedules."""

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.base.numerics import divide_or


def progress(step: Scalar, steps: Scalar, begin: Scalar = 0) -> jax.Array:
    """How far `step` is through `steps` steps from `begin`: 0 to 1, and 0 if there are none."""
    length, elapsed = jnp.maximum(as_float(steps), 0), as_float(step) - as_float(begin)
    # Compiled, `length / length` need not be exactly 1, and the root of `1 − that` would be NaN.
    over = (length > 0) & (elapsed >= length)
    return jnp.where(over, 1, jnp.clip(divide_or(0, elapsed, length), 0, 1))


@checks.checked
def constant_schedule(value: checks.Finite) -> Schedule:
    """The same value at every step.

    Examples:
        >>> float(gradtx.constant_schedule(0.5)(1000))
        0.5
    """
    return lambda step: as_float(value)


@checks.checked
def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: Scalar, transition_begin: Scalar = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1.

    Examples:
        >>> float(gradtx.linear_schedule(1.0, 0.0, transition_steps=100)(25))
        0.75
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@checks.checked
def polynomial_schedule(
    init_value: checks.Finite,
    end_value: checks.Finite,
    power: checks.NonNegative,
    transition_steps: checks.Finite,
    transition_begin: checks.Finite = 0,
) -> Schedule:
    """`end + (init − end)·(1 − x)^power`, as `x` goes from 0 to 1.

    Args:
        init_value: The value up to `transition_begin`.
        end_value: The value once the transition is over.
        power: The exponent.
        transition_steps: The length of the transition. With 0 or less it never starts.
        transition_begin: The step at which it starts. Less than 0 counts as 0.

    Examples:
        >>> float(gradtx.polynomial_schedule(1.0, 0.0, power=2, transition_steps=100)(50))
        0.25
    """

    def schedule(step: Scalar) -> jax.Array:
        left = 1 - progress(step, transition_steps, jnp.maximum(as_float(transition_begin), 0))
        weight = left ** as_float(power)
        return weight * as_float(init_value) + (1 - weight) * as_float(end_value)

    return schedule


@checks.checked
def inverse_power_schedule(
    init_value: checks.Finite, power: checks.NonNegative = 0.5, timescale: checks.Positive = 1
) -> Schedule:
    """`init·(1 + t/timescale)^−power`. SGD converges for a power above 0.5 and up to 1.

    Examples:
        >>> float(gradtx.inverse_power_schedule(1.0, power=1, timescale=10)(30))
        0.25
    """
    return lambda step: (
        as_float(init_value) * (1 + as_float(step) / as_float(timescale)) ** -as_float(power)
    )
