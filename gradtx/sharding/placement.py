"""Where the parameters and the optimizer's state live on a mesh."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from gradtx.base import PyTree
from gradtx.base.extras import is_instance
from gradtx.engine.declarations import MOMENTS, NESTED, declaration_of, find_states, instances
from gradtx.engine.storage import Quantized
from gradtx.precision.quantization import scales_split
from gradtx.sharding.mesh import free_axes, size_of, split_further
from gradtx.sharding.owners import Owners, block_state_splits
from gradtx.tree import Axes, FlatTree, Keys
from gradtx.tree.paths import is_box, is_hole
from gradtx.tree.shards import MeshAxes, Split, broadcasts, mesh_axes_of, spec_of, split_of


def given_splits(params: FlatTree, mesh: Mesh) -> dict[Keys, Split]:
    """How the user has split each leaf: by placing it, or else by the names in its Flax box."""
    splits = {}
    for keys, leaf, box in zip(params.keys, params.leaves, params.enclosing(is_box), strict=True):
        if not is_hole(leaf):
            described = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
            placed = getattr(getattr(described, "sharding", None), "spec", ())
            split = split_of(placed if any(placed) else _boxed_spec(box), jnp.ndim(leaf))
            split = tuple(tuple(axis for axis in axes if axis in mesh.shape) for axes in split)
            sizes = zip(split, jnp.shape(leaf), strict=False)
            splits[keys] = tuple(() if n % size_of(axes, mesh.shape) else axes for axes, n in sizes)
    return splits


def _boxed_spec(box: Any) -> Any:
    """A box's mesh axes, through Flax's rules if its names are logical ones."""
    if is_instance(box, "flax.nnx", "Variable"):
        return sys.modules["flax.nnx"].spmd.get_var_pspec(box) or ()
    if is_instance(box, "flax.linen", "LogicallyPartitioned"):
        return sys.modules["flax.linen"].logical_to_mesh_axes(box.names, box.rules)
    return getattr(box, "names", ())


@dataclasses.dataclass(frozen=True)
class Placement:
    """Chooses shardings for the arrays of one model.

    An array keeps its shape and is sharded along one free axis that divides, or not at all.
    Padding would tie the stored state to one number of devices. An axis that counts layers is the
    last resort, because a scan would have to gather the whole stack for each layer.

    Attributes:
        params: The parameters' shapes.
        splits: How the user has split each of them.
        axes: What their axes mean.
        data_axes: The mesh axes to shard the optimizer's state over, beside `splits`.
        param_axes: Those of them to shard the parameters over.
    """

    mesh: Mesh
    params: FlatTree
    splits: Mapping[Keys, Split]
    axes: Mapping[Keys, Axes]
    data_axes: MeshAxes
    param_axes: MeshAxes

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P())

    def stored_split(self, keys: Keys) -> Split:
        """How a parameter is split between steps."""
        split = self.splits[keys]
        if set(mesh_axes_of(split)) & set(self.data_axes):
            return split
        return self._divided(self.params.get(keys).shape, split, self.axes[keys], self.param_axes)

    def split(self, keys: Keys) -> Split:
        """How its gradient, its moments and its master weight are split."""
        split = self.stored_split(keys)
        others = tuple(axis for axis in self.data_axes if axis not in mesh_axes_of(split))
        return self._divided(self.params.get(keys).shape, split, self.axes[keys], others)

    def _divided(self, shape: Sequence[int], split: Split, axes: Axes, over: MeshAxes) -> Split:
        sizes = self.mesh.shape
        free = free_axes(shape, split, size_of(over, sizes))

        def cost(axis: int) -> tuple[bool, bool]:
            # Under FSDP a short axis is put off too, since it may count undeclared layers.
            is_shortest = axes.kind is None and len(shape) > 2 and axis == np.argmin(shape)
            is_short = 8 * shape[axis] <= max(shape) or is_shortest
            return axis in axes.layers, bool(self.param_axes and is_short)

        sharded = [a for a, own in enumerate(split) if set(own) & set(self.data_axes)]
        further = [a for a in sharded if shape[a] % size_of(split[a] + over, sizes) == 0]
        # Otherwise the first: gathering along a later one makes XLA keep a transposed copy.
        axis = min(free + further * (size_of(over, sizes) > 1), key=cost, default=None)
        return split_further(split, len(shape), axis, over)

    def _sharding(self, split: Split, shape: Sequence[int]) -> NamedSharding:
        kept = tuple(axes if size > 1 else () for axes, size in zip(split, shape, strict=True))
        return NamedSharding(self.mesh, spec_of(kept))

    def of_params(self, tree: PyTree, split: Callable[[Keys], Split]) -> PyTree:
        """The shardings of a tree that has the parameters' paths."""
        flat = FlatTree(tree)
        return flat.replace(
            {k: self._sharding(split(k), x.shape) for k, x in flat.arrays().items()}
        )

    def of_state(self, opt_state: Any) -> PyTree:
        """A moment is sharded like its parameter, and a block's state among its owners."""
        flat, splits = FlatTree(opt_state), {}
        for place, state in find_states(opt_state, declaration_of):
            for field, role in declaration_of(state).roles.items():  # type: ignore[union-attr]
                if role not in (*NESTED, "block"):
                    for keys, leaf in FlatTree(getattr(state, field)).arrays().items():
                        if role not in MOMENTS:
                            splits[*place, field, *keys] = ((),) * leaf.ndim
                        # Another library's wrapper may have given the moments other paths.
                        elif self._fits(keys, leaf.shape):
                            splits[*place, field, *keys] = self.split(keys)
        owners = {
            keys: Owners(axes, self.split(keys)) for keys, axes in self.axes.items() if axes.inputs
        }
        splits.update(block_state_splits(opt_state, owners, self.mesh.shape))
        for place, moment in instances(opt_state, Quantized).items():
            for keys in FlatTree(moment.scales).arrays().keys() & self.splits.keys():
                leaf = self.params.get(keys).shape, self.split(keys)
                splits[*place, "scales", *keys] = scales_split(*leaf, self.mesh.shape)
        for place, state in instances(opt_state, optax.FactoredState).items():
            # Each of these lacks one of its parameter's two longest axes.
            for field, rank in (("v_row", -1), ("v_col", -2)):
                for keys, leaf in FlatTree(getattr(state, field)).arrays().items():
                    if keys in self.splits and leaf.size > 1:
                        split, axis = (
                            self.split(keys),
                            np.argsort(self.params.get(keys).shape)[rank],
                        )
                        splits[*place, field, *keys] = split[:axis] + split[axis + 1 :]
        for keys, leaf in flat.arrays().items():
            if keys not in splits:
                # In an undeclared state, a moment's path ends in its parameter's.
                endings = (keys[start:] for start in range(len(keys) + 1))
                owner = next((own for own in endings if self._fits(own, leaf.shape)), None)
                splits[keys] = (
                    self._divided(leaf.shape, (), Axes(), self.data_axes)
                    if owner is None
                    else self.split(owner)
                )
        return flat.replace(
            {k: self._sharding(splits[k], x.shape) for k, x in flat.arrays().items()}
        )

    def _fits(self, keys: Keys, shape: tuple[int, ...]) -> bool:
        return keys in self.splits and broadcasts(shape, self.params.get(keys).shape)
