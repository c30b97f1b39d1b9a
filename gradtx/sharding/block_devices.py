"""Work on matrices and their state, on one device, in a mapped function or on a mesh."""

import contextvars
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from gradtx.base import PyTree
from gradtx.base.context import setting
from gradtx.engine import Scope
from gradtx.sharding.buckets import on_shards
from gradtx.sharding.exchange import BlockFunction, Sharded, Work
from gradtx.sharding.mesh import free_axes, size_of, split_further, without_axes
from gradtx.sharding.owners import Owners
from gradtx.tree import Axes, Keys
from gradtx.tree.shards import (
    Split,
    as_varying,
    gathered,
    mesh_axes_of,
    mesh_of,
    own_shard,
    spec_of,
    split_of,
    with_auto_axes,
)

# From this many elements on, matrices on an Auto mesh are taken to be sharded.
_TOO_LARGE_TO_GATHER = 2**28

_Splits = Mapping[tuple[Keys, tuple[int, ...]], Split]
_known: contextvars.ContextVar[_Splits] = contextvars.ContextVar("splits on the mesh")
_collected: contextvars.ContextVar[dict[Keys, Owners]] = contextvars.ContextVar("owners")


def knowing_splits(splits: _Splits) -> AbstractContextManager[Any]:
    """Say how the leaves of these paths and shapes are sharded over the current mesh."""
    return setting(_known, splits)


def collecting_owners() -> AbstractContextManager[dict[Keys, Owners]]:
    """Gather the owners that the transforms in here choose for each parameter."""
    return setting(_collected, {})


class Devices:
    """The devices that hold the matrices of `scope`, of which `arrays` has one for each leaf.

    A wrong idea of their shardings costs traffic, and never changes a result.
    """

    def __init__(self, scope: Scope, views: Mapping[int, Axes], arrays: Mapping[int, Any]) -> None:
        self._mesh = mesh = mesh_of(list(arrays.values()))
        self._is_global = mesh.size > 1 and not mesh.manual_axes
        is_large = sum(x.size for x in arrays.values()) >= _TOO_LARGE_TO_GATHER
        self.owners = {}
        for index, axes in views.items():
            split, shape = scope.split(index), scope.tree.shapes[index]
            if self._is_global and not any(split):
                split = split_of(jax.typeof(arrays[index]).sharding.spec, len(shape))
                free = free_axes(shape, split, size_of(mesh.auto_axes, mesh.shape))
                likely = next((a for a in free if is_large and a not in axes.layers), None)
                guess = split_further(split, len(shape), likely, mesh.auto_axes)
                split = _known.get({}).get((scope.tree.keys[index], shape), guess)
            self.owners[index] = Owners(axes, split)
        # A mapped axis other than the mesh's, such as `vmap`'s.
        self._is_global &= not any(map(any, map(scope.split, views)))
        for index, own in self.owners.items():
            if _collected.get({}).setdefault(scope.tree.keys[index], own) != own:
                raise ValueError(
                    f'state_specs: two transforms see different matrices in "'
                    f'{scope.tree.paths[index]}". Give them the same axes.'
                )

    def state_split(self, index: int, shape: Sequence[int]) -> Split:
        owners = self.owners[index]
        size = self._mesh.shape.get if self._is_global else jax.lax.axis_size
        return owners.state_split(shape, {a: size(a) for a in mesh_axes_of(owners.split)})

    def shard_shape(self, shape: Sequence[int], split: Split) -> tuple[int, ...]:
        """The shape that an array has here: whole, unless this is a mapped function."""
        counts = (jax.lax.axis_size(axes) if axes and not self._is_global else 1 for axes in split)
        return tuple(size // count for size, count in zip(shape, counts, strict=True))

    def repeated(self, value: jax.Array, shape: Sequence[int], split: Split, like: Any) -> Any:
        """`value` broadcast to `shape`, in shards on the devices of `like`."""
        if self._is_global:
            return _broadcast(value, like, self._mesh, tuple(shape), split)
        return as_varying(own_shard(jnp.broadcast_to(value, shape), split), mesh_axes_of(split))

    def shared(
        self, state: Sharded, shape: Sequence[int], each: Sequence[int], index: int
    ) -> Sharded:
        """A state of `shape` on the owners of all blocks that share it. Unshared, it has `each`."""
        pairs = zip(self.state_split(index, each), shape, strict=True)
        split = tuple(axes if size > 1 else () for axes, size in pairs)
        whole = state.array
        if self._is_global or split == state.split:
            return Sharded(whole, split)
        for axis, axes in enumerate(state.split):
            whole = gathered(whole, axes, axis) if axes else whole
        return Sharded(own_shard(whole, split), split)

    def map(self, function: BlockFunction, works: list[Work]) -> list[Work]:
        """Apply `function` to each block, on the block's owner."""
        if not works or self._mesh.empty:
            return on_shards(function, works, ())
        return _on_mesh(function, works, self._mesh, self._is_global)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), keep_unused=True)
def _broadcast(value: Any, like: Any, mesh: AbstractMesh, shape: Any, split: Split) -> jax.Array:
    def build(value: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(jnp.broadcast_to(value, shape), spec_of(split))

    explicit = without_axes(split, mesh.auto_axes)
    return with_auto_axes(build, mesh, spec_of(explicit))(value)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _on_mesh(
    function: BlockFunction, works: list[Work], mesh: AbstractMesh, is_global: bool
) -> list[Work]:
    results = [work.outline_of_result() for work in works]
    run: Any = functools.partial(on_shards, mesh_axes=mesh.axis_names if is_global else ())
    if is_global:
        specs = jax.P(), _specs(works)
        run = jax.shard_map(run, in_specs=specs, out_specs=_specs(results), check_vma=False)
    as_given = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, results)
    return with_auto_axes(run, mesh, as_given)(function, works)


def _specs(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda each: Sharded(spec_of(each.split), each.split),
        tree,
        is_leaf=lambda node: isinstance(node, Sharded),
    )
