"""Growing the batch during a run. It only doubles, so the step compiles a few times at most."""

import bisect
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import Scalar, Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.diagnostics.scaling_rules import RATE_POWERS

_SAMPLES = 10_000


class BatchPlan(NamedTuple):
    """The batch size and the learning rate, each as a function of the examples seen."""

    batch_size: Callable[[int], int]
    learning_rate: Schedule


@checks.checked
def grow_by_schedule(
    schedule: Schedule,
    examples: checks.Count,
    batch_size: checks.Count,
    max_batch_size: int,
    rule: Literal["linear", "sqrt"] = "linear",
) -> BatchPlan:
    """Turn a falling learning rate into a growing batch: fewer steps over the same data.

    The batch doubles wherever `rule` can then raise the learning rate without passing the
    schedule's peak, now or later. Once the batch is at its largest, the learning rate falls as it
    would have.

    Args:
        schedule: The learning rate for `batch_size`, as a function of the examples seen.
        examples: The length of the run.
        batch_size: The first batch size.
        max_batch_size: No batch is larger.
        rule: How the learning rate follows the batch, as in `rescale`: "linear" for SGD, "sqrt" for
            Adam.

    Examples:
        >>> rate = gradtx.piecewise_constant_schedule(1.0, {500: 0.125})
        >>> plan = gradtx.grow_by_schedule(rate, 1000, batch_size=16, max_batch_size=64)
        >>> [(plan.batch_size(seen), float(plan.learning_rate(seen))) for seen in (0, 600)]
        [(16, 1.0), (64, 0.5)]
    """
    largest = checks.count("max_batch_size", max_batch_size, batch_size)
    doublings = (largest // batch_size).bit_length() - 1
    factor = 2 ** RATE_POWERS[rule]
    places = np.unique(np.linspace(0, examples, _SAMPLES + 1).round())
    rates = np.asarray(jax.vmap(lambda seen: as_float(schedule(seen)))(as_float(places)), float)
    checks.require(
        np.isfinite(rates).all() and rates.max() > 0,
        "schedule must give finite, positive learning rates.",
    )
    highest_to_come = np.maximum.accumulate(rates[::-1])[::-1]
    # The slack lets a learning rate that has exactly halved count, whichever way it was rounded.
    due = [highest_to_come * factor**n <= rates.max() * (1 + 1e-6) for n in range(1, doublings + 1)]
    boundaries = [float(places[mask.argmax()]) for mask in due if mask.any()]

    def learning_rate(seen: Scalar) -> jax.Array:
        passed = jnp.sum(as_float(seen) >= as_float(np.array(boundaries)))
        return as_float(schedule(seen)) * factor ** as_float(passed)

    return BatchPlan(
        lambda seen: batch_size << bisect.bisect_right(boundaries, seen), learning_rate
    )


@checks.checked
def grow_by_noise(batch_size: checks.Count, noise_scale: Scalar, max_batch_size: int) -> int:
    """The next batch size: twice this one if the noise scale has reached that, and else the same.

    Call it every few dozen steps, so that the smoothed estimate has time to follow. An infinite
    noise scale means that the signal could not be measured, and changes nothing.

    Args:
        batch_size: The current size.
        noise_scale: The current `metrics["noise_scale"]`.
        max_batch_size: No batch is larger.

    Examples:
        >>> [gradtx.grow_by_noise(64, noise_scale, 1024) for noise_scale in (100.0, 900.0)]
        [64, 128]
    """
    largest = checks.count("max_batch_size", max_batch_size, batch_size)
    twice = 2 * batch_size
    return twice if twice <= largest and twice <= float(noise_scale) < math.inf else batch_size
