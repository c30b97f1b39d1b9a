"""Noticing SIGTERM, on the same step in every process."""

import dataclasses
import functools
import os
import signal
from typing import Any

import jax

from gradtx.base import checks
from gradtx.sharding.hosts import reached_preemption


@dataclasses.dataclass
class _Notice:
    has_come: bool = False
    last_step: int | None = None
    steps_seen: int = 0
    gaps: int = 0


_notice = _Notice()


@functools.cache
def _listen() -> None:
    def handle(number: int, frame: Any) -> None:
        _notice.has_come = True
        if callable(earlier):
            earlier(number, frame)

    earlier = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handle)
    # A data loader ends its forked workers by this signal.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, earlier))


@checks.checked
def preempted(step: checks.Whole) -> bool:
    """Whether to save and exit, because some process has been sent SIGTERM.

    Call it at every step, in every process. It turns True on the same step in all of them, and
    stays so. From the first call on, which must be in the main thread, SIGTERM no longer ends the
    program by itself. Under `jax.distributed`, the notice goes through JAX's preemption service,
    so install no handler of your own for that signal.

    Args:
        step: The training step. Count it in Python: reading `state.step` waits for the devices.

    Examples:
        >>> gradtx.preempted(1)
        False
    """
    # The processes agree to stop at the next call, so a rare call would come too late.
    skipped = _notice.last_step is not None and step > _notice.last_step + 1
    _notice.steps_seen += step != _notice.last_step
    _notice.last_step, _notice.gaps = step, _notice.gaps + 1 if skipped else 0
    checks.require(
        _notice.gaps < 2,
        "it was called for only some steps, so the processes could stop too late. Call it at "
        "every step, not only when a save is due.",
    )
    if jax.distributed.is_initialized():
        # JAX's service stops at exactly the largest number reported so far plus 1. For a signal
        # before the first call that is 1, which a resumed run's own steps would never reach.
        _notice.has_come |= reached_preemption(_notice.steps_seen)
    else:
        _listen()
    return _notice.has_come
