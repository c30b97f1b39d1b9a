"""Work on whole matrices, shared out among devices so that none repeats another's."""

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from gradtx.tree import Axes
from gradtx.tree.matrices import from_stacks, to_stacks
from gradtx.tree.shards import (
    MeshAxes,
    Split,
    as_varying,
    mesh_axes_of,
    mesh_of,
    own_shard,
    with_auto_axes,
)

# Takes a stack of matrices, and returns one of the same type. It must work on each by itself.
StackFunction = Callable[[jax.Array], jax.Array]


def map_matrices(
    function: StackFunction,
    leaves: Sequence[jax.Array],
    splits: Sequence[Split],
    views: Sequence[Axes],
) -> list[jax.Array]:
    """Apply `function` to the matrices of each leaf, of which this device may hold a shard."""
    mesh = mesh_of(leaves)

    def on_shards(leaves: Sequence[jax.Array]) -> list[jax.Array]:
        return _on_shards(function, leaves, splits, views)

    def on_mesh(leaves: Sequence[jax.Array]) -> list[jax.Array]:
        return jax.shard_map(
            lambda leaves: _on_wholes(function, leaves, views, [mesh.axis_names] * len(leaves)),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(leaves)

    if not leaves or mesh.empty:
        return on_shards(leaves)
    run = on_shards if mesh.manual_axes or mesh.size == 1 else on_mesh
    specs = [jax.typeof(leaf).sharding.spec for leaf in leaves]
    return jax.jit(with_auto_axes(run, mesh, specs))(list(leaves))


def _on_shards(
    function: StackFunction,
    shards: Sequence[jax.Array],
    splits: Sequence[Split],
    views: Sequence[Axes],
) -> list[jax.Array]:
    """Inside `pmap` or `shard_map`. A shard that holds whole matrices needs no other device."""
    cuts = [
        {d: axes for d, axes in enumerate(split) if axes and d in view.inputs + view.outputs}
        for split, view in zip(splits, views, strict=True)
    ]
    wholes = list(shards)
    for index, cut in enumerate(cuts):
        for dimension, axes in cut.items():
            wholes[index] = jax.lax.all_gather(wholes[index], axes, axis=dimension, tiled=True)
    results = _on_wholes(
        function, wholes, views, [mesh_axes_of(tuple(cut.values())) for cut in cuts]
    )
    return [
        own_shard(result, [cut.get(axis, ()) for axis in range(result.ndim)])
        for result, cut in zip(results, cuts, strict=True)
    ]


def _on_wholes(
    function: StackFunction,
    leaves: Sequence[jax.Array],
    views: Sequence[Axes],
    sharers: Sequence[MeshAxes],
) -> list[jax.Array]:
    """Each leaf is whole on all the devices along its `sharers`, and so is its result."""
    stacks = {
        (index, part): stack
        for index, (leaf, view) in enumerate(zip(leaves, views, strict=True))
        for part, stack in enumerate(to_stacks(leaf, view))
    }
    groups: dict[Hashable, list[Any]] = collections.defaultdict(list)
    for index in sorted(stacks, key=lambda index: -_cost(stacks[index])):
        stack = stacks[index]
        kind = stack.shape[1:], stack.dtype, jax.typeof(stack).manual_axis_type, sharers[index[0]]
        groups[kind].append(index)
    own: dict[MeshAxes, dict[Any, jax.Array]] = collections.defaultdict(dict)
    assigned = 0
    for members in groups.values():
        joined, axes = jnp.concatenate([stacks[index] for index in members]), sharers[members[0][0]]
        done = _own_share(function, joined, axes, assigned) if axes else function(joined)
        assigned += len(joined)
        ends = list(itertools.accumulate(len(stacks[index]) for index in members))
        own[axes].update(zip(members, jnp.split(done, ends[:-1]), strict=True))
    # The sum comes last, so that no device waits for another before it has done all its share.
    results: dict[Any, Any] = {}
    for axes, shares in own.items():
        results |= jax.lax.psum(shares, axes) if axes else shares
    parts = collections.defaultdict(list)
    for number, part in stacks:
        parts[number].append(results[number, part])
    return [from_stacks(parts[i], views[i], leaf.shape) for i, leaf in enumerate(leaves)]


def _cost(stack: jax.Array) -> int:
    return min(stack.shape[1:]) ** 2 * max(stack.shape[1:])


def _own_share(
    function: StackFunction, stack: jax.Array, axes: MeshAxes, assigned: int
) -> jax.Array:
    """The results for this device's matrices, and zeros. `assigned` went before."""
    devices, stack = jax.lax.axis_size(axes), as_varying(stack, axes)
    first = (jax.lax.axis_index(axes) - assigned) % devices
    places = first + jnp.arange(0, len(stack), devices, dtype=first.dtype)
    own = stack.at[places].get(mode="clip")
    done = jax.lax.cond(first < len(stack), function, jnp.zeros_like, own)
    return jnp.zeros_like(stack).at[places].set(done, mode="drop")
