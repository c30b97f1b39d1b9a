"""The loss around a solution: its worst value nearby, and its values along a line."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_trainable, wide_dtype
from gradtx.diagnostics.probe import Landscape, Loss, Weights, random_like
from gradtx.tree.paths import FlatTree, require_alike


def _climb(
    loss: Loss,
    microbatches: int,
    weights: Weights,
    batch: PyTree,
    epsilon: float,
    place: Weights,
    uphill: Weights,
    stride: float,
) -> Any:
    """`place` is in units of the box, from −1 to 1."""
    pairs = zip(place, uphill, strict=True)
    place = [jnp.clip(z + stride * up.astype(z.dtype), -1, 1) for z, up in pairs]
    moved = [w + epsilon * (jnp.abs(w) + 1) * z for w, z in zip(weights, place, strict=True)]
    value, grads = loss.value_and_grad(microbatches)(moved, batch)
    # At an exact minimum the gradient points nowhere, so the last direction stays.
    pairs = zip(grads, uphill, strict=True)
    return value, place, [jnp.where(g == 0, up, jnp.sign(g).astype(up.dtype)) for g, up in pairs]


def _first_climb(loss: Loss, seed: int, weights: Weights, batch: PyTree) -> tuple[Weights, Weights]:
    """The centre of the box, and a random direction."""
    signs = [jnp.sign(draw).astype(jnp.int8) for draw in random_like(weights, seed)]
    return list(map(jnp.zeros_like, weights)), signs


@checks.checked
def keskar_sharpness(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *,
    epsilon: checks.Positive = 5e-4,
    iterations: checks.Count = 10,
    microbatches: checks.Count = 1,
    weight_fn: Callable[[PyTree], Any] | None = None,
    loss_per_microbatch: bool = False,
    mesh: Mesh | None = None,
    axis_name: Any = "data",
    seed: checks.Whole = 0,
) -> float:
    """Keskar's measure: `100·(max f(w + z) − f(w)) / (1 + f(w))` over `|zᵢ| ≤ ε(|wᵢ| + 1)`.

    The maximum is sought by projected ascent, so the result is a lower bound. The other arguments
    are those of `sharpness`.

    Paper: [Keskar et al., 2017](https://arxiv.org/abs/1609.04836).

    Args:
        epsilon: `ε`, the size of the box. In bfloat16, a weight above about 0.25 cannot move as
            little as the default, which loosens the bound.
        iterations: The steps of ascent.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean((w - x) ** 2)
        >>> round(gradtx.keskar_sharpness(loss_fn, 1.0, np.ones(4), epsilon=0.1), 3)
        4.0
    """
    landscape = Landscape(loss_fn, params, batch, weight_fn, loss_per_microbatch, mesh, axis_name)
    checks.require(not any(map(jnp.iscomplexobj, landscape.weights)), "params must be real.")
    climb = functools.partial(landscape.compiled(_climb, microbatches), epsilon)
    start, place, uphill = climb(*landscape.compiled(_first_climb, seed)(), 0.0)
    checks.require(
        math.isfinite(start) and start > -1, f"the loss must be finite and above −1, not {start}."
    )
    highest, stride = float(start), 2.0
    for _ in range(iterations):
        loss, *reached = climb(place, uphill, stride)
        if float(loss) > highest:
            highest, (place, uphill) = float(loss), reached
        else:
            stride /= 4
    return 100 * (highest - float(start)) / (1 + float(start))


class LossSlice(NamedTuple):
    """The loss at each position along a line, where 0 is its start and 1 its end."""

    positions: np.ndarray
    losses: np.ndarray


def _loss_between(
    loss: Loss, microbatches: int, starts: Weights, batch: PyTree, ends: Weights, alpha: float
) -> jax.Array:
    weights = [(1 - alpha) * a + alpha * b for a, b in zip(starts, ends, strict=True)]
    return loss.value_and_grad(microbatches)(weights, batch)[0]


@checks.checked
def loss_slice(
    loss_fn: Callable[..., Any],
    start: PyTree,
    end: PyTree,
    batch: PyTree,
    *,
    positions: Any = None,
    microbatches: checks.Count = 1,
    weight_fn: Callable[[PyTree], Any] | None = None,
    loss_per_microbatch: bool = False,
    mesh: Mesh | None = None,
    axis_name: Any = "data",
) -> LossSlice:
    """The loss at `(1 − α)·start + α·end`. The other arguments are those of `sharpness`.

    Args:
        start: The parameters at `α = 0`.
        end: Those at `α = 1`.
        positions: The values of `α`; by default 31 from −1 to 2.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean((w - x) ** 2)
        >>> gradtx.loss_slice(loss_fn, 0.0, 2.0, np.ones(4), positions=[0, 0.5, 1]).losses.tolist()
        [1.0, 0.0, 1.0]
    """
    positions = np.linspace(-1, 2, 31) if positions is None else np.asarray(positions, float)
    checks.require(positions.ndim == 1, "positions must be a list of numbers, such as [0, 0.5, 1].")
    first, last = FlatTree(start).arrays(), FlatTree(end).arrays()
    require_alike({"start": first, "end": last}, "Pass two sets of parameters of one model.")
    landscape = Landscape(loss_fn, start, batch, weight_fn, loss_per_microbatch, mesh, axis_name)
    # By path: restored from a checkpoint, the same leaves may come in another order.
    paired = [jnp.asarray(last[k], wide_dtype(x)) for k, x in first.items() if is_trainable(x)]
    loss_at, ends = landscape.compiled(_loss_between, microbatches), landscape.weights_of(paired)
    return LossSlice(positions, np.array([float(loss_at(ends, float(at))) for at in positions]))
