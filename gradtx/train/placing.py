"""Where each kind of state lives on the mesh, and the step that goes with that."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from gradtx.base import PyTree, Transform
from gradtx.base.dtypes import is_trainable, widen_tree
from gradtx.engine import Scope, as_stage
from gradtx.engine.declarations import instances
from gradtx.jaxprs.searches import mesh_axes_in
from gradtx.optimizers.whitened_muon import WhitenedMuonState, collecting_whitened
from gradtx.precision.narrowing import collecting_narrowed
from gradtx.sharding.mesh import size_of
from gradtx.sharding.placement import Placement, given_splits
from gradtx.train.arguments import shape_of
from gradtx.train.frozen import frozen_leaves
from gradtx.train.objective import Objective
from gradtx.train.parameters import refuse_donated
from gradtx.train.state import TrainState, first_state
from gradtx.train.step import Training
from gradtx.tree import Axes, FlatTree, Keys
from gradtx.tree.axes import Role
from gradtx.tree.axis_spec import (
    collecting_assumptions,
    collecting_declarations,
    read_axes,
    using_traced_roles,
)
from gradtx.tree.shards import MeshAxes, Split, axes_named_by, mesh_axes_of

# A smaller leaf is not worth a warning if it cannot be sharded.
_LARGE = 2**16


type Traced = Mapping[Keys, Role] | None


class Trainings:
    """Makes the `Training` for each kind of state, once. `settings` are its other fields.

    Args:
        state_axes: The mesh axes to shard the optimizer's state over.
        param_axes: Those to shard the parameters over.
    """

    def __init__(
        self,
        objective: Objective,
        tx: Transform,
        mesh: Mesh,
        state_axes: MeshAxes,
        param_axes: MeshAxes,
        **settings: Any,
    ) -> None:
        self.objective, self.mesh, self._tx = objective, mesh, tx
        self._state_axes, self._param_axes, self._settings = state_axes, param_axes, settings
        self.first_state = functools.partial(first_state, tx, settings["loss_scaling"])
        self._known: dict[Hashable, list[Training]] = {}
        self._axes: dict[Hashable, Traced] = {}

    def of_state(self, state: TrainState) -> Training:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"data_parallel: expected the state that init returned, not a "
                f"{type(state).__name__}. Call state = dp.init(params), then dp.step(state, batch)."
            )
        for leaf in jax.tree.leaves(state):
            refuse_donated("data_parallel", leaf)
        _refuse_host_memory(state)
        shapes = jax.tree.map(shape_of, state)
        return self.of_shapes(shapes, state.params, self._axes.get(_outline(shapes)), is_new=False)

    def remember(self, shapes: TrainState, training: Training) -> None:
        """Have later states of this kind use the axes that their `init` read."""
        self._axes[_outline(shapes)] = training.traced_roles

    def of_shapes(
        self, shapes: TrainState, params: PyTree, axes: Traced, *, is_new: bool = True
    ) -> Training:
        """The step for a state of these shapes, whose parameters are placed like `params`."""
        known = self._known.setdefault(_outline(shapes), [])
        splits = given_splits(FlatTree(params), self.mesh)
        for training in reversed([each for each in known if each.traced_roles == axes]):
            # Within a run, a leaf that has lost its placement gets it back.
            pairs = zip(splits.values(), training.objective.splits, strict=True)
            is_run = not is_new and all(not any(split) or split == own for split, own in pairs)
            if is_run or splits == training.placement.splits:
                return training
        with using_traced_roles(axes or {}):
            known.append(self._placed(shapes, splits, axes))
        return known[-1]

    def _placed(self, shapes: TrainState, splits: dict[Keys, Split], traced: Traced) -> Training:
        with (
            collecting_declarations() as declared,
            collecting_assumptions() as assumed,
            collecting_narrowed() as narrowed,
            collecting_whitened() as whitened,
        ):
            jax.eval_shape(lambda params: self._tx.init(widen_tree(params)), shapes.params)
        tree = FlatTree(shapes.params)
        said = {tree.position[keys]: declared.get(keys, Axes()) for keys in tree.arrays()}
        axes = {tree.keys[index]: each for index, each in read_axes(tree, said).items()}
        # A loss with Explicit shardings is written for the user's placement, if there is one.
        is_placed = bool(set(jax.tree.leaves(list(splits.values()))) & set(self._param_axes))
        param_axes = () if is_placed and self.objective.explicit_sharding else self._param_axes
        placement = Placement(self.mesh, tree, splits, axes, self._state_axes, param_axes)
        _warn_of_whole_leaves(placement)
        shardings = jax.tree.map(lambda _: placement.replicated, shapes)._replace(
            params=placement.of_params(shapes.params, placement.stored_split),
            opt_state=placement.of_state(shapes.opt_state),
            master=placement.of_params(shapes.master, placement.split),
        )
        trained = [keys for keys, leaf in tree.arrays().items() if is_trainable(leaf)]
        objective = dataclasses.replace(
            self.objective,
            splits=[placement.stored_split(keys) for keys in tree.arrays()],
            shards=[placement.split(keys) for keys in trained],
            frozen=frozen_leaves(as_stage("tx", self._tx).trained(Scope.of_params(shapes.params))),
            narrow=frozenset(index for index, keys in enumerate(trained) if keys in narrowed),
        )
        return Training(
            objective=objective,
            placement=placement,
            shardings=shardings,
            traced_roles=traced,
            assumed_axes=assumed if traced is None else {},
            whitened=whitened if instances(shapes.opt_state, WhitenedMuonState) else {},
            tx=self._tx,
            **self._settings,
        )


def _outline(shapes: TrainState) -> Hashable:
    return jax.tree.structure(shapes), tuple(leaf.shape for leaf in jax.tree.leaves(shapes))


def _warn_of_whole_leaves(placement: Placement) -> None:
    devices = size_of(placement.param_axes, placement.mesh.shape)
    whole = {
        "/".join(keys): leaf
        for keys, leaf in placement.params.arrays().items()
        if devices > 1 and leaf.size >= _LARGE
        if set(mesh_axes_of(placement.stored_split(keys))).isdisjoint(placement.data_axes)
    }
    if whole:
        path = max(whole, key=lambda path: whole[path].size)
        others = f", or {len(whole) - 1} more large leaves" if len(whole) > 1 else ""
        warnings.warn(
            f'data_parallel: shard="params" cannot shard "{path}" of shape '
            f"{whole[path].shape}{others}, since it has no unsharded axis whose length is a "
            f"multiple of {devices}. Every device holds all of it. Pad one axis to such a length, "
            "or shard over fewer devices with shard_over.",
            stacklevel=6,
        )


def _refuse_host_memory(state: TrainState) -> None:
    for path, leaf in jax.tree.leaves_with_path(state):
        if getattr(getattr(leaf, "sharding", None), "memory_kind", None) == "pinned_host":
            raise ValueError(
                f"data_parallel: state{jax.tree_util.keystr(path)} is in pinned_host memory, and "
                "a step cannot keep it there. Move it to the devices with jax.device_put. To save "
                'memory, use shard="params" or gradtx.narrow_moments.'
            )


def refuse_idle_axes(training: Training, *arguments: PyTree) -> None:
    """Refuse a mesh axis along which all devices would repeat the same work."""
    if not training.unplaced_axes:
        return
    idle = training.unplaced_axes - {
        axis for x in jax.tree.leaves(arguments) for axis in axes_named_by(x.sharding)
    }
    if idle := idle - mesh_axes_in(training.trace(*arguments).jaxpr):
        axes = training.objective.axes
        every = tuple(x for x in training.placement.mesh.axis_names if x in idle or x in axes)
        raise ValueError(
            f"data_parallel: nothing uses the mesh axis {min(idle, key=str)!r}, so the devices "
            "along it would repeat the same work. To split the batch over it too, pass "
            f"axis_name={every}. For tensor parallelism, name that axis in the shardings or the "
            "Flax metadata of the weights that you give init."
        )
