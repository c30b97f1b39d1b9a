"""Measuring the gradient's noise on one batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gradtx.base import PyTree, checks
from gradtx.data import batch_size_of
from gradtx.diagnostics.probe import Landscape, Loss, Weights
from gradtx.optimizers.gradient_noise import GradientNoise
from gradtx.tree.norms import global_norm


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
        loss_fn: `loss_fn(params, batch)` returns the mean loss of the examples that it is given.
        params: The parameters.
        batch: Examples drawn at random from the training data.
        microbatches: Into how many parts each device cuts its examples; by default one for each
            example. Fewer are faster, and a loss that uses batch statistics needs several examples
            in each.
        weight_fn: What the loss is a mean over, as in `value_and_grad`.
        loss_per_microbatch: Whether you mean the mean of the parts' losses, as there.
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
    own_size = size // landscape.devices
    parts = own_size if microbatches is None else microbatches
    _, grads, noise = landscape.compiled(_measure, parts)()
    if microbatches is None and not checks.is_traced(noise.signal):
        _refuse_mixed_examples(landscape, own_size, grads, noise)
    return noise


def _measure(loss: Loss, parts: int, weights: Weights, batch: PyTree) -> Any:
    # The noise is that of the parts' gradients, whatever batch statistics they use.
    return loss.value_and_grad(parts, noise=True, may_normalise=True)(weights, batch)


def _gap(loss: Loss, parts: int, weights: Weights, batch: PyTree, grads: Weights) -> jax.Array:
    _, others = loss.value_and_grad(parts, may_normalise=True)(weights, batch)
    return global_norm(jax.tree.map(jnp.subtract, others, grads))


def _refuse_mixed_examples(
    landscape: Landscape, size: int, grads: Weights, noise: GradientNoise
) -> None:
    """Unless the loss mixes examples, taking them a few at a time gives the same gradient."""
    few = next((few for few in range(2, 9) if size % few == 0), 1)
    gap = landscape.compiled(_gap, size // few)
    square = abs(noise.signal) + noise.variance / noise.batch_size
    checks.require(
        not gap(grads) ** 2 > 0.01 * square,
        "an example's gradient depends on the examples beside it, as with BatchNorm or dropout. "
        "Pass microbatches, so that each part has as many examples as in training.",
    )
