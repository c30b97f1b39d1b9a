"""`microbatches="auto"`: the fewest microbatches with which the compiled step fits a device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

from gradtx.base import PyTree
from gradtx.data import batch_size_of
from gradtx.sharding.hosts import largest_of_all
from gradtx.sharding.mesh import bytes_on_device
from gradtx.sharding.programs import peak_bytes
from gradtx.train import plan
from gradtx.train.advice import gradient_bytes
from gradtx.train.gradient import SplitError
from gradtx.train.refreshing import Refresh
from gradtx.train.state import TrainState
from gradtx.train.step import Training

_MOST_COMPILES = 4
# The rest is left for prefetched batches and for gaps between buffers.
_USABLE = 0.95


def fitted(training: Training, state: TrainState, batch: PyTree, *keywords: PyTree) -> Training:
    """The step with that many microbatches, for arguments of these shapes and shardings."""
    mesh, refusals = training.placement.mesh, []
    examples = batch_size_of("data_parallel", batch) // training.objective.devices

    @functools.cache
    def with_size(size: int) -> Training:
        objective = dataclasses.replace(training.objective, microbatches=examples // size)
        return dataclasses.replace(training, objective=objective)

    def can_split(size: int) -> bool:
        try:
            with_size(size).trace(state, batch, *keywords)
        except SplitError as refusal:
            refusals.append(refusal)
            return False
        return True

    def peak_at(size: int) -> float | None:
        if not can_split(size):
            return None
        peak = peak_bytes(with_size(size).lower(state, batch, *keywords).compile())
        if training.whitened:
            peak = Refresh(with_size(size)).peak(state, batch, keywords[0], peak)
        return largest_of_all(peak, mesh)

    sizes = [size for size in range(1, examples + 1) if examples % size == 0]
    # A loss that works on groups of examples has a smallest size. This also refuses, on any
    # device, a loss that cannot be split or whose result depends on the split.
    smallest = next(filter(can_split, sizes[:-1]), examples)
    if smallest == examples and refusals:
        raise refusals[0]
    capacity = -largest_of_all(-(plan.capacity_of(mesh) or math.inf), mesh)
    if math.isinf(capacity):  # as on a CPU
        return with_size(examples)
    held = bytes_on_device(state)
    fixed = {
        n: held + gradient_bytes(training, state, examples // n) for n in sizes if n >= smallest
    }
    return with_size(largest_size(fixed, peak_at, _USABLE * capacity))


def largest_size(
    fixed: Mapping[int, float], peak_at: Callable[[int], float | None], room: float
) -> int:
    """The largest size of microbatch whose peak is within `room`, or else the lowest peak's.

    `fixed` has each size's state and gradient. The rest of a peak grows with the size, so two
    peaks predict the others. The search goes up, since a TPU's compiler refuses a large program.
    """
    peaks: dict[int, float] = {}
    untried, best = sorted(fixed), 0

    def rest(size: int) -> float:
        return peaks[size] - fixed[size] if size else 0

    def at_least(size: int) -> float:
        return fixed[size] + rest(max((n for n in peaks if n < size), default=0))

    def predicted(size: int) -> float:
        # From one peak alone, all the rest is taken to grow with the size.
        a, b, *_ = *sorted(peaks, key=lambda n: abs(n - size)), 0
        return fixed[size] + rest(a) + (rest(a) - rest(b)) / (a - b) * (size - a)

    while len(peaks) < _MOST_COMPILES:
        hopeful = [n for n in untried if n > best and at_least(n) <= room]
        likely = [n for n in hopeful if peaks and predicted(n) <= room]
        is_settled = len(peaks) > 1 and best == max(peaks)
        if not (choices := likely[::-1] or hopeful * (not is_settled)):
            break
        untried.remove(size := choices[0])
        if (peak := peak_at(size)) is not None:
            peaks[size], best = peak, size if peak <= room else best
    if peaks:
        return best or min(peaks, key=peaks.__getitem__)
    # Not even the state fits. The whole batch at once would only add activations to that.
    return min(sorted(fixed)[:-1] or fixed, key=fixed.__getitem__)
