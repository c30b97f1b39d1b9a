"""Watching a run for errors, without making the host wait for each step."""

from typing import Any

import jax

from gradtx.train.state import TrainState


class Monitor:
    """Reads the device's counts before the first two steps, and then when a limit may be near.

    Attributes:
        has_failed: Whether any update since then was not finite. The steps carry it on the device.
    """

    def __init__(self, max_skips: int | None, limits_queue: bool) -> None:
        self.has_failed: Any = None
        self._max_skips = max_skips
        self._limits_queue = limits_queue
        self._steps_until_check = 0
        self._queued: list[jax.Array] = []
        # The count in the state that the last step returned, and its value if that is known.
        self._latest: Any = None
        self._number: int | None = None

    def step_number(self, state: TrainState) -> int:
        """`state.step`, which is read from the device only if another step's state is passed."""
        if self._number is None:
            self._number = int(state.step)
        return self._number

    def before_step(self, state: TrainState) -> None:
        if state.step is not self._latest:
            self._number = None
        self._steps_until_check -= 1
        if self._steps_until_check > 0:
            return
        has_failed, self.has_failed = self.has_failed, None
        if has_failed is not None and bool(has_failed):
            raise FloatingPointError(
                f"data_parallel: a step before step {int(state.step)} was skipped, because the "
                "optimizer made an update that is not finite from a finite gradient. Check the "
                "learning rate and the other schedules: they are first read at step 0."
            )
        in_a_row = int(state.skips.skipped_in_a_row)
        if self._max_skips is not None and in_a_row >= self._max_skips:
            raise FloatingPointError(
                f"data_parallel: the last {in_a_row} steps, up to step {int(state.step)}, were "
                "all skipped, because of gradients that were not finite, spikes or batches of "
                "weight 0. Look for NaN in the data, or restore a checkpoint and lower the "
                "learning rate. To go on, raise max_skips."
            )
        self._steps_until_check = (
            0 if has_failed is None else (self._max_skips or in_a_row + 50) - in_a_row
        )

    def after_step(self, state: TrainState, has_failed: jax.Array) -> None:
        self.has_failed, self._latest = has_failed, state.step
        self._number = None if self._number is None else self._number + 1
        # Several CPU devices can deadlock in jax 0.10 once about 32 steps are queued.
        if self._limits_queue:
            self._queued.append(has_failed)
            if len(self._queued) > 4:
                self._queued.pop(0).block_until_ready()
