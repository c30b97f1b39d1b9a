"""Measuring the gradient's noise on one batch."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from gradtx.base import PyTree, checks
from gradtx.data import batch_size_of
from gradtx.diagnostics.probe import Landscape, Loss, Weights
from gradtx.optimizers.gradient_noise import GradientNoise


@checks.checked
def gradient_noise(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *,
    microbatches: checks.Count | None = None,
    weight_fn: Callable[[PyTree], Any] | None = None,
    loss_per_microbatch: bool = False,
    mesh: Mesh | None = None,
    axis_name: Any = "data",
) -> GradientNoise:
    """The variance of one example's gradient, the true gradient's square, and their ratio.

    From `n` parts with `bᵢ` examples and gradients `gᵢ`, whose mean over all `B` examples is `ḡ`:
    `variance = (Σbᵢ‖gᵢ‖² − B‖ḡ‖²) / (n − 1)` and `signal = ‖ḡ‖² − variance / B`. It holds one
    part's gradient at a time. Use a batch several times as large as the noise scale.

    Paper: [McCandlish et al., 2018](https://arxiv.org/abs/1812.06162).

    Args:
        loss_fn: `loss_fn(params, batch)` returns the loss of the whole batch.
        params: The parameters.
        batch: Examples drawn at random from the training data.
        microbatches: Into how many parts each device cuts its examples; by default one for each
            example. Fewer are faster. BatchNorm needs several examples in each, and
            `loss_per_microbatch`.
        weight_fn: What to count in a batch, as in `value_and_grad`.
        loss_per_microbatch: Whether you mean the mean of the microbatches' losses, as there.
        mesh: The devices over which to split the examples. By default they stay where they are.
        axis_name: The mesh's data axis, or a tuple of them.

    Examples:
        >>> noise = gradtx.gradient_noise(lambda w, x: jnp.mean(w * x), 0.0, np.array([1.0, 2.0]))
        >>> float(noise.variance), float(noise.signal), float(noise.noise_scale)
        (0.5, 2.0, 0.25)
    """
    landscape = Landscape(loss_fn, params, batch, weight_fn, loss_per_microbatch, mesh, axis_name)
    size = batch_size_of("gradient_noise", landscape.batch)
    checks.require(size > 1, "one example has no variance. Pass a batch of at least two.")
    parts = size // landscape.devices if microbatches is None else microbatches
    return landscape.compiled(_measure, parts)()


def _measure(loss: Loss, parts: int, weights: Weights, batch: PyTree) -> GradientNoise:
    return loss.value_and_grad(parts, noise=True)(weights, batch)[2]
