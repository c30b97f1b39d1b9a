"""Where the other shards of a leaf are: along mapped axes, or wherever the compiler puts them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from gradtx.base import PyTree

type MeshAxes = tuple[Any, ...]

# For each dimension of a leaf, the mapped axes that it is split over. Empty for a whole leaf.
type Split = tuple[MeshAxes, ...]


def as_axes(axis_name: Any) -> MeshAxes:
    """One axis name, several or None, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def split_of(spec: Any, rank: int) -> Split:
    return tuple(as_axes(entry) for entry in spec) + ((),) * (rank - len(spec))


def spec_of(split: Split) -> PartitionSpec:
    """The spec of `split`, without trailing Nones: `jit` would take those for another spec."""
    while split and not split[-1]:
        split = split[:-1]
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in split))


def mesh_axes_of(split: Sequence[MeshAxes]) -> MeshAxes:
    """All the mapped axes in `split`, in a fixed order."""
    return tuple(sorted((axis for axes in split for axis in axes), key=str))


def axes_named_by(sharding: Any) -> set[Any]:
    """The mesh axes in a spec or a named sharding. Anything else names none."""
    spec = getattr(sharding, "spec", sharding)
    return set(jax.tree.leaves(tuple(spec))) if isinstance(spec, PartitionSpec) else set()


def whole_shape(shape: Sequence[int], split: Split) -> tuple[int, ...]:
    """The shape of the leaf of which a shard has `shape`."""
    counts = {axis: jax.lax.axis_size(axes) for axis, axes in enumerate(split) if axes}
    return tuple(size * counts.get(axis, 1) for axis, size in enumerate(shape))


def broadcasts(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether `sizes` is `shape`, but for axes of size 1."""
    return len(sizes) == len(shape) and all(n in (1, m) for n, m in zip(sizes, shape, strict=True))


def own_shard(whole: jax.Array, split: Sequence[MeshAxes]) -> jax.Array:
    """This device's shard of an array that it has in full."""
    for axis, axes in enumerate(split):
        if axes:
            size = whole.shape[axis] // jax.lax.axis_size(axes)
            whole = jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(axes) * size, size, axis)
    return whole


def varying_axes(value: jax.Array) -> frozenset[Hashable]:
    """The `shard_map` axes along which `value` may differ between devices."""
    return jax.typeof(value).manual_axis_type.varying


def as_varying(value: jax.Array, axes: MeshAxes) -> jax.Array:
    """`value`, marked as differing along `axes` wherever JAX keeps track of that."""
    missing = tuple(
        axis
        for axis in axes
        if axis in jax.sharding.get_abstract_mesh().manual_axes
        and axis not in varying_axes(value)
        and axis in varying_axes(jax.lax.axis_index(axis))
    )
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def varying_like(value: Any, described: Any) -> jax.Array:
    """`value`, marked as varying wherever the result of a `jax.typeof` is."""
    return as_varying(jnp.asarray(value), tuple(described.manual_axis_type.varying))


def zeros_of(described: Any) -> jax.Array:
    """Zeros with all of a type, as the other branch of a conditional needs them."""
    sharding = described.sharding if described.sharding.mesh.explicit_axes else None
    zeros = jnp.zeros(described.shape, described.dtype, out_sharding=sharding)
    return varying_like(zeros, described)


def gathered(shard: jax.Array, axes: MeshAxes, axis: int) -> jax.Array:
    """Undo `own_shard` along one axis."""
    # Where JAX tracks which values vary, it must learn that this one no longer does.
    shard = as_varying(shard, axes)
    to = "invarying" if varying_axes(shard) & set(axes) else "varying"
    return jax.lax.all_gather(shard, axes, axis=axis, tiled=True, to=to)


def sum_over_devices(parts: Sequence[jax.Array], axes: Sequence[MeshAxes]) -> list[jax.Array]:
    """Sum each small array over its mapped axes, with one collective for all that are alike."""
    parts = [as_varying(part, own) for part, own in zip(parts, axes, strict=True)]
    groups: dict[Hashable, list[int]] = {}
    for index, part in enumerate(parts):
        if axes[index]:
            groups.setdefault((axes[index], part.dtype, varying_axes(part)), []).append(index)
    totals = list(parts)
    for members in groups.values():
        packed = jnp.concatenate([parts[index].ravel() for index in members])
        ends = np.cumsum([parts[index].size for index in members])
        shards = jnp.split(jax.lax.psum(packed, axes[members[0]]), ends[:-1])
        for index, shard in zip(members, shards, strict=True):
            totals[index] = shard.reshape(parts[index].shape)
    return totals


def mesh_of(arrays: Sequence[jax.Array]) -> AbstractMesh:
    """The mesh that any of `arrays` is on, or else the current one, which may be empty."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def with_auto_axes(function: Callable[..., Any], mesh: AbstractMesh, out_specs: PyTree) -> Any:
    """`function`, with the compiler left to choose shardings inside it even on an Explicit mesh."""

    def call(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            if not mesh.explicit_axes:
                return function(*args)
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=out_specs
            )
            return automatic(*args)

    return call
