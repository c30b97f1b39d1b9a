"""Training runs that differ only in numbers, and so share one compiled program."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks.study.workloads import Data, Workload

Settings = dict[str, float]


@functools.cache
def splits_of(load: Callable[[Path], dict[str, Data]], folder: Path) -> dict[str, Data]:
    return jax.device_put(load(folder))


@functools.partial(jax.jit, static_argnums=0)
def scores_on(
    workload: Workload, params: Any, model_state: Any, data: Data
) -> dict[str, jax.Array]:
    """The mean scores, taken in equal parts of at most 256 rows."""
    rows = len(data["targets"])
    size = max(n for n in range(1, 257) if rows % n == 0)
    parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), data)
    each = jax.lax.map(lambda part: workload.scores(params, part, model_state), parts)
    return jax.tree.map(jnp.mean, each)


class Trainer:
    """One workload, batch size and kind of optimizer.

    Args:
        workload: The task.
        folder: Where Fashion-MNIST is.
        batch_size: The rows in a step.
        build: `build(trainer, **settings)` returns the optimizer. The settings are traced.
        noise_scale: Whether to measure the gradient's noise.
        steps: The run's length; by default, that of the workload's epochs.
    """

    def __init__(
        self,
        workload: Workload,
        folder: Path,
        batch_size: int,
        build: Callable[..., Any],
        noise_scale: bool = False,
        steps: int | None = None,
    ) -> None:
        self.workload, self.batch_size = workload, batch_size
        self.splits = splits_of(workload.load, folder)
        self.rows = len(self.splits["training"]["targets"])
        self.steps = steps or round(workload.epochs * self.rows / batch_size)
        self._build, self._noise_scale = build, noise_scale
        self._init = jax.jit(lambda s, p, m: self._data_parallel(s).init(p, model_state=m))
        self._advance = jax.jit(self._scan, donate_argnums=1)

    def _data_parallel(self, settings: Settings) -> gradtx.DataParallel:
        return gradtx.data_parallel(
            self.workload.loss,
            self._build(self, **settings),
            jax.sharding.Mesh(jax.devices()[:1], "data"),
            microbatches=max(self.batch_size // self.workload.microbatch, 2 * self._noise_scale, 1),
            noise_scale=self._noise_scale,
            skip_nonfinite=False,  # so that divergence shows
        )

    def _scan(self, settings: Settings, state: Any, data: Data, order: jax.Array) -> Any:
        dp = self._data_parallel(settings)
        return jax.lax.scan(
            lambda s, rows: dp.step(s, jax.tree.map(lambda x: x[rows], data)), state, order
        )

    def start(self, settings: Settings, seed: int) -> gradtx.TrainState:
        inputs = self.splits["training"]["inputs"]
        return self._init(settings, *self.workload.first_variables(inputs, seed))

    def order(self, seed: int, steps: int) -> np.ndarray:
        """The rows of each step. Every batch size sees them in the same order."""
        numbers, size = np.arange(self.rows, dtype=np.int32), self.batch_size
        stream = gradtx.growing_minibatches(numbers, lambda _: steps * size, 1, seed=seed)
        return next(stream).reshape(steps, size)

    def advance(self, settings: Settings, state: Any, order: np.ndarray) -> tuple[Any, Any]:
        """The state after these steps, and each step's metrics."""
        return self._advance(settings, state, self.splits["training"], order)

    def scores(self, state: Any, split: str) -> dict[str, float]:
        found = scores_on(self.workload, state.params, state.model_state, self.splits[split])
        return {name: float(value) for name, value in found.items()}

    def train(self, settings: Settings, seed: int) -> tuple[Any, Any]:
        """A whole run."""
        return self.advance(settings, self.start(settings, seed), self.order(seed, self.steps))
