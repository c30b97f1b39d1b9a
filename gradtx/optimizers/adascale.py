"""AdaScale: a rate, and a pace through its schedule, that follow the gradient's noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.numerics import divide_or
from gradtx.base.protocol import Scalar, ScalarOrSchedule, Transform
from gradtx.engine.flow import Flow, Task
from gradtx.engine.leaf import Call, Operands
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_transform
from gradtx.optimizers.gradient_noise import NoiseState, NoiseTracker
from gradtx.optimizers.learning_rate import first_rate, multiply


class AdaScaleState(NamedTuple):
    """`base_steps` is the sum of the gains: how far a run at the base batch would have come."""

    noise: NoiseState
    base_steps: jax.Array
    last_gain: jax.Array
    last_rate: jax.Array

    def reported(self) -> dict[str, jax.Array]:
        return {
            "learning_rate": self.last_rate,
            "gain": self.last_gain,
            "base_steps": self.base_steps,
        }


class _AdaScale(Stage):
    def __init__(self, rate: ScalarOrSchedule, base_batch: Scalar, tracker: NoiseTracker) -> None:
        self._name = checks.caller()
        self._rate = rate
        self._base_batch = base_batch
        self._tracker = tracker

    def children(self) -> tuple[Stage, ...]:
        return (self._tracker,)

    def init(self, scope: Scope) -> AdaScaleState:
        start, gain = jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32)
        return AdaScaleState(
            self._tracker.init(scope), start, gain, first_rate(self._name, self._rate)
        )

    def run(self, flow: Flow, scope: Scope, state: AdaScaleState) -> Pending:
        noise = self._tracker.run(flow, scope, state.noise)()
        # Kept from going negative, they hold the gain between 1 and the ratio of the batches.
        variance, signal = jnp.maximum(noise.variance, 0), jnp.maximum(noise.signal, 0)
        batch = jnp.maximum(self._tracker.given(flow).batch_size, 1)
        base = jnp.asarray(self._base_batch, jnp.float32)
        gain = divide_or(1, variance / base + signal, variance / batch + signal)
        rate = self._rate(state.base_steps) if callable(self._rate) else self._rate
        rate = gain * jnp.asarray(rate, jnp.float32)
        for index in scope.active:
            flow.queue(index, Task(Call(multiply), Operands({"factor": -rate}, {}), {}))
        return lambda: AdaScaleState(noise, state.base_steps + gain, gain, rate)


@checks.names_errors
def scale_by_adascale(
    learning_rate: ScalarOrSchedule, base_batch: Scalar, noise_decay: Scalar = 0.95
) -> Transform:
    """Multiply the update by `−r·η(τ)`, then `τ ← τ + r`, where `r` is AdaScale's gain.

    `r = (variance/B₀ + signal) / (variance/B + signal)` is how many steps at the base batch `B₀`
    one step at this batch `B` is worth. It needs the noise, as `track_noise` does. `metrics`
    reports `gain`, and `τ` as `base_steps`: train until that reaches the schedule's end.

    Args:
        learning_rate: `η`, or its schedule, as tuned for the base batch.
        base_batch: `B₀`, in rows.
        noise_decay: The decay of the moving averages of the variance and the signal.

    Examples:
        >>> tx = gradtx.scale_by_adascale(0.5, base_batch=1)
        >>> noise = gradtx.GradientNoise(variance=4.0, signal=2.0, batch_size=4)
        >>> float(tx.update(1.0, tx.init(0.0), noise=noise)[0])
        -1.0
    """
    return as_transform(
        _AdaScale(
            checks.rate("learning_rate", learning_rate),
            checks.positive("base_batch", base_batch),
            NoiseTracker(checks.decay("noise_decay", noise_decay)),
        )
    )
