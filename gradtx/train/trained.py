"""A model's floating leaves as a list, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_array, is_trainable
from gradtx.tree import FlatTree


def trained_leaves(params: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(params) if is_trainable(leaf)]


def with_trained_leaves(
    params: PyTree, leaves: list[Any], other: Callable[[Any], Any] = lambda leaf: leaf
) -> PyTree:
    """`params` with `leaves` in place of the trained ones, and `other(leaf)` for the rest."""
    given = iter(leaves)
    return jax.tree.map(lambda leaf: next(given) if is_trainable(leaf) else other(leaf), params)


def gradient_tree(params: PyTree, grads: list[jax.Array]) -> PyTree:
    """`grads` as a tree like `params`, with zeros for integer leaves and None for non-arrays."""
    return with_trained_leaves(
        params,
        grads,
        lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.int32) if is_array(leaf) else None,
    )


def overwritten_leaves(params: PyTree) -> list[int]:
    """The positions of the scales of Flax's fp8 layers, whose gradient is their new value."""
    paths = [keys for keys, leaf in FlatTree(params).arrays().items() if is_trainable(leaf)]
    return [index for index, keys in enumerate(paths) if "_overwrite_with_gradient" in keys]
