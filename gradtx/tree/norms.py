"""The one place where a norm is computed."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.checks import is_traced
from gradtx.base.dtypes import common_dtype, is_trainable, widen
from gradtx.base.numerics import abs_square, safe_sqrt
from gradtx.tree.shards import MeshAxes, sum_over_devices

# A leaf with fewer elements costs more in launching its kernels than in running them.
SMALL = 2**15
# XLA is slow to compile a stack of more.
_MOST_TOGETHER = 16


def like_groups(arrays: Sequence[jax.Array], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Positions in groups: small arrays of one type and kind together, and each other one alone."""
    groups: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    for index, (array, kind) in enumerate(zip(arrays, kinds, strict=True)):
        key = (jax.typeof(array), kind) if array.size < SMALL else index
        if key not in filling or len(filling[key]) == _MOST_TOGETHER:
            filling[key] = []
            groups.append(filling[key])
        filling[key].append(index)
    return groups


@functools.partial(jax.jit, static_argnames="over")
def sum_of_squares(x: jax.Array, over: tuple[int, ...]) -> jax.Array:
    """`Σ|x|²` in at least float32, over some axes, which are kept with size 1."""
    return jnp.sum(abs_square(widen(x)), over, keepdims=True)


@jax.jit
def _sum_of_all(alike: list[jax.Array], factor: jax.Array | float | None = None) -> jax.Array:
    x = widen(alike[0] if len(alike) == 1 else jnp.stack(alike))
    return jnp.sum(abs_square(x if factor is None else x * jnp.asarray(factor, x.dtype)))


def norm_of_leaves(
    leaves: Sequence[jax.Array], axes: Sequence[MeshAxes], *, may_overflow: bool = False
) -> jax.Array:
    """The norm of all leaves together, where each is split over its mapped `axes`.

    It is right even where the squares overflow, unless `may_overflow` lets it be infinite there.
    """
    if not leaves:
        return jnp.zeros((), jnp.float32)
    groups = like_groups(leaves, axes)
    alike = [[leaves[index] for index in group] for group in groups]

    def total_of(own: list[jax.Array]) -> jax.Array:
        sums = sum_over_devices(own, [axes[group[0]] for group in groups])
        return jnp.sum(jnp.stack(sums, dtype=common_dtype(*sums)))

    own = [_sum_of_all(arrays) for arrays in alike]
    total = total_of(own)
    if may_overflow or not (is_traced(total) or jnp.isinf(total)):
        return safe_sqrt(total)
    # A power of two, so exact, and small enough that the sum of any finite squares fits.
    shrink = 2.0 ** (-jnp.finfo(total.dtype).maxexp * 5 // 8)

    def shrunk_norm(factors: Sequence[Any]) -> jax.Array:
        return safe_sqrt(total_of(list(map(_sum_of_all, alike, factors)))) / shrink

    def in_one_pass() -> jax.Array:
        # An accelerator takes both sums in one kernel, and a branch would make the host wait.
        return jnp.where(jnp.isinf(total), shrunk_norm([shrink] * len(alike)), safe_sqrt(total))

    def on_overflow_only() -> jax.Array:
        # A CPU kernel has one output. No sum is negative, but were the factor plainly a constant,
        # XLA would reserve scratch memory for a copy of it in every shape.
        return jax.lax.cond(
            jnp.isinf(total),
            lambda: shrunk_norm([jnp.where(each < 0, 0, shrink) for each in own]),
            lambda: safe_sqrt(total),
        )

    return jax.lax.platform_dependent(cpu=on_overflow_only, default=in_one_pass)


def global_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm of all floating leaves together, in at least float32.

    Examples:
        >>> float(gradtx.global_norm({"a": jnp.array([3.0]), "b": jnp.array([4.0])}))
        5.0
    """
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_trainable(leaf)]
    return norm_of_leaves(leaves, [()] * len(leaves))
