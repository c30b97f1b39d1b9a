"""Schedules made of schedules, warm-up among them."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import Scalar, Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.schedules.polynomial import constant_schedule, progress


@checks.checked
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[Scalar]) -> Schedule:
    """Follow each schedule in turn. Each counts its steps from the boundary at which it starts.

    Examples:
        >>> rise, hold = gradtx.linear_schedule(0.0, 1.0, 4), gradtx.constant_schedule(2.0)
        >>> [float(gradtx.join_schedules([rise, hold], [4])(t)) for t in (2, 4)]
        [0.5, 2.0]
    """
    schedules = list(schedules)
    for schedule in schedules:
        checks.function("each schedule", schedule)
    starts = [checks.non_negative("each boundary", boundary) for boundary in boundaries]
    # Optax's users often list the end of the last schedule too, which changes nothing.
    checks.require(
        schedules and len(starts) in (len(schedules) - 1, len(schedules)),
        f"{len(schedules)} schedules cannot be joined at {len(starts)} boundaries. "
        "Give one boundary between each two schedules.",
    )
    for earlier, later in itertools.pairwise(starts):
        checks.require(
            earlier <= later,
            f"boundaries must not fall, but {later} follows {earlier}. Count each from step 0.",
        )

    def joined(step: Scalar) -> jax.Array:
        if not isinstance(step, jax.Array) and np.max(step) >= 2**31:
            step = as_float(np.asarray(step, float))  # JAX would wrap it round as an int32
        value = as_float(schedules[0](step))
        for start, schedule in zip(starts, schedules[1:], strict=False):
            with jax.numpy_dtype_promotion("standard"):
                # A schedule that is not yet due is read at 0: it may be undefined before that.
                elapsed, waiting = jnp.maximum(step, start) - start, step < start
            value = jnp.where(waiting, value, as_float(schedule(elapsed)))
        return value

    return joined


@checks.checked
def with_warmup(
    schedule: Schedule | Scalar, warmup_steps: checks.NonNegative, init_value: checks.Finite = 0.0
) -> Schedule:
    """Rise in a straight line from `init_value` to `schedule(0)`, then follow `schedule`.

    Args:
        schedule: A schedule, which starts counting when the warm-up ends, or a constant.
        warmup_steps: The length of the warm-up, which may be 0.
        init_value: The value at step 0.

    Examples:
        >>> rate = gradtx.with_warmup(gradtx.linear_schedule(1.0, 0.0, 8), warmup_steps=2)
        >>> [float(rate(t)) for t in (0, 1, 2, 6)]
        [0.0, 0.5, 1.0, 0.5]
    """
    after = (
        schedule if callable(schedule) else constant_schedule(checks.finite("schedule", schedule))
    )

    def warmup(step: Scalar) -> jax.Array:
        done = progress(step, warmup_steps)
        return (1 - done) * as_float(init_value) + done * as_float(after(0))

    return join_schedules([warmup, after], [warmup_steps])


@checks.checked
def warmup_constant_schedule(
    init_value: Scalar, peak_value: checks.Finite, warmup_steps: Scalar
) -> Schedule:
    """Rise in a straight line to `peak_value`, and stay. With no warm-up, start there.

    Examples:
        >>> float(gradtx.warmup_constant_schedule(0.0, 1.0, warmup_steps=0)(0))
        1.0
    """
    return with_warmup(peak_value, warmup_steps, init_value)
