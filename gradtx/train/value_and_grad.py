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
from gradtx.train.mesh_gradient import Layout
from gradtx.train.microbatches import Means, mean_over_parts
from gradtx.train.noise import noise_norm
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
        loss_fn: `loss_fn(params, batch)` returns the mean loss of the examples that it is given. If
            `f` gets a key, `loss_fn` gets `key=`, a different one for each device and microbatch.
        axis_name: The axis over which the examples are split, or a tuple of them. Inside `pmap` or
            `shard_map` it is required, and `()` says that every device has the whole batch. Under
            plain `jit` it is read from the batch's type on an Explicit mesh, and is "data", or the
            only axis, on an Auto mesh.
        microbatches: Into how many parts each device cuts its examples.
        weight_fn: What the loss is a mean over, as in `data_parallel`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. `aux` is that of the whole batch. It may
            hold per-example arrays, and sums, means, variances, extremes and functions of those.
        span_devices: Under plain `jit`, as in `data_parallel`.
        loss_per_microbatch: Whether you mean the mean of the parts' losses. Otherwise a loss that
            is cut into parts is refused unless its trace shows that it is a weighted mean.
        explicit_sharding: As in `data_parallel`.
        noise: Whether `f` returns a `GradientNoise` as well, third, for `track_noise`. It comes
            from the gradients of the devices and microbatches, of which there must be two or more.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean(w * x)
        >>> loss, grad = gradtx.value_and_grad(loss_fn, microbatches=2)(2.0, jnp.arange(1.0, 5.0))
        >>> float(loss), float(grad)
        (5.0, 2.5)
    """
    must_be_mean = not loss_per_microbatch and span_devices is not False
    objective = Objective(checks.caller(), loss_fn, weight_fn, has_aux, microbatches, must_be_mean)
    return differentiated(objective, axis_name, span_devices, noise, explicit_sharding)


def differentiated(
    objective: Objective,
    axis_name: Any,
    span_devices: bool | None,
    noise: bool = False,
    explicit_sharding: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    axes = as_axes(axis_name)

    def loss_and_grad(params: PyTree, batch: PyTree, key: Any = None) -> tuple[Any, ...]:
        refuse_settings(objective.caller, params)
        mapped = jax.sharding.get_abstract_mesh().manual_axes
        if axis_name is None and mapped:
            raise ValueError(
                f"{objective.caller}: inside pmap or shard_map, pass the axis over which the batch "
                "is split as axis_name. If every device has the whole batch, pass axis_name=()."
            )
        inputs, trained = Inputs(params, key=key), trained_leaves(params)
        leaves = tuple(range(len(trained))) if noise else None
        own = dataclasses.replace(objective, noise_leaves=leaves)
        if axes and mapped_size(axes) is not None:
            means = mean_over_parts(own, inputs, batch, axes)
        else:
            means = _unmapped(own, inputs, batch, axes, span_devices, explicit_sharding)
        loss = total(means.terms)
        grads = dict(enumerate(means.grads)) | means.overwritten
        value = (loss, means.aux.joined()) if objective.has_aux else loss
        results = value, gradient_tree(params, list(grads.values()))
        if not noise:
            return results
        return *results, means.squares.noise(noise_norm(own, means.grads, trained, axes))

    return loss_and_grad


def _unmapped(
    objective: Objective,
    inputs: Inputs,
    batch: PyTree,
    axes: MeshAxes,
    span_devices: bool | None,
    explicit_sharding: bool,
) -> Means:
    examples = batch_size_of(objective.caller, batch)
    leaves = jax.tree.leaves(batch)
    mesh = mesh_of(leaves)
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
        return mean_over_parts(objective, inputs, batch)

    # Leaves that are not arrays, such as an Equinox model's activations, stay outside.
    flat = FlatTree(inputs.params)
    arrays = {keys: leaf for keys, leaf in flat.arrays().items() if is_trainable(leaf)}
    specs = [jax.typeof(leaf).sharding.spec for leaf in arrays.values()]
    splits = [split_of(spec, len(spec)) for spec in specs]
    layout = Layout(mesh, axes, splits, None, span_devices, explicit_sharding)

    def loss_fn(trained: PyTree, batch: PyTree, **given: Any) -> Any:
        params = with_trained_leaves(inputs.params, jax.tree.leaves(trained))
        return objective.loss_fn(params, batch, **given)

    per_example = PartitionSpec(tuple(axis for axis in axes if axis in mesh.explicit_axes))
    run = functools.partial(layout.means, objective.with_loss(loss_fn))
    run = with_auto_axes(run, mesh, Means.like(PartitionSpec(), specs, per_example))
    trained = flat.rebuild(arrays.get(keys) for keys in flat.keys)
    return jax.jit(run)(inputs._replace(params=trained), batch)


def _likely_data_axes(mesh: AbstractMesh, spec: PartitionSpec) -> MeshAxes:
    """A guess costs only time: the mean is the same over any split of the examples."""
    if mesh.explicit_axes:
        return as_axes(spec[0])
    if "data" in mesh.axis_names:
        return ("data",)
    return mesh.axis_names if len(mesh.axis_names) == 1 else ()
