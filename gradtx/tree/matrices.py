"""A leaf as stacks of matrices, one stack for each part of a fused matrix."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.tree.axes import Axes


def to_stacks(leaf: jax.Array, axes: Axes) -> list[jax.Array]:
    """Arrays of shape (matrices, inputs, outputs)."""
    groups = axes.stack, axes.inputs, axes.outputs
    sizes = [math.prod(leaf.shape[axis] for axis in group) for group in groups]
    stack = leaf.transpose(sum(groups, ())).reshape(sizes)
    if not axes.parts:
        return [stack]
    columns = sizes[2] // leaf.shape[axes.outputs[0]]
    ends = list(itertools.accumulate(size * columns for size in axes.part_sizes(leaf.shape)))
    return jnp.split(stack, ends[:-1], axis=2)


def from_stacks(stacks: Sequence[jax.Array], axes: Axes, shape: Sequence[int]) -> jax.Array:
    """Undo `to_stacks` for a leaf of `shape`."""
    order = axes.stack + axes.inputs + axes.outputs
    joined = jnp.concatenate(stacks, axis=2).reshape([shape[axis] for axis in order])
    return joined.transpose(np.argsort(order).tolist())
