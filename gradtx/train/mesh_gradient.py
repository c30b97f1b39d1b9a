"""A batch's gradient on a mesh, from code that is not mapped."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from gradtx.base import PyTree
from gradtx.data import batch_size_of, check_divides
from gradtx.sharding.mesh import size_of, without_axes
from gradtx.train.microbatches import Grads, Means, mean_over_parts
from gradtx.train.objective import Inputs, Objective
from gradtx.train.replay import DATA, Replay, Weight
from gradtx.tree.programs import names_axes
from gradtx.tree.shards import MeshAxes, Split, mesh_axes_of, spec_of


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a loss's arrays are. Use its methods inside `with_auto_axes`.

    Attributes:
        axes: The data axes, along which the examples lie.
        splits: How each leaf of the parameters is stored.
        shards: How each trained leaf's gradient is to be split, or None to leave that open.
        span_devices: The user's argument.
        explicit_sharding: Whether the loss runs with the mesh's Explicit axes.
    """

    mesh: AbstractMesh
    axes: MeshAxes
    splits: Sequence[Split]
    shards: Sequence[Split] | None
    span_devices: bool | None
    explicit_sharding: bool

    @property
    def devices(self) -> int:
        return size_of(self.axes, self.mesh.shape)

    @property
    def is_fsdp(self) -> bool:
        return any(set(mesh_axes_of(split)) & set(self.axes) for split in self.splits)

    def means(self, objective: Objective, inputs: Inputs, batch: PyTree) -> Means:
        """The whole batch's loss and gradient."""
        size = batch_size_of(objective.caller, batch)
        check_divides(objective.caller, size, self.devices, objective.microbatches)
        spanning = objective.with_loss(self.on_global_arrays(objective.loss_fn))
        if self._cuts_by_device(spanning, inputs, batch):
            return self._in_shard_map(objective, inputs, batch)
        return mean_over_parts(spanning, inputs, batch, place=self._placed)

    def _cuts_by_device(self, objective: Objective, inputs: Inputs, batch: PyTree) -> bool:
        """Whether the loss sees one device's examples at a time.

        Unless the user asks, that is only to spare reductions or to measure the noise, and only
        for a loss that is checked to be a mean, so that the loss is the same either way.
        """
        if self.span_devices is not None:
            return not self.span_devices
        gains = objective.microbatches > 1 or objective.noise_leaves is not None
        needs_all = self.is_fsdp or self.explicit_sharding or jax.tree.leaves(inputs.model_state)
        if self.devices == 1 or not gains or needs_all or not objective.must_be_mean:
            return False
        # Inside `shard_map`, a loss cannot place its own arrays on the data axes.
        part = jax.tree.map(lambda x: x[:: objective.microbatches], batch)
        return not names_axes(jax.make_jaxpr(objective)(inputs, part), self.axes)

    def on_global_arrays(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(params, batch, **keywords)`, for a batch that spans all devices."""

        def spanning(params: PyTree, batch: PyTree, **given: Any) -> Any:
            arguments = params, batch, given
            origins: list[Any] = [None] * len(jax.tree.leaves(arguments))
            if self.is_fsdp and not self.explicit_sharding:
                origins = [Weight(split, without_axes(split, self.axes)) for split in self.splits]
                origins += [DATA] * len(jax.tree.leaves(batch))
                for name, value in sorted(given.items()):
                    # Another network's parameters may be sharded too.
                    own = None if name in ("key", "model_state") else Weight()
                    origins += [own] * len(jax.tree.leaves(value))
            replay = Replay(self.axes, has_model_axes=self.mesh.size > self.devices)
            return replay(functools.partial(_call, self._typed(function)), arguments, origins)

        return spanning

    def _typed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, given the mesh's Explicit axes back if the user asked for that."""
        manual = self.axes if self.span_devices is False else ()
        explicit = tuple(axis for axis in self.mesh.explicit_axes if axis not in manual)
        others = [axis for axis in self.mesh.axis_names if axis not in explicit]

        def with_hint(params: PyTree, batch: PyTree, **given: Any) -> Any:
            try:
                return function(params, batch, **given)
            except ValueError as error:
                error.add_note(
                    "If the loss uses out_sharding= or reshard, pass explicit_sharding=True."
                )
                raise

        def with_explicit_axes(params: PyTree, batch: PyTree, **given: Any) -> Any:
            specs = [spec_of(without_axes(split, others)) for split in self.splits]
            size = jax.tree.leaves(batch)[0].shape[0]
            examples = without_axes((self.axes if size % self.devices == 0 else (),), others)
            shardings = jax.tree.unflatten(jax.tree.structure(params), specs), spec_of(examples)
            call = functools.partial(_call, function)
            typed = jax.sharding.explicit_axes(
                call, axes=explicit, in_sharding=(*shardings, jax.P())
            )
            return typed(params, batch, given)

        if not explicit:
            return function
        return with_explicit_axes if self.explicit_sharding else with_hint

    def _placed(self, grads: Grads) -> Grads:
        if self.shards is None:
            return grads
        return jax.lax.with_sharding_constraint(grads, list(map(spec_of, self.shards)))

    def _in_shard_map(self, objective: Objective, inputs: Inputs, batch: PyTree) -> Means:
        objective, axes = objective.with_loss(self._typed(objective.loss_fn)), self.axes
        scatter = {i: s.index(axes) for i, s in enumerate(self.shards or ()) if axes in s}

        def reduce(grads: Grads) -> Grads:
            whole = jax.lax.psum({i: g for i, g in enumerate(grads) if i not in scatter}, axes)
            return [
                jax.lax.psum_scatter(g, axes, scatter_dimension=scatter[i], tiled=True)
                if i in scatter
                else whole[i]
                for i, g in enumerate(grads)
            ]

        whole, examples = PartitionSpec(), PartitionSpec(axes)
        specs = [
            PartitionSpec(*[None] * scatter[i], axes) if i in scatter else whole
            for i in range(len(self.shards or ()))
        ]
        return jax.shard_map(
            lambda inputs, batch: mean_over_parts(objective, inputs, batch, axes, reduce=reduce),
            in_specs=(whole, examples),
            out_specs=Means.like(whole, specs or whole, examples),
            axis_names=set(axes),
            # The check would reject ordinary models, such as a scan whose carry starts at zero.
            check_vma=False,
        )(inputs, batch)


def _call(function: Callable[..., Any], params: PyTree, batch: PyTree, given: Any) -> Any:
    # Built anew, because NNX lets the loss change only variables that were made in its trace.
    params, given = jax.tree.map(lambda leaf: leaf, (params, given))
    return function(params, batch, **given)
