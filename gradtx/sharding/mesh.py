"""Meshes and the choice of splits, whether a mesh's axes are Auto or Explicit."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from gradtx.base import PyTree, checks
from gradtx.tree.shards import MeshAxes, Split, as_axes


def data_axes(mesh: Mesh, axis_name: Any) -> MeshAxes:
    """The axes of the user's `mesh` over which to split a batch."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"{checks.caller()}: mesh must be a jax.sharding.Mesh or None, not {mesh!r}."
        )
    axes = as_axes(axis_name)
    checks.require(
        axes and all(axis in mesh.axis_names for axis in axes),
        f"the mesh has the axes {mesh.axis_names}, and not {axis_name!r}. "
        "Pass the one over which to split the batch as axis_name.",
    )
    return axes


def mapped_size(axes: MeshAxes) -> int | None:
    """How many devices `axes` span, or None outside a function that is mapped over them."""
    try:
        return jax.lax.axis_size(axes)
    except NameError:
        return None


def size_of(axes: MeshAxes, sizes: Mapping[Any, int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def without_axes(split: Split, dropped: Sequence[Hashable]) -> Split:
    return tuple(tuple(axis for axis in axes if axis not in dropped) for axes in split)


def free_axes(shape: Sequence[int], split: Split, shards: int) -> list[int]:
    """The axes of an array that are still whole and divide into `shards`."""
    taken = split or ((),) * len(shape)
    return [a for a, n in enumerate(shape) if shards > 1 and n and n % shards == 0 and not taken[a]]


def split_further(split: Split, rank: int, dimension: int | None, axes: MeshAxes) -> Split:
    """`split` with `axes` on `dimension`, unless that is None."""
    split = split or ((),) * rank
    return tuple(own + axes if index == dimension else own for index, own in enumerate(split))


def bytes_on_device(tree: PyTree) -> int:
    """One device's share of a tree of arrays, or of shapes with shardings."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
