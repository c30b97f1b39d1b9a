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


def _rows(data: Data, rows: Any) -> Data:
    return jax.tree.map(lambda x: x[rows], data)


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
        self._batch = jax.eval_shape(
            lambda x: _rows(x, np.zeros(batch_size, int)), self.splits["training"]
        )
        self._init = jax.jit(lambda s, p, m: self._started(s, p, m)[1])
        self._advance = jax.jit(self._scan, donate_argnums=1)

    @functools.cached_property
    def axes(self) -> Any:
        """The parameters' axes, for an optimizer that cannot read the loss."""
        params, model_state = jax.eval_shape(
            self.workload.first_variables, self._batch["inputs"], 0
        )
        model_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model_state)
        return self.workload.axes(params, self._batch, model_state)

    def _started(self, settings: Settings, params: Any, model_state: Any) -> tuple[Any, Any]:
        dp = gradtx.data_parallel(
            self.workload.loss,
            self._build(self, **settings),
            jax.sharding.Mesh(jax.devices()[:1], "data"),
            microbatches=max(self.batch_size // self.workload.microbatch, 2 * self._noise_scale, 1),
            noise_scale=self._noise_scale,
            skip_nonfinite=False,  # so that divergence shows
        )
        return dp, dp.init(params, batch=self._batch, model_state=model_state)

    def _scan(self, settings: Settings, state: Any, data: Data, order: jax.Array) -> Any:
        dp, _ = self._started(settings, *jax.eval_shape(lambda: (state.params, state.model_state)))
        return jax.lax.scan(lambda s, rows: dp.step(s, _rows(data, rows)), state, order)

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
