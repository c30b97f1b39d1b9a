"""`value_and_grad`, for people who keep their own `pmap`, `shard_map` or `jit` loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_trainable
from gradtx.data import batch_size_of
from gradtx.sharding.mesh import mapped_size, size_of
from gradtx.train.gradient import Aux, Gradient, gradient
from gradtx.train.loop import noise_norm
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.parameters import refuse_settings
from gradtx.train.trained import gradient_tree, trained_leaves, with_trained_leaves
from gradtx.tree import FlatTree
from gradtx.tree.shards import MeshAxes, as_axes, mesh_of, split_of, with_auto_axes


@checks.checked
def value_and_grad(
    loss_fn: Callable[..., Any],
    axis_name: Any = None,
    microbatches: checks.Count = 1,
    weight_fn: Callable[..., Any] | None = None,
    *,
    has_aux: bool = False,
    span_devices: bool | None = None,
    noise: bool = False,
    loss_per_microbatch: bool = False,
    explicit_sharding: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """The loss and gradient of the whole batch, however it is split.

    The result is a function `f(params, batch, key=None)` that returns `(loss, grads)`, or
    `((loss, aux), grads)`, the same on every device. Do not average them again. It holds one
    microbatch's activations at a time, sums in at least float32, and reduces over devices once.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the loss of the whole batch, written as for one
            device. If `f` gets a key, `loss_fn` gets `key=`. That is the first device's.
        axis_name: The axis over which the examples are split, or a tuple of them. Inside `pmap` or
            `shard_map` it is required, and `()` says that every device has the whole batch. Under
            plain `jit` it is read from the batch's type on an Explicit mesh, and is "data", or the
            only axis, on an Auto mesh.
        microbatches: Into how many parts each device cuts its examples.
        weight_fn: What to count in a batch, as in `data_parallel`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. `aux` is that of the whole batch. Inside
            a mapped function, an array with an entry for each example holds the device's own.
        span_devices: Under plain `jit`, as in `data_parallel`.
        loss_per_microbatch: Whether you mean the weighted mean of the losses of each device's
            microbatches, as with BatchNorm. Each then gets a key of its own.
        explicit_sharding: As in `data_parallel`.
        noise: Whether `f` returns a `GradientNoise` as well, third, for `track_noise`. It comes
            from the gradients of the devices and microbatches, of which there must be two or more.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean(w * x)
        >>> loss, grad = gradtx.value_and_grad(loss_fn, microbatches=2)(2.0, jnp.arange(1.0, 5.0))
        >>> float(loss), float(grad)
        (5.0, 2.5)
    """
    objective = Objective(
        caller=checks.caller(),
        loss_fn=loss_fn,
        weight_fn=weight_fn,
        has_aux=has_aux,
        microbatches=microbatches,
        loss_per_microbatch=loss_per_microbatch,
        span_devices=span_devices,
        explicit_sharding=explicit_sharding,
        axes=as_axes(axis_name),
    )

    def loss_and_grad(params: PyTree, batch: PyTree, key: Any = None) -> tuple[Any, ...]:
        if axis_name is None and jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                f"{objective.caller}: inside pmap or shard_map, pass the axis over which the batch "
                "is split as axis_name. If every device has the whole batch, pass axis_name=()."
            )
        return differentiate(objective, params, batch, key, noise=noise)

    return loss_and_grad


def differentiate(
    objective: Objective, params: PyTree, batch: PyTree, key: Any = None, *, noise: bool = False
) -> tuple[Any, ...]:
    """What the result of `value_and_grad` returns."""
    refuse_settings(objective.caller, params)
    # Leaves that are not trained, such as an Equinox model's activations, stay outside the trace.
    flat, weights, loss_fn = FlatTree(params), trained_leaves(params), objective.loss_fn
    arrays = {keys: leaf for keys, leaf in flat.arrays().items() if is_trainable(leaf)}
    inputs = Inputs(flat.rebuild(arrays.get(keys) for keys in flat.keys), key=key)

    def of_trained(trained: PyTree, batch: PyTree, **given: Any) -> Any:
        return loss_fn(with_trained_leaves(params, jax.tree.leaves(trained)), batch, **given)

    objective = dataclasses.replace(objective, loss_fn=of_trained, measures_noise=noise)
    is_mapped = objective.axes and mapped_size(objective.axes) is not None
    found = (gradient if is_mapped else _unmapped)(objective, inputs, batch)
    loss, grads = total(found.terms), dict(enumerate(found.grads)) | found.overwritten
    value = (loss, found.aux.joined()) if objective.has_aux else loss
    results = value, gradient_tree(params, list(grads.values()))
    if not noise:
        return results
    return *results, found.squares.noise(
        noise_norm(objective, dict(enumerate(found.grads)), weights)
    )


def _unmapped(objective: Objective, inputs: Inputs, batch: PyTree) -> Gradient:
    examples, leaves = batch_size_of(objective.caller, batch), jax.tree.leaves(batch)
    mesh, axes, span_devices = mesh_of(leaves), objective.axes, objective.span_devices
    if unknown := [axis for axis in axes if axis not in mesh.axis_names]:
        raise ValueError(
            f"{objective.caller}: there is no axis {unknown[0]!r} here"
            + (f", only {mesh.axis_names}" if mesh.axis_names else "")
            + ". Name the axis of the enclosing pmap or shard_map, or of the batch's mesh. "
            "On one device, leave axis_name out."
        )
    if not axes and objective.microbatches > 1 and not mesh.manual_axes:
        axes = _likely_data_axes(mesh, jax.typeof(leaves[0]).sharding.spec)
        if examples % (size_of(axes, mesh.shape) * objective.microbatches):
            axes, span_devices = (), True
    if not axes and not (span_devices and mesh.explicit_axes):
        return gradient(objective, inputs, batch)
    specs = [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(inputs.params)]
    splits = [split_of(spec, len(spec)) for spec in specs]
    objective = dataclasses.replace(
        objective, mesh=mesh, axes=axes, splits=splits, span_devices=span_devices
    )
    aux = Aux(jax.P(), jax.P(tuple(axis for axis in axes if axis in mesh.explicit_axes)))
    outputs = Gradient(*[jax.P()] * len(Gradient._fields))._replace(grads=specs, aux=aux)
    return jax.jit(with_auto_axes(functools.partial(gradient, objective), mesh, outputs))(
        inputs, batch
    )


def _likely_data_axes(mesh: AbstractMesh, spec: PartitionSpec) -> MeshAxes:
    """A guess costs only time: the result is the same over any split of the examples."""
    if mesh.explicit_axes:
        return as_axes(spec[0])
    if "data" in mesh.axis_names:
        return ("data",)
    return mesh.axis_names if len(mesh.axis_names) == 1 else ()
