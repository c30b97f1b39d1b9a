"""The one place where a norm is computed."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx.core.dtypes import common_dtype, is_trainable, widen
from gradtx.core.layout import Axes, sum_over_devices
from gradtx.core.numerics import abs_square, safe_sqrt
from gradtx.core.protocol import PyTree


@functools.partial(jax.jit, static_argnames="stacked_axes")
def sum_of_squares(x: jax.Array, stacked_axes: int = 0) -> jax.Array:
    """`Σ|x|²` in at least float32, for each layer along the first `stacked_axes` axes."""
    x = widen(x)
    return jnp.sum(abs_square(x), axis=tuple(range(stacked_axes, x.ndim)))


def total_of_squares(leaves: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """`Σ|x|²` over all leaves, where each is split over its mapped `axes`. It may overflow."""
    if not leaves:
        return jnp.zeros((), jnp.float32)
    sums = sum_over_devices([sum_of_squares(leaf) for leaf in leaves], axes)
    return jnp.sum(jnp.stack(sums, dtype=common_dtype(*sums)))


def norm_of_leaves(leaves: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """The root of `total_of_squares`, right even where the squares overflow."""
    total = total_of_squares(leaves, axes)
    # A power of two, so exact, and small enough that the sum of any finite squares fits.
    shrink = 2.0 ** (-jnp.finfo(total.dtype).maxexp * 5 // 8)

    def shrunk_norm() -> jax.Array:
        shrunk = [jnp.asarray(leaf, common_dtype(leaf, total)) * shrink for leaf in leaves]
        return safe_sqrt(total_of_squares(shrunk, axes)) / shrink

    return jax.lax.cond(jnp.isinf(total), shrunk_norm, lambda: safe_sqrt(total))


def global_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm of all floating leaves together, in at least float32.

    >>> float(gradtx.global_norm({"a": jnp.array([3.0]), "b": jnp.array([4.0])}))
    5.0
    """
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_trainable(leaf)]
    return norm_of_leaves(leaves, [()] * len(leaves))
