"""The recipe's rules for the size of each kind of leaf's step, so that they hold at any width."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar
from gradtx.base.numerics import abs_square, safe_sqrt
from gradtx.engine import Leaf, Moments, Scope, declare_state
from gradtx.optimizers.newton_schulz import step_size
from gradtx.optimizers.whitened_muon import whitened_blocks
from gradtx.tree.matrices import Matrices

_LEAST_RMS = 0.01


@declare_state("embedding_scale", first_rms="moment")
class EmbeddingScaleState(NamedTuple):
    first_rms: PyTree  # 0 until the first step


def unset(leaves: Scope) -> EmbeddingScaleState:
    return EmbeddingScaleState(
        leaves.full(0, jnp.float32, real=True, without=lambda shape, axes: axes.own(len(shape)))
    )


def _first_rms(leaf: Leaf, stored: jax.Array) -> jax.Array:
    own = leaf.axes.own(len(leaf.shape))
    rms = jnp.maximum(safe_sqrt(leaf.mean(abs_square(leaf.param), own)), _LEAST_RMS)
    return jnp.where(stored == 0, rms, stored)


def times_first_rms(g: jax.Array, leaf: Leaf, *, first_rms: jax.Array, factor: Scalar) -> Any:
    first_rms = _first_rms(leaf, first_rms)
    return factor * first_rms * g, {"first_rms": first_rms}


def by_first_size(g: jax.Array, leaf: Leaf, *, first_rms: jax.Array, factor: Scalar) -> Any:
    """`spectral`, but less for weights that start below LeCun's size, which it would drown."""
    first_rms, (rows, columns) = _first_rms(leaf, first_rms), leaf.axes.sides(leaf.shape)
    share = jnp.clip((first_rms * math.sqrt(_inputs(leaf))) ** 0.25, 0.5, 1)
    # A tied embedding is sized as the head that it also is.
    is_tied = leaf.axes.kind == "tied"
    g = math.sqrt(rows / columns) * g if is_tied else spectral(g, leaf, factor=1)[0]
    return factor * share * g, {"first_rms": first_rms}


def by_token(g: jax.Array, leaf: Leaf, *, size: int) -> tuple[jax.Array, Moments]:
    """Shampoo's direction, with a root mean square of at most 2 in each token's row."""
    matrices = Matrices(leaf.shape, leaf.axes, size)
    matrix, block = matrices.parts[0], (matrices.rows.length, matrices.columns[0].length)
    return 2 * math.sqrt(block[1]) / step_size(matrix, block, None) * g, {}


def over_inputs(g: jax.Array, leaf: Leaf, *, factor: Scalar) -> tuple[jax.Array, Moments]:
    return factor / _inputs(leaf) * g, {}


def spectral(g: jax.Array, leaf: Leaf, *, factor: Scalar) -> tuple[jax.Array, Moments]:
    inputs, outputs = leaf.axes.sides(leaf.shape)
    return factor * math.sqrt(min(4 * outputs / inputs, 1)) * g, {}


def unit_rms(g: jax.Array, leaf: Leaf, *, size: int) -> tuple[jax.Array, Moments]:
    """An orthogonalised direction, with a root mean square of about 1."""
    matrices = whitened_blocks(leaf.shape, leaf.axes, size)
    matrix, block = matrices.parts[0], (matrices.rows.length, matrices.columns[0].length)
    return math.sqrt(max(block)) / step_size(matrix, block, None) * g, {}


def over_root_of_inputs(g: jax.Array, leaf: Leaf, *, factor: Scalar) -> tuple[jax.Array, Moments]:
    """At a small batch a step is mostly noise, whose effect grows only with that root."""
    return factor / math.sqrt(_inputs(leaf)) * g, {}


def _inputs(leaf: Leaf) -> int:
    """As a head, a tied embedding sums over its columns."""
    return leaf.axes.sides(leaf.shape)[leaf.axes.kind == "tied"]
