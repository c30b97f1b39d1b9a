"""The exact weighted mean loss and gradient, over microbatches and mapped axes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from gradtx.base import PyTree
from gradtx.base.dtypes import is_array, is_trainable, wide_dtype, widen
from gradtx.base.numerics import divide_or
from gradtx.data import batch_size_of, check_divides
from gradtx.precision.loss_scaling import uses_float16
from gradtx.train.noise import check_parts, noise_norm, part_squares
from gradtx.train.objective import Objective, fold_keys, with_keys_of
from gradtx.train.outputs import Outputs, combine, sort_outputs
from gradtx.tree.shards import MeshAxes, as_varying


class Inputs(NamedTuple):
    """What a loss is taken of, apart from the batch."""

    params: PyTree
    model_state: PyTree = None
    key: jax.Array | None = None
    loss_scale: jax.Array | None = None


class Means(NamedTuple):
    """The whole batch's results.

    `grads` has the trained leaves only, as a list. `loss_scale` is None unless it was needed,
    and `squares` unless the noise is measured.
    """

    loss: Any
    weight: Any
    grads: list[Any]
    aux: Outputs
    model_state: PyTree
    loss_scale: Any
    squares: Any

    @classmethod
    def specs(cls, grads: list[PartitionSpec], rows: PartitionSpec) -> "Means":
        """The gradients and per-example outputs are split as given, and nothing else is."""
        whole = PartitionSpec()
        return cls(whole, whole, grads, Outputs(whole, rows), whole, whole, whole)


def trained_leaves(params: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(params) if is_trainable(leaf)]


def with_trained_leaves(
    params: PyTree, leaves: list[Any], other: Callable[[Any], Any] = lambda leaf: leaf
) -> PyTree:
    """`params` with `leaves` in place of the trained ones, and `other(leaf)` for the rest."""
    given = iter(leaves)
    return jax.tree.map(lambda leaf: next(given) if is_trainable(leaf) else other(leaf), params)


def gradient_tree(params: PyTree, grads: list[jax.Array]) -> PyTree:
    """`grads` as a tree like `params`, with zeros for integer leaves and None for non-arrays."""
    return with_trained_leaves(
        params,
        grads,
        lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.int32) if is_array(leaf) else None,
    )


def mean_over_parts(
    objective: Objective,
    inputs: Inputs,
    batch: PyTree,
    axes: MeshAxes = (),
    reduce: Callable[[list[jax.Array]], list[jax.Array]] | None = None,
) -> Means:
    """Take the gradient one microbatch at a time, then reduce it over `axes` once.

    Args:
        objective: The loss.
        inputs: Its inputs, which are the same on every device.
        batch: This device's examples.
        axes: The mapped axes over which the batch is split.
        reduce: Sums the gradient over `axes`, in place of `psum`.
    """
    count = objective.microbatches
    devices = jax.lax.axis_size(axes) if axes else 1
    rows = batch_size_of(objective.caller, batch)
    check_divides(objective.caller, rows * devices, devices, count)
    check_parts(objective, devices * count)
    # Microbatch m takes examples m, m + count, ...: the same examples however many devices share
    # them.
    parts = jax.tree.map(lambda x: jnp.swapaxes(_reshape(x, rows // count, count), 0, 1), batch)
    weights, mean_weight = _relative_weights(objective, parts, rows // count, axes)
    # Made varying, the parameters get this device's own gradient, and not a sum at every use.
    trained = [as_varying(jnp.asarray(leaf), axes) for leaf in trained_leaves(inputs.params)]
    first_part = count * jax.lax.axis_index(axes) if axes else 0

    def add_part(carry: Any, part: Any) -> tuple[Any, Any]:
        (totals, model_state), (batch, weight, number) = carry, part
        own = inputs._replace(model_state=model_state)
        grads, outputs, model_state = _part(objective, own, trained, batch, weight, number)
        squares = None
        if objective.noise_leaves is not None:
            squares = part_squares(
                objective, noise_norm(objective, grads, trained, axes), weight, batch
            )
        if totals is not None:
            grads = [total + grad for total, grad in zip(totals, grads, strict=True)]
        return (grads, model_state), (*outputs, squares)

    # Dividing the loss spares a pass over the gradient, but in a low-precision dtype only a power
    # of two divides exactly. Any other factor of the number of parts waits for the float32 sum.
    early = math.gcd(count * devices, 2**30)
    late = count * devices // early
    each = (parts, weights / early, first_part + jnp.arange(count, dtype=jnp.int32))
    if count == 1:
        carry, outputs = add_part((None, inputs.model_state), jax.tree.map(lambda x: x[0], each))
        outputs = jax.tree.map(lambda x: x[None], outputs)
    else:
        zeros = [jnp.zeros_like(leaf, wide_dtype(leaf)) for leaf in trained]
        carry, outputs = jax.lax.scan(add_part, (zeros, inputs.model_state), each)
    (grads, model_state), (losses, aux, scales, squares) = carry, outputs

    if axes:
        grads = reduce(grads) if reduce else jax.lax.psum(grads, axes)
    shares = weights / (count * devices)
    loss, shared, squares = combine((losses, aux.shared, squares), shares, axes)
    per_example = jax.tree.map(
        lambda x: jnp.swapaxes(x, 0, 1).reshape(rows, *x.shape[2:]), aux.per_example
    )
    if axes and model_state is not None:
        model_state = _merged(inputs.model_state, model_state, shares.sum(), axes)
    grads = [grad / late for grad in grads]
    scale = None if scales is None else inputs.loss_scale
    weight = mean_weight * count * devices
    return Means(loss, weight, grads, Outputs(shared, per_example), model_state, scale, squares)


def _reshape(x: Any, *leading: int) -> jax.Array:
    return jnp.reshape(x, (*leading, *x.shape[1:]))


def _relative_weights(
    objective: Objective, parts: PyTree, rows: int, axes: MeshAxes
) -> tuple[jax.Array, jax.Array]:
    """Each part's weight over the mean weight of all parts, and that mean.

    The weights scale the loss and not its gradient, so that they also reach what a collective in
    the loss sends to other devices.
    """
    if objective.weight_fn is None:
        return jnp.ones(objective.microbatches, float), jnp.array(rows, float)
    weights = jax.vmap(lambda part: objective.weight(part, rows))(parts)
    mean = jax.lax.pmean(as_varying(weights.mean(), axes), axes) if axes else weights.mean()
    return divide_or(0, weights, mean), mean


def _part(
    objective: Objective,
    inputs: Inputs,
    trained: list[jax.Array],
    batch: PyTree,
    weight: jax.Array,
    number: jax.Array,
) -> tuple[list[jax.Array], tuple[jax.Array, Outputs, jax.Array | None], PyTree]:
    """One part's weighted gradient, its loss, outputs and loss scale, and the new model state."""
    key = None if inputs.key is None else jax.random.fold_in(inputs.key, number)

    def loss_of(trained: list[jax.Array], batch: PyTree) -> tuple[jax.Array, Any]:
        params = with_trained_leaves(inputs.params, trained)
        # Built in here, because NNX lets the loss change only variables that were made in it.
        model_state = fold_keys(inputs.model_state, number)
        loss, new_state, aux = objective(params, batch, model_state, key)
        loss = widen(loss)
        return loss * weight.astype(loss.dtype), (loss, new_state, aux)

    weighted, backward, (loss, new_state, aux) = jax.vjp(
        lambda trained: loss_of(trained, batch), trained, has_aux=True
    )
    one, scale = jnp.ones_like(weighted), inputs.loss_scale
    if scale is not None and uses_float16(backward, one):
        grads = [widen(grad) for grad in backward(scale.astype(one.dtype))[0]]
        grads = [grad / scale.astype(grad.dtype) for grad in grads]
    else:
        grads, scale = [widen(grad) for grad in backward(one)[0]], None
    new_state = with_keys_of(inputs.model_state, new_state)
    if objective.weight_fn is not None:
        # The mean over no tokens is 0/0, and zero times its gradient is still NaN.
        empty = weight == 0
        grads = [jnp.where(empty & ~jnp.isfinite(grad), 0, grad) for grad in grads]
        new_state = jax.tree.map(
            lambda old, new: jnp.where(empty, old, new) if is_trainable(old) else new,
            inputs.model_state,
            new_state,
        )
    outputs = sort_outputs(objective.caller, aux, batch, lambda b: loss_of(trained, b)[1][2])
    return grads, (loss, outputs, scale), new_state


def _merged(before: PyTree, after: PyTree, share: jax.Array, axes: MeshAxes) -> PyTree:
    """One model state from every device's: the weighted mean change, and the largest counter."""
    pairs = zip(trained_leaves(before), trained_leaves(after), strict=True)
    changes = combine([(widen(new) - widen(old))[None] for old, new in pairs], share[None], axes)
    means = [
        (widen(old) + change).astype(old.dtype)
        for old, change in zip(trained_leaves(before), changes, strict=True)
    ]
    return with_trained_leaves(
        after,
        means,
        lambda leaf: jax.lax.pmax(leaf, axes) if jnp.issubdtype(leaf.dtype, jnp.integer) else leaf,
    )
