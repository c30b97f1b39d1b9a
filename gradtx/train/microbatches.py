"""The exact weighted mean loss and gradient, over microbatches and mapped axes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable, wide_dtype, widen
from gradtx.base.numerics import divide_or
from gradtx.data import batch_size_of, check_divides
from gradtx.precision.loss_scaling import uses_float16
from gradtx.train.cutting.combining import Combining, combining, combining_by_part
from gradtx.train.cutting.reading import read
from gradtx.train.cutting.trace_check import check
from gradtx.train.noise import check_parts, noise_norm, part_squares
from gradtx.train.objective import Inputs, Objective, Terms, fold_keys, total, with_keys_of
from gradtx.train.outputs import Outputs, combine, sort_outputs
from gradtx.train.replay import Replay
from gradtx.train.trained import overwritten_leaves, trained_leaves, with_trained_leaves
from gradtx.tree.shards import MeshAxes, as_varying

Grads = list[jax.Array]


class Means(NamedTuple):
    """The whole batch's results.

    `grads` has the trained leaves only. Those that are `overwritten` have a gradient of zero.
    `loss_scale` is None unless it was needed, and `squares` unless the noise is measured.
    """

    terms: Any
    weight: Any
    grads: Any
    overwritten: Any
    aux: Outputs
    model_state: PyTree
    loss_scale: Any
    squares: Any

    @classmethod
    def like(cls, whole: Any, grads: Any, per_example: Any) -> "Means":
        """Specs or axes: those given for the gradients and per-example outputs, else `whole`."""
        return cls(whole, whole, grads, whole, Outputs(whole, per_example), whole, whole, whole)


def into_microbatches(batch: PyTree, count: int) -> PyTree:
    """Microbatch `m` takes the examples `m`, `m + count`, ..., so each device keeps its own."""
    return jax.tree.map(lambda x: jnp.reshape(x, (-1, count, *x.shape[1:])).swapaxes(0, 1), batch)


def from_microbatches(outputs: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(len(x) * x.shape[1], *x.shape[2:]), outputs
    )


def mean_over_parts(
    objective: Objective,
    inputs: Inputs,
    batch: PyTree,
    axes: MeshAxes = (),
    *,
    place: Callable[[Grads], Grads] = lambda grads: grads,
    reduce: Callable[[Grads], Grads] | None = None,
) -> Means:
    """Take the gradient one microbatch at a time, then reduce it over `axes` once.

    Args:
        objective: The loss.
        inputs: Its inputs, which are the same on every device.
        batch: This device's examples.
        axes: The mapped axes over which the batch is split.
        place: Constrains the sharding of each microbatch's gradient.
        reduce: Sums the gradient over `axes`, in place of `psum`.
    """
    count, devices = objective.microbatches, jax.lax.axis_size(axes) if axes else 1
    check_divides(
        objective.caller, batch_size_of(objective.caller, batch) * devices, devices, count
    )
    check_parts(objective, devices * count)
    parts = into_microbatches(batch, count)
    weights, mean_weights = _relative_weights(objective, inputs, parts, axes)
    # Made varying, the parameters get this device's own gradient, and not a sum at every use.
    trained = [as_varying(jnp.asarray(leaf), axes) for leaf in trained_leaves(inputs.params)]
    inputs = inputs._replace(params=with_trained_leaves(inputs.params, trained))
    plan = Combining()
    if devices * count > 1 and (objective.must_be_mean or objective.has_aux):
        first = jax.tree.map(lambda x: x[0], parts)
        reading = read(objective, inputs, first, axes)
        plan = combining(reading) if objective.must_be_mean else combining_by_part(reading)
        if objective.must_be_mean:
            check(objective, inputs, reading, plan)
        objective = plan.exposing(objective)
    if len(weights) > 1:
        # A term with nothing to average would put NaN into the other terms' gradient.
        objective = objective.with_loss(Replay(guard_division=True).of_loss(objective.loss_fn))
    # Dividing the loss spares a pass over the gradient. In low precision only a power of two
    # divides exactly, and none in a short range. Any other factor waits for the float32 sum.
    is_short = any(jnp.finfo(leaf.dtype).minexp > -126 for leaf in trained)
    early = 1 if is_short else math.gcd(count * devices, 2**30)
    overwritten = overwritten_leaves(inputs.params)

    def share_of(own: Terms) -> jax.Array:
        """A part's weight, over all terms, against the mean part's."""
        if len(own) == 1:
            return total(own)
        return total(
            {k: w * divide_or(0, mean_weights[k], total(mean_weights)) for k, w in own.items()}
        )

    def add_part(carry: Any, part: Any) -> tuple[Any, Any]:
        (totals, model_state), (batch, relative, number) = carry, part
        # Made varying, they count once for each device, even for a loss that is the same on all.
        factors = {k: as_varying(w / early, axes) for k, w in relative.items()}
        share = share_of(relative)
        own = inputs._replace(model_state=model_state)
        grads, scale, (terms, aux), model_state = _part(objective, own, batch, factors, number)
        new_values = [widen(grads[index]) for index in overwritten]
        grads = [widen(grad) for grad in place(grads)]
        grads = [jnp.zeros_like(g) if i in overwritten else g for i, g in enumerate(grads)]
        if scale is not None:
            grads = [grad / scale.astype(grad.dtype) for grad in grads]
        if objective.weight_fn is not None:
            # The mean over no tokens is 0/0, and zero times its gradient is still NaN.
            grads = [jnp.where((share == 0) & ~jnp.isfinite(grad), 0, grad) for grad in grads]
            model_state = jax.tree.map(
                lambda old, new: jnp.where(share == 0, old, new) if is_trainable(old) else new,
                own.model_state,
                model_state,
            )
        squares = None
        if objective.noise_leaves is not None:
            norm = noise_norm(objective, grads, trained, axes)
            squares = part_squares(objective, own, batch, norm, share / early)
        if totals is not None:
            grads = place([so_far + grad for so_far, grad in zip(totals, grads, strict=True)])
        return (grads, model_state), (terms, aux, scale, squares, new_values)

    numbers = jnp.arange(count, dtype=jnp.int32) + (count * jax.lax.axis_index(axes) if axes else 0)
    each = (parts, weights, numbers)
    if count == 1:
        carry, outputs = add_part((None, inputs.model_state), jax.tree.map(lambda x: x[0], each))
        outputs = jax.tree.map(lambda x: x[None], outputs)
    else:
        zeros = place([jnp.zeros_like(leaf, wide_dtype(leaf)) for leaf in trained])
        carry, outputs = jax.lax.scan(add_part, (zeros, inputs.model_state), each)
    (grads, model_state), (terms, aux, scales, squares, new_values) = carry, outputs

    if axes:
        grads = reduce(grads) if reduce else jax.lax.psum(grads, axes)
    parts, shares = count * devices, share_of(weights) / (count * devices)
    term_shares = {name: weight / parts for name, weight in weights.items()}
    terms = {name: combine(terms[name], term_shares[name], axes) for name in weights}
    reductions = aux.of_shared(plan.reductions)
    shared = combine(aux.shared, shares, axes, reductions, term_shares=term_shares)
    new_values = combine(new_values, shares, axes, ["max"] * len(new_values))
    if axes and model_state is not None:
        model_state = _merged(inputs.model_state, model_state, shares.sum(), axes)
    return Means(
        terms=terms,
        weight=total(mean_weights) * parts,
        grads=[grad / (parts // early) for grad in grads] if parts > early else grads,
        overwritten=dict(zip(overwritten, new_values, strict=True)),
        aux=plan.finished(Outputs(shared, from_microbatches(aux.per_example))),
        model_state=model_state,
        loss_scale=None if scales is None else inputs.loss_scale,
        squares=combine(squares, shares, axes, saturate=False),
    )


def _relative_weights(
    objective: Objective, inputs: Inputs, parts: PyTree, axes: MeshAxes
) -> tuple[Terms, Terms]:
    """For each term, each part's weight over the mean weight of all parts, and that mean.

    The weights scale the loss and not its gradient, so that they also reach what a collective in
    the loss sends to other devices.
    """
    weights = jax.vmap(lambda part: objective.weights(inputs, part))(parts)
    means = {name: weight.mean() for name, weight in weights.items()}
    if objective.weight_fn is None:
        return {"": jnp.ones_like(weights[""])}, means
    if axes:
        means = jax.lax.pmean({name: as_varying(mean, axes) for name, mean in means.items()}, axes)
    return {name: divide_or(0, weight, means[name]) for name, weight in weights.items()}, means


def _part(
    objective: Objective, inputs: Inputs, batch: PyTree, factors: Terms, number: jax.Array
) -> tuple[Grads, jax.Array | None, tuple[Terms, Outputs], PyTree]:
    """One part's weighted gradient, the loss scale in it, its outputs and the new model state."""
    key = None if inputs.key is None else jax.random.fold_in(inputs.key, number)
    own = inputs._replace(model_state=fold_keys(inputs.model_state, number), key=key)

    def weighted_loss(trained: Grads) -> tuple[jax.Array, Any]:
        results = objective(own._replace(params=with_trained_leaves(own.params, trained)), batch)
        if results[0].keys() != factors.keys():
            raise TypeError(
                f"{objective.caller}: loss_fn and weight_fn must both return one number, or dicts "
                f"with the same keys. They gave {list(results[0])} and {list(factors)}."
            )
        return total({k: x * factors[k].astype(x.dtype) for k, x in results[0].items()}), results

    loss, backward, results = jax.vjp(weighted_loss, trained_leaves(own.params), has_aux=True)
    (terms, new_state, aux), one = results, jnp.ones_like(loss)
    is_scaled = inputs.loss_scale is not None and uses_float16(backward, one)
    scale = inputs.loss_scale if is_scaled else None
    (grads,) = backward(one if scale is None else scale.astype(one.dtype))
    outputs = sort_outputs(objective.caller, aux, batch, lambda batch: objective(own, batch)[2])
    return grads, scale, (terms, outputs), with_keys_of(inputs.model_state, new_state)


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
