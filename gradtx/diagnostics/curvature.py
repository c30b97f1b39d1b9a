"""The loss's top curvature, and the learning rates that it allows."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gradtx.base import PyTree, checks
from gradtx.base.numerics import divide_or
from gradtx.diagnostics.probe import Landscape, Loss, Weights, random_like
from gradtx.tree.norms import global_norm

# One large eigenvalue among millions is faint in a random vector, and the first rounds may seem
# to have settled without it.
_LEAST_ITERATIONS = 10
# Below this share of the largest eigenvalue in size, float32 products are rounding error.
_RESOLUTION = 1e-6


def _unit(vector: Weights) -> tuple[Weights, jax.Array]:
    norm = global_norm(vector)
    return [x * divide_or(0, 1, norm).astype(x.dtype) for x in vector], norm


def _minus(vector: Weights, factor: Any, other: Weights) -> Weights:
    return [x - jnp.asarray(factor, x.dtype) * y for x, y in zip(vector, other, strict=True)]


def _first_vector(loss: Loss, seed: int, weights: Weights, batch: PyTree) -> Weights:
    return _unit(random_like(weights, seed))[0]


def _lanczos_step(
    loss: Loss,
    microbatches: int,
    weights: Weights,
    batch: PyTree,
    current: Weights,
    previous: Weights,
    coupling: float,
) -> tuple[Weights, jax.Array, jax.Array]:
    """The next basis vector, and the next two entries of the tridiagonal matrix."""

    def gradient(weights: Weights) -> Weights:
        return [g.conj() for g in loss.value_and_grad(microbatches)(weights, batch)[1]]

    product = _minus(jax.jvp(gradient, (weights,), (current,))[1], coupling, previous)
    with jax.numpy_dtype_promotion("standard"):
        diagonal = sum(jnp.sum(a.conj() * b).real for a, b in zip(current, product, strict=True))
    return *_unit(_minus(product, diagonal, current)), jnp.asarray(diagonal)


@checks.checked
def sharpness(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *,
    microbatches: checks.Count = 1,
    weight_fn: Callable[[PyTree], Any] | None = None,
    loss_per_microbatch: bool = False,
    mesh: Mesh | None = None,
    axis_name: Any = "data",
    tolerance: checks.Positive = 1e-3,
    max_iterations: checks.Count = 200,
    seed: checks.Whole = 0,
) -> float:
    """The largest eigenvalue of the loss's Hessian, even if a negative one is larger in size.

    It runs Lanczos's method on Hessian-vector products, and holds a few arrays like the parameters
    and one microbatch's activations. Call it outside `jit`.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the loss of the whole batch.
        params: The parameters. Low-precision ones are widened to float32.
        batch: The examples.
        microbatches: Into how many parts each device cuts its examples, to save memory.
        weight_fn: What to count in a batch, as in `value_and_grad`.
        loss_per_microbatch: Whether you mean the mean of the microbatches' losses, as there.
        mesh: The devices over which to split the examples. By default they stay where they are.
        axis_name: The mesh's data axis, or a tuple of them.
        tolerance: It stops when the result is this close to an eigenvalue, relative to its size.
        max_iterations: It raises an ArithmeticError if that takes more products than this.
        seed: Fixes the random first vector.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean(x) * (w[0] ** 2 - 5 * w[1] ** 2)
        >>> round(gradtx.sharpness(loss_fn, jnp.ones(2), np.ones(4)), 3)
        2.0
    """
    landscape = Landscape(loss_fn, params, batch, weight_fn, loss_per_microbatch, mesh, axis_name)
    step = landscape.compiled(_lanczos_step, microbatches)
    previous = current = landscape.compiled(_first_vector, seed)()
    diagonal: list[float] = []
    couplings = [0.0]
    for done in range(1, max_iterations + 1):
        following, coupling, entry = step(current, previous, couplings[-1])
        previous, current = current, following
        diagonal.append(float(entry))
        couplings.append(float(coupling))
        checks.require(
            math.isfinite(diagonal[-1] + couplings[-1]),
            "the loss's second derivative is not finite here. Look for NaN in the parameters and "
            "the batch, and for a square root or a norm of zero in the loss.",
        )
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(couplings[1:-1], -1))
        floor = _RESOLUTION * np.abs(values).max()
        settled = couplings[-1] * abs(vectors[-1, -1]) <= max(tolerance * abs(values[-1]), floor)
        if couplings[-1] <= floor or (settled and done >= min(_LEAST_ITERATIONS, max_iterations)):
            return float(values[-1])
    raise ArithmeticError(
        f"sharpness: after {max_iterations} iterations it is at least {values[-1]:.4g}, and has "
        "not settled. Raise max_iterations or tolerance."
    )


@checks.checked
def max_stable_learning_rate(
    sharpness: checks.Positive,
    momentum: checks.Decay = 0.0,
    form: Literal["heavy_ball", "nesterov", "averaged"] = "heavy_ball",
) -> float:
    """The learning rate above which gradient descent diverges on a quadratic of curvature `L`.

    | `form` | Optimizer | Limit on `ηL` |
    |---|---|---|
    | `"heavy_ball"` | `sgd(η, β)` | `2(1 + β)` |
    | `"nesterov"` | `nesterov(η, β)`, `sgd(η, β, nesterov=True)` | `2(1 + β) / (1 + 2β)` |
    | `"averaged"` | `chain(ema(β), sgd(η))` | `2(1 + β) / (1 − β)` |

    It does not apply to Adam, LARS, LAMB or Muon, which rescale the gradient.

    Args:
        sharpness: `L`, as `gradtx.sharpness` measures it.
        momentum: `β`. With 0, all three limits are 2.
        form: The kind of momentum.

    Examples:
        >>> gradtx.max_stable_learning_rate(10.0, momentum=0.5)
        0.3
    """
    divisors = {"heavy_ball": 1, "nesterov": 1 + 2 * momentum, "averaged": 1 - momentum}
    return float(2 * (1 + momentum) / divisors[form] / sharpness)
