"""`microbatches="auto"`: the fewest microbatches with which the compiled step fits a device."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax

from gradtx.base import PyTree
from gradtx.data import batch_size_of
from gradtx.sharding.hosts import largest_of_all
from gradtx.sharding.mesh import bytes_on_device
from gradtx.sharding.programs import peak_bytes
from gradtx.train import plan
from gradtx.train.state import TrainState
from gradtx.train.step import Training

_MOST_COMPILES = 4
# The rest is left for prefetched batches and for gaps between buffers.
_USABLE = 0.95


def fitted(training: Training, state: TrainState, batch: PyTree, *keywords: PyTree) -> Training:
    """The step with that many microbatches, for arguments of these shapes and shardings."""
    mesh = training.placement.mesh
    examples = batch_size_of("data_parallel", batch) // training.objective.devices

    @functools.cache
    def with_size(size: int) -> Training:
        objective = dataclasses.replace(training.objective, microbatches=examples // size)
        return dataclasses.replace(training, objective=objective)

    def peak_at(size: int) -> float:
        compiled = with_size(size).lower(state, batch, *keywords).compile()
        return largest_of_all(peak_bytes(compiled), mesh)

    capacity = -largest_of_all(-(plan.capacity_of(mesh) or math.inf), mesh)
    if math.isinf(capacity):
        # A CPU has no limit. A loss that would be refused on an accelerator is refused here too.
        with_size(1).trace(state, batch, *keywords)
        return with_size(examples)
    held = sum(map(bytes_on_device, jax.tree.leaves(state)))
    return with_size(largest_size(examples, peak_at, held, _USABLE * capacity))


def largest_size(examples: int, peak_at: Callable[[int], float], held: float, room: float) -> int:
    """The largest divisor of `examples` whose peak is within `room`, or else the lowest peak's.

    The search goes up from one example, since a TPU's compiler refuses a program that is too large.
    """
    sizes = [size for size in range(1, examples + 1) if examples % size == 0]
    peaks = {1: peak_at(1)}
    if peaks[1] > room and examples > 1:  # fewer microbatches may need smaller accumulators
        peaks[sizes[1]] = peak_at(sizes[1])
    while fitting := sorted(size for size, peak in peaks.items() if peak <= room):
        best = fitting[-1]
        over = min((size for size in peaks if size > best), default=None)
        untried = [size for size in sizes if best < size < (over or math.inf)]
        if not untried or len(peaks) == _MOST_COMPILES:
            return best
        # With one point only, all that is not held is taken to grow with the microbatch.
        other = over or [0, *fitting][-2]
        slope = (peaks[best] - peaks.get(other, held)) / (best - other)
        likely = [size for size in untried if peaks[best] + slope * (size - best) <= room]
        if not likely and 0 < other < best:  # the peak rises at least as fast as it has so far
            return best
        size = max(likely, default=untried[0])
        peaks[size] = peak_at(size)
    return min(peaks, key=peaks.__getitem__)
