"""The gradient's noise: its estimate from the parts of a batch, and its average over steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Transform, checks
from gradtx.base.numerics import divide_or, increment, zero_count
from gradtx.engine import Flow, Pending, Scope, Stage, as_transform, declare_state


class GradientNoise(NamedTuple):
    """What one batch shows of the gradient's noise. Both estimates are unbiased.

    Attributes:
        variance: `tr(Σ)`: the variance of one example's gradient, summed over all parameters.
        signal: `‖∇f‖²`: the square of the true gradient's norm. An estimate may be negative.
        batch_size: The examples of the batch that have any weight.
    """

    variance: jax.Array
    signal: jax.Array
    batch_size: jax.Array

    @property
    def noise_scale(self) -> jax.Array:
        """`variance / signal`, in examples. It is infinite if the noise hides the signal."""
        return _noise_scale(self.variance, self.signal)


def _noise_scale(variance: jax.Array, signal: jax.Array) -> jax.Array:
    return divide_or(jnp.inf, jnp.maximum(variance, 0), jnp.maximum(signal, 0))


class PartSquares(NamedTuple):
    """The weighted mean of `‖gᵢ‖²` over a batch's parts, and counts of those with weight."""

    mean_square: jax.Array
    parts: jax.Array
    examples: jax.Array

    def noise(self, norm: jax.Array) -> GradientNoise:
        """The estimate, given the whole gradient's norm. It is NaN with fewer than two parts."""
        parts, examples = self.parts.astype(norm.dtype), self.examples.astype(norm.dtype)
        variance_of_mean = divide_or(jnp.nan, self.mean_square - norm**2, jnp.maximum(parts - 1, 0))
        return GradientNoise(examples * variance_of_mean, norm**2 - variance_of_mean, examples)


def _noise_metrics(state: "NoiseState") -> dict[str, jax.Array]:
    scale = _noise_scale(state.variance, state.signal)
    return {"noise_scale": scale, "grad_variance": state.variance, "grad_signal": state.signal}


@declare_state(
    "noise", samples="statistic", variance="statistic", signal="statistic", metrics=_noise_metrics
)
class NoiseState(NamedTuple):
    """Moving averages over the `samples` finite estimates so far."""

    samples: jax.Array
    variance: jax.Array
    signal: jax.Array


class NoiseTracker(Stage):
    """Averages the `noise` keyword over steps, and leaves the updates alone."""

    def __init__(self, decay: Scalar) -> None:
        self._name = checks.caller()
        self._decay = decay

    def init(self, scope: Scope) -> NoiseState:
        return NoiseState(zero_count(), jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))

    def given(self, flow: Flow) -> GradientNoise:
        """This step's estimate, in float32."""
        noise = flow.keywords.get("noise")
        if not isinstance(noise, GradientNoise):
            raise TypeError(
                f"{self._name}: needs the gradient's noise. Give data_parallel noise_scale=True, "
                "or call update(..., noise=noise) with what value_and_grad(noise=True) returns. "
                "Inside accumulate there is none: use microbatches instead."
            )
        return GradientNoise(*(jnp.asarray(value, jnp.float32) for value in noise))

    def run(self, flow: Flow, scope: Scope, state: NoiseState) -> Pending:
        noise = self.given(flow)
        usable = jnp.isfinite(noise.variance) & jnp.isfinite(noise.signal)
        samples = increment(state.samples)
        # A plain mean at first, so that the zero start leaves no bias.
        share = jnp.maximum(1 / samples.astype(jnp.float32), jnp.float32(1 - self._decay))
        moved = NoiseState(
            samples,
            state.variance + share * (noise.variance - state.variance),
            state.signal + share * (noise.signal - state.signal),
        )
        return lambda: jax.tree.map(lambda new, old: jnp.where(usable, new, old), moved, state)


@checks.checked
def track_noise(decay: checks.Decay = 0.95) -> Transform:
    """Smooth the gradient's noise over steps, for `metrics`. The updates pass unchanged.

    `update` takes the keyword `noise`, from `value_and_grad(noise=True)`. The variance and the
    signal are averaged apart and then divided, because one step's signal can be negative.
    `metrics` reports `noise_scale`, `grad_variance` and `grad_signal`.

    Paper: [McCandlish et al., 2018](https://arxiv.org/abs/1812.06162).

    Args:
        decay: The decay of the moving averages.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean(w * x)
        >>> measure = gradtx.value_and_grad(loss_fn, microbatches=2, noise=True)
        >>> _, grad, noise = measure(0.0, jnp.array([1.0, 2.0]))
        >>> tx = gradtx.chain(gradtx.track_noise(), gradtx.sgd(0.1))
        >>> _, state = tx.update(grad, tx.init(0.0), noise=noise)
        >>> float(gradtx.metrics(state)["noise_scale"])
        0.25
    """
    return as_transform(NoiseTracker(decay))
