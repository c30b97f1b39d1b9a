"""Spreading a batch's gradient over a mesh, from code that is not mapped."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from gradtx.base import PyTree
from gradtx.data import batch_size_of, check_divides
from gradtx.sharding.mesh import size_of, spec_of
from gradtx.train.microbatches import Inputs, Means, mean_over_parts
from gradtx.train.objective import Objective
from gradtx.tree.shards import MeshAxes, Split


def _per_device(
    objective: Objective,
    inputs: Inputs,
    batch: PyTree,
    axes: MeshAxes,
    scatter: Sequence[int | None],
) -> Means:
    def reduce(grads: list[jax.Array]) -> list[jax.Array]:
        whole = iter(
            jax.lax.psum([g for g, d in zip(grads, scatter, strict=True) if d is None], axes)
        )
        return [
            next(whole)
            if dimension is None
            else jax.lax.psum_scatter(grad, axes, scatter_dimension=dimension, tiled=True)
            for grad, dimension in zip(grads, scatter, strict=True)
        ]

    whole, rows = PartitionSpec(), PartitionSpec(axes)
    grad_specs = [whole if d is None else PartitionSpec(*[None] * d, axes) for d in scatter]
    return jax.shard_map(
        lambda inputs, batch: mean_over_parts(objective, inputs, batch, axes, reduce),
        in_specs=(whole, rows),
        out_specs=Means.specs(grad_specs, rows),
        axis_names=set(axes),
        # The check would reject ordinary models, such as a scan whose carry starts at zero.
        check_vma=False,
    )(inputs, batch)


def spanning_devices(function: Callable[[], Any], axes: MeshAxes) -> Any:
    """Call `function` on arrays that span all devices.

    A layer that averages over a data axis by name still finds that axis, with size 1.
    """
    for axis in axes:
        function = jax.vmap(function, out_axes=None, axis_name=axis, axis_size=1)
    return function()


def tolerating_explicit_axes(
    loss_fn: Callable[..., Any], explicit: MeshAxes, splits: Sequence[Split], rows: PartitionSpec
) -> Callable[..., Any]:
    """`loss_fn` for use where the user's `explicit` axes have been made Auto.

    Most losses run best that way, and need no annotations. One that names those axes, as in
    `out_sharding=`, is refused by JAX, and gets them back.
    """
    if not explicit:
        return loss_fn

    def loss(params: PyTree, batch: PyTree, **given: Any) -> Any:
        try:
            return loss_fn(params, batch, **given)
        except ValueError:
            kept = [tuple(tuple(a for a in axes if a in explicit) for axes in s) for s in splits]
            specs = jax.tree.unflatten(jax.tree.structure(params), map(spec_of, kept))
            return jax.sharding.explicit_axes(
                lambda params, batch, given: loss_fn(params, batch, **given),
                axes=explicit,
                in_sharding=(specs, rows, PartitionSpec()),
            )(params, batch, given)

    return loss


def spread(
    objective: Objective,
    inputs: Inputs,
    batch: PyTree,
    *,
    mesh: AbstractMesh,
    axes: MeshAxes,
    splits: Sequence[Split],
    scatter: Sequence[int | None],
    span_devices: bool | None,
) -> Means:
    """The means of a batch whose examples lie along `axes`. Call it inside `with_auto_axes`.

    Args:
        objective: The loss.
        inputs: Its inputs.
        batch: The whole batch.
        mesh: The user's mesh.
        axes: Its data axes.
        splits: How the model's own axes split each leaf of the parameters.
        scatter: For each trained leaf, the dimension along which its gradient is to end up split
            over `axes`, or None if every device gets all of it.
        span_devices: Whether a microbatch is one array over all devices, or one for each.
            With None it is one for each, unless the loss cannot run that way.
    """
    rows = batch_size_of(objective.caller, batch)
    check_divides(objective.caller, rows, size_of(axes, mesh.shape), objective.microbatches)

    def tolerant(explicit: MeshAxes) -> Objective:
        row_spec = spec_of((tuple(axis for axis in axes if axis in explicit),))
        loss_fn = tolerating_explicit_axes(objective.loss_fn, explicit, splits, row_spec)
        return dataclasses.replace(objective, loss_fn=loss_fn)

    if not span_devices:
        try:
            model_axes = tuple(axis for axis in mesh.explicit_axes if axis not in axes)
            return _per_device(tolerant(model_axes), inputs, batch, axes, scatter)
        except ValueError as error:
            # On one device's examples JAX refuses a sharding that names a data axis, now Manual.
            if span_devices is False or "Manual" not in str(error):
                raise
    spanning = tolerant(mesh.explicit_axes)
    return spanning_devices(lambda: mean_over_parts(spanning, inputs, batch), axes)
