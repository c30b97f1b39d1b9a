"""The state of a `data_parallel` run, and where each of its arrays lives."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from gradtx.base.dtypes import is_trainable
from gradtx.base.protocol import PyTree
from gradtx.combinators.bad_steps import SkipCountState
from gradtx.precision.loss_scaling import LossScaleState
from gradtx.sharding.mesh import (
    free_dimension,
    size_of,
    spec_of,
    split_further,
    split_of,
    without_axes,
)
from gradtx.tree.paths import FlatTree, is_hole
from gradtx.tree.shards import Axes, Split


class TrainState(NamedTuple):
    """Everything that a `data_parallel` run needs in order to continue.

    Attributes:
        step: How many batches have been given to `step`.
        params: The parameters.
        opt_state: The optimizer's state.
        model_state: What the model changes by itself, such as batch statistics, or None.
        key: The run's random key, or None. Each step derives its own from it.
        master: A float32 copy of each narrow parameter, or None if there is none.
        skips: The counts of skipped steps.
        loss_scale: The loss scale, which is used only if the loss computes in float16.
    """

    step: jax.Array
    params: PyTree
    opt_state: Any
    model_state: PyTree
    key: Any
    master: PyTree
    skips: SkipCountState
    loss_scale: LossScaleState


def model_split(leaf: Any, mesh: Mesh, axes: Axes) -> Split:
    """How the user has split a leaf over the mesh's other axes."""
    described = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
    sharding = getattr(described, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return ((),) * leaf.ndim
    others = [axis for axis in sharding.mesh.axis_names if axis in axes or axis not in mesh.shape]
    return without_axes(split_of(sharding.spec, leaf.ndim), others)


@dataclasses.dataclass(frozen=True)
class Placement:
    """The shardings of one run.

    Attributes:
        state: A sharding for each array of the TrainState.
        model_splits: For each leaf of the parameters, how the model's own axes split it.
        pieces: For each trained leaf, the sharding in which the optimizer works on it.
        scatter: For each trained leaf, the dimension of that sharding that lies on the data axes.
    """

    state: TrainState
    model_splits: Sequence[Split]
    pieces: Sequence[NamedSharding]
    scatter: Sequence[int | None]

    def in_pieces(self, trained: list[jax.Array]) -> list[jax.Array]:
        """An array for each trained leaf, split as the optimizer works on it."""
        return jax.lax.with_sharding_constraint(trained, [piece.spec for piece in self.pieces])


def plan(
    shapes: TrainState, model_splits: Sequence[Split], mesh: Mesh, axes: Axes, shard: str
) -> Placement:
    """Choose shardings for a state of the given `shapes`.

    An array keeps its parameter's shape and is split along the first free dimension that divides,
    or not at all. Padding would tie the stored state to one number of devices.
    """
    devices = size_of(axes, mesh.shape) if shard != "none" else 1

    def sharding(split: Split) -> NamedSharding:
        return NamedSharding(mesh, spec_of(split))

    def divided(shape: Sequence[int], split: Split) -> NamedSharding:
        dimension = free_dimension(shape, split, devices)
        return sharding(split_further(split, len(shape), dimension, axes))

    params = FlatTree(shapes.params)
    arrays = [
        (k, leaf) for k, leaf in zip(params.keys, params.leaves, strict=True) if not is_hole(leaf)
    ]
    splits = {keys: split for (keys, _), split in zip(arrays, model_splits, strict=True)}

    def like_params(tree: PyTree, *, divide: bool) -> PyTree:
        """A moment's path ends in its parameter's, so it takes over that one's model axes."""
        flat = FlatTree(tree)
        shardings = {}
        for keys, leaf in zip(flat.keys, flat.leaves, strict=True):
            if not is_hole(leaf):
                endings = (keys[start:] for start in range(len(keys) + 1))
                owners = (k for k in endings if k in splits and params.get(k).shape == leaf.shape)
                split = next((splits[owner] for owner in owners), ())
                shardings[keys] = divided(leaf.shape, split) if divide else sharding(split)
        return flat.replace(shardings)

    trained = [(leaf.shape, splits[keys]) for keys, leaf in arrays if is_trainable(leaf)]
    return Placement(
        state=jax.tree.map(lambda _: sharding(()), shapes)._replace(
            params=like_params(shapes.params, divide=shard == "params"),
            opt_state=like_params(shapes.opt_state, divide=True),
            master=like_params(shapes.master, divide=True),
        ),
        model_splits=model_splits,
        pieces=[divided(shape, split) for shape, split in trained],
        scatter=[free_dimension(shape, split, devices) for shape, split in trained],
    )
