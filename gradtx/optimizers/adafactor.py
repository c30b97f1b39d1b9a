"""Adafactor, whose second moment is one number for each row and one for each column."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, ScalarOrSchedule, Transform, checks
from gradtx.base.numerics import above_zero, abs_square, increment, safe_sqrt, zero_count
from gradtx.combinators.chain import chain
from gradtx.engine import Leaf, Moments, declare_state, per_leaf
from gradtx.optimizers.learning_rate import scale, scale_by_learning_rate
from gradtx.optimizers.sgd import ema
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree import Axes, AxesByGlob, Choice

# Lets a parameter that starts at zero move.
_LEAST_SCALE = 1e-3
# Not jnp.float32, which is callable: optax.inject_hyperparams would take it for a schedule.
_FLOAT32 = jnp.dtype("float32")


@declare_state("adafactor", count="count", v_row="square", v_col="square", v="square")
class FactoredState(NamedTuple):
    """A leaf has either `v`, or the two factors, which have size 1 along one axis each."""

    count: jax.Array  # type: ignore[assignment]
    v_row: PyTree
    v_col: PyTree
    v: PyTree


def _longest_two(shape: tuple[int, ...], axes: Axes) -> list[int]:
    return sorted(axes.own(len(shape)), key=lambda axis: shape[axis])[-2:]


def _without(field: str, least: float, shape: tuple[int, ...], axes: Axes) -> list[int] | None:
    """The axes that `field` averages over, or None if this leaf does not have it."""
    longest = _longest_two(shape, axes)
    if len(longest) < 2 or shape[longest[0]] < least:
        return [] if field == "v" else None
    if axes.parts:
        raise ValueError(
            "adafactor: the parts of a fused matrix share their factors. Leave out parts."
        )
    return {"v_row": longest[1:], "v_col": longest[:1]}.get(field)


def _factored_rms(
    g: jax.Array, leaf: Leaf, *, v_row: Any, v_col: Any, v: Any, decay: Scalar, eps: Scalar
) -> tuple[jax.Array, Moments]:
    square = abs_square(g) + eps
    if v is not None:
        v = decay * v + (1 - decay) * square
        return g / safe_sqrt(v), {"v": v}
    shorter, longer = _longest_two(leaf.shape, leaf.axes)
    v_row = decay * v_row + (1 - decay) * leaf.mean(square, longer)
    v_col = decay * v_col + (1 - decay) * leaf.mean(square, shorter)
    by_row = safe_sqrt(leaf.mean(v_row, shorter)) / safe_sqrt(v_row)
    return g * by_row / safe_sqrt(v_col), {"v_row": v_row, "v_col": v_col}


def _clip_rms(u: jax.Array, leaf: Leaf, *, threshold: Scalar) -> tuple[jax.Array, Moments]:
    return u / jnp.maximum(safe_sqrt(leaf.mean(abs_square(u))) / threshold, 1), {}


def _times_param_rms(u: jax.Array, leaf: Leaf) -> tuple[jax.Array, Moments]:
    return u * jnp.maximum(safe_sqrt(leaf.mean(abs_square(leaf.param))), _LEAST_SCALE), {}


@checks.checked
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: checks.Whole = 128,
    decay_rate: checks.NonNegative = 0.8,
    decay_offset: checks.Finite = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: checks.Limit | None = 1.0,
    momentum: checks.Decay | None = None,
    dtype_momentum: checks.StorageDtype = _FLOAT32,
    weight_decay_rate: checks.Rate | None = None,
    eps: checks.NonNegative = 1e-30,
    factored: bool = True,
    weight_decay_mask: Choice = None,
    *,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Adafactor: `u = g / √v`, `w ← w − η·rms(w)·u / max(1, rms(u)/d) − λw`.

    `v` is a moving average of `g² + ε` whose decay at step `t` is `1 − t⁻ᶜ`. For a large matrix
    only its row means `r` and column means `s` are kept, and `v = rs / mean(r)`.

    Paper: [Shazeer and Stern, 2018](https://arxiv.org/abs/1804.04235).

    Args:
        learning_rate: `η`, or a schedule for it. None means 1.
        min_dim_size_to_factor: A leaf is factored if its two longest axes are at least this long.
        decay_rate: `c`.
        decay_offset: The steps to take off `t`, which is never less than 1.
        multiply_by_parameter_scale: Whether to include `rms(w)`, which counts as at least 0.001.
        clipping_threshold: `d`, or None not to clip.
        momentum: The decay of a moving average of the steps, or None for none.
        dtype_momentum: How to store that average; by default in float32.
        weight_decay_rate: `λ`, or a schedule for it. It is not multiplied by `η`.
        eps: `ε`.
        factored: Whether to factor any leaf.
        weight_decay_mask: The leaves to decay; by default all.
        stacked: The leaves whose leading axis counts layers, each with statistics of its own.
        axes: `Axes` by glob, for layers along other axes and experts.

    Examples:
        >>> tx = gradtx.adafactor(0.01)
        >>> state = tx.init(jnp.ones((512, 1024)))[0]
        >>> state.v_row.shape, state.v_col.shape
        ((512, 1), (1, 1024))
    """
    least = min_dim_size_to_factor if factored else jnp.inf

    def init(leaves: Any) -> FactoredState:
        moments = (
            leaves.full(0, real=True, without=functools.partial(_without, field, least))
            for field in ("v_row", "v_col", "v")
        )
        return FactoredState(zero_count(), *moments)

    def begin(state: FactoredState) -> tuple[FactoredState, dict[str, Any]]:
        count = increment(state.count)
        age = jnp.maximum(jnp.asarray(count, float) - jnp.asarray(decay_offset, float), 1)
        return state._replace(count=count), {"decay": 1 - age ** -jnp.asarray(decay_rate, float)}

    by_layer = functools.partial(per_leaf, stacked=stacked, axes=axes)
    constants = {"eps": above_zero(eps)}
    parts = [by_layer(_factored_rms, init=init, begin=begin, constants=constants)]
    if clipping_threshold is not None:
        parts.append(by_layer(_clip_rms, constants={"threshold": clipping_threshold}))
    if learning_rate is not None:
        parts.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        parts.append(by_layer(_times_param_rms, needs_params=True))
    if momentum is not None:
        parts.append(ema(momentum, False, dtype_momentum))
    if weight_decay_rate is not None:
        parts.append(
            add_decayed_weights(weight_decay_rate, weight_decay_mask, stacked=stacked, axes=axes)
        )
    return chain(*parts, scale(-1), keep_master_weights())
