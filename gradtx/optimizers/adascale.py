"""AdaScale: a learning rate, and a pace through its schedule, that follow the gradient's noise."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, ScalarOrSchedule, Transform, checks
from gradtx.base.numerics import divide_or
from gradtx.combinators.chain import optimizer
from gradtx.engine import Flow, Pending, RuleCall, Scope, Wrapper, as_transform, declare_state
from gradtx.engine.rule import bind
from gradtx.optimizers.gradient_noise import NoiseState, NoiseTracker
from gradtx.optimizers.learning_rate import first_rate, multiply
from gradtx.optimizers.sgd import optional_momentum


@declare_state(
    "adascale",
    noise="inner",
    base_steps="step",
    last_gain="report",
    last_rate="learning_rate",
    metrics=lambda state: {"gain": state.last_gain, "base_steps": state.base_steps},
)
class AdaScaleState(NamedTuple):
    """`base_steps` is the sum of the gains: how far a run at the base batch would have come."""

    noise: NoiseState
    base_steps: jax.Array
    last_gain: jax.Array
    last_rate: jax.Array


@dataclasses.dataclass
class _AdaScale(Wrapper):
    inner: NoiseTracker
    name: str
    rate: ScalarOrSchedule
    base_batch: Scalar

    def init(self, scope: Scope) -> AdaScaleState:
        start, gain = jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32)
        return AdaScaleState(self.inner.init(scope), start, gain, first_rate(self.name, self.rate))

    def run(self, flow: Flow, scope: Scope, state: AdaScaleState) -> Pending:
        noise = self.inner.run(flow, scope, state.noise)()
        # Kept from going negative, they hold the gain between 1 and the ratio of the batches.
        variance, signal = jnp.maximum(noise.variance, 0), jnp.maximum(noise.signal, 0)
        batch = jnp.maximum(self.inner.given(flow).batch_size, 1)
        base = jnp.asarray(self.base_batch, jnp.float32)
        gain = divide_or(1, variance / base + signal, variance / batch + signal)
        rate = self.rate(state.base_steps) if callable(self.rate) else self.rate
        rate = gain * jnp.asarray(rate, jnp.float32)
        for index, call in bind(self.name, scope, RuleCall(multiply), {"factor": -rate}).items():
            flow.queue(index, call)
        return lambda: AdaScaleState(noise, state.base_steps + gain, gain, rate)


@checks.checked
def scale_by_adascale(
    learning_rate: checks.Rate, base_batch: checks.Positive, noise_decay: checks.Decay = 0.95
) -> Transform:
    """Multiply the update by `−r·η(τ)`, then `τ ← τ + r`, where `r` is AdaScale's gain.

    `r = (variance/B₀ + signal) / (variance/B + signal)` is how many steps at the base batch `B₀`
    one step at this batch `B` is worth. It needs the noise, as `track_noise` does. `metrics`
    reports `gain`, and `τ` as `base_steps`: train until that reaches the schedule's end.

    Paper: [Johnson et al., 2020](https://arxiv.org/abs/2007.05105).

    Args:
        learning_rate: `η`, or its schedule, as tuned for the base batch.
        base_batch: `B₀`, in examples.
        noise_decay: The decay of the moving averages of the variance and the signal.

    Examples:
        >>> tx = gradtx.scale_by_adascale(0.5, base_batch=1)
        >>> noise = gradtx.GradientNoise(variance=4.0, signal=2.0, batch_size=4)
        >>> float(tx.update(1.0, tx.init(0.0), noise=noise)[0])
        -1.0
    """
    return as_transform(
        _AdaScale(NoiseTracker(noise_decay), checks.caller(), learning_rate, base_batch)
    )


@checks.checked
def adascale(
    learning_rate: ScalarOrSchedule,
    base_batch: Scalar,
    momentum: checks.Fraction | None = None,
    nesterov: bool = False,
    *,
    noise_decay: Scalar = 0.95,
) -> Transform:
    """AdaScale: `sgd` as tuned for `base_batch`, sped up by what a larger batch is really worth.

    See `scale_by_adascale` for the gain, and `sgd` for the momentum.

    Paper: [Johnson et al., 2020](https://arxiv.org/abs/2007.05105).

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean((w - x) ** 2)
        >>> tx = gradtx.adascale(0.01, base_batch=8)
        >>> dp = gradtx.data_parallel(loss_fn, tx, microbatches=4, noise_scale=True)
        >>> _, metrics = dp.step(dp.init(0.0), np.random.default_rng(0).normal(size=256))
        >>> bool(1 < metrics["gain"] <= 256 / 8)
        True
    """
    return optimizer(
        optional_momentum(momentum, nesterov),
        scale_by_adascale(learning_rate, base_batch, noise_decay),
    )
