"""Where the parameters and the optimizer's state live on a mesh."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from gradtx.base import PyTree
from gradtx.engine.state import declaration_of, find_states
from gradtx.sharding.mesh import free_axis, size_of, spec_of, split_further, split_of, without_axes
from gradtx.tree import Axes, FlatTree, Keys
from gradtx.tree.shards import MeshAxes, Split, broadcasts


def model_split(leaf: Any, mesh: Mesh, axes: MeshAxes) -> Split:
    """How the user has split a leaf over the mesh's other axes."""
    described = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
    sharding = getattr(described, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return ((),) * leaf.ndim
    others = [axis for axis in sharding.mesh.axis_names if axis in axes or axis not in mesh.shape]
    return without_axes(split_of(sharding.spec, leaf.ndim), others)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Chooses shardings for the arrays of one model.

    An array keeps its shape and is sharded along the first free axis that divides, or not at all.
    Padding would tie the stored state to one number of devices. An axis that counts layers is the
    last resort, because a scan would have to gather the whole stack for each layer.

    Attributes:
        params: The parameters' shapes.
        splits: How the model's own mesh axes split each of them.
        axes: What their axes mean.
        data_axes: The mesh axes to shard over. With none, only `splits` count.
    """

    mesh: Mesh
    params: FlatTree
    splits: Mapping[Keys, Split]
    axes: Mapping[Keys, Axes]
    data_axes: MeshAxes

    def data_axis(self, keys: Keys) -> int | None:
        """The axis of a parameter that lies on the data axes."""
        devices, layers = (
            size_of(self.data_axes, self.mesh.shape),
            self.axes.get(keys, Axes()).layers,
        )
        return free_axis(self.params.get(keys).shape, self.splits[keys], devices, layers)

    def sharding(self, keys: Keys | None, shape: tuple[int, ...]) -> NamedSharding:
        """For a parameter or one of its moments, or with None, for an array that has no owner."""
        if keys is None:
            axis = free_axis(shape, (), size_of(self.data_axes, self.mesh.shape))
            split = split_further((), len(shape), axis, self.data_axes)
        else:
            split = split_further(
                self.splits[keys], len(shape), self.data_axis(keys), self.data_axes
            )
            split = tuple(axes if size > 1 else () for axes, size in zip(split, shape, strict=True))
        return NamedSharding(self.mesh, spec_of(split))

    def of_params(self, tree: PyTree) -> PyTree:
        """The shardings of a tree that has the parameters' paths."""
        flat = FlatTree(tree)
        return flat.replace({k: self.sharding(k, leaf.shape) for k, leaf in flat.arrays().items()})

    def of_state(self, opt_state: Any) -> PyTree:
        """Each moment is sharded like its parameter, and gradtx's other fields are replicated."""
        flat, shardings = FlatTree(opt_state), {}
        for place, state in find_states(opt_state, declaration_of):
            for field, role in declaration_of(state).roles.items():  # type: ignore[union-attr]
                if role not in ("inner", "groups"):
                    for keys, leaf in FlatTree(getattr(state, field)).arrays().items():
                        # Another library's wrapper may have given the moments other paths.
                        if role != "moment" or self._fits(keys, leaf.shape):
                            own = (keys, leaf.shape) if role == "moment" else (None, ())
                            shardings[(*place, field, *keys)] = self.sharding(*own)
        for keys, leaf in flat.arrays().items():
            if keys not in shardings:
                # In an undeclared state, a moment's path ends in its parameter's.
                endings = (keys[start:] for start in range(len(keys) + 1))
                owner = next((own for own in endings if self._fits(own, leaf.shape)), None)
                shardings[keys] = self.sharding(owner, leaf.shape)
        return flat.replace(shardings)

    def _fits(self, keys: Keys, shape: tuple[int, ...]) -> bool:
        return keys in self.splits and broadcasts(shape, self.params.get(keys).shape)
