"""A batch's loss and gradient, however it is split over devices and microbatches."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import widen
from gradtx.base.numerics import divide_or
from gradtx.data import batch_size_of, check_divides
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.searches import placing_nodes
from gradtx.jaxprs.split import Unsplittable
from gradtx.optimizers.gradient_noise import PartSquares
from gradtx.sharding.mesh import size_of
from gradtx.train.accumulated import Accumulated
from gradtx.train.averaged import averaged, shares_of
from gradtx.train.exact import exact, split_loss
from gradtx.train.loop import Grads, Loop, noise_norm
from gradtx.train.mapped import has_collectives
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.tracing import Traces
from gradtx.train.trained import overwritten_leaves, trained_leaves, with_trained_leaves
from gradtx.tree.shards import as_varying


class Aux(NamedTuple):
    """Auxiliary outputs in two trees, each with None where the other has the leaf.

    That lets a caller keep arrays that are as long as the batch sharded like it.
    """

    whole: PyTree
    sharded: PyTree

    @classmethod
    def of(cls, aux: PyTree, size: int) -> "Aux":
        is_long = jax.tree.map(lambda leaf: jnp.shape(leaf)[:1] == (size,), aux)
        whole = jax.tree.map(lambda leaf, long: None if long else leaf, aux, is_long)
        return cls(whole, jax.tree.map(lambda leaf, long: leaf if long else None, aux, is_long))

    def joined(self) -> PyTree:
        return jax.tree.map(lambda a, b: b if a is None else a, *self, is_leaf=lambda x: x is None)


class Gradient(NamedTuple):
    """The whole batch's results.

    `grads` has the trained leaves only. Those that are `overwritten` have a gradient of zero.
    `loss_scale` is None unless it was needed, and `squares` unless the noise is measured.
    The fields may also hold their arrays' specs.
    """

    terms: Any
    weight: Any
    grads: Any
    overwritten: Any
    aux: Any
    model_state: PyTree
    loss_scale: Any
    squares: Any
    report: Any


class SplitError(ValueError):
    """The loss cannot run in microbatches of this size."""


@contextlib.contextmanager
def explaining(caller: str, option: str, part: str = "microbatch") -> Iterator[None]:
    """Turn a refusal to split into an error that says how to change the function, or the call."""
    try:
        yield
    except Unsplittable as refusal:
        other = f"To compute it on each {part} separately, pass {option}=True."
        sentences = filter(None, (f"{caller}: {refusal}.", refusal.fix, other))
        raise SplitError(" ".join(sentences)) from refusal.__cause__


def gradient(
    objective: Objective, inputs: Inputs, batch: PyTree, loss_scale: jax.Array | None = None
) -> Gradient:
    """The loss's results and gradient. `loss_scale` is used if the backward pass has float16."""
    axes, own_size = objective.mapped_axes, batch_size_of(objective.caller, batch)
    # Made varying, the parameters get this device's own gradient, and not a sum at every use.
    weights = [as_varying(jnp.asarray(leaf), axes) for leaf in trained_leaves(inputs.params)]
    batch, key = jax.tree.map(lambda leaf: as_varying(jnp.asarray(leaf), axes), (batch, inputs.key))
    inputs = inputs._replace(params=with_trained_leaves(inputs.params, weights), key=key)
    with explaining(objective.caller, "loss_per_microbatch"):
        found = _accumulate(objective, inputs, batch, loss_scale)
    direct = {index: widen(grad) for index, grad in found.direct.items()}
    grads = found.sums.grads or []
    if axes:  # every device has the whole direct gradient
        own = [g + direct[i] / objective.devices if i in direct else g for i, g in enumerate(grads)]
        grads = jax.lax.psum(own, axes)
    else:
        grads = [grad + direct[i] if i in direct else grad for i, grad in enumerate(grads)]
    squares = None
    divisor = found.factor * (1 if found.loss_scale is None else found.loss_scale)
    if objective.measures_noise:
        squares = _squares(objective, inputs, found, grads, direct, divisor)
    if found.factor > 1 or found.loss_scale is not None:
        grads = [grad / jnp.asarray(divisor, grad.dtype) for grad in grads]
    new_values = (Join("max").joined(parts, axes) for parts in found.sums.overwritten)
    return Gradient(
        terms=found.results.terms,
        weight=Join("sum").joined(total(objective.weights(inputs, batch))[None], axes),
        grads=grads,
        overwritten=dict(zip(overwritten_leaves(inputs.params), new_values, strict=True)),
        aux=Aux.of(found.results.aux, own_size),
        model_state=found.results.model_state,
        loss_scale=found.loss_scale,
        squares=squares,
        report=dataclasses.replace(found.report, accumulators=int(found.sums.nbytes)),
    )


def _accumulate(
    objective: Objective, inputs: Inputs, batch: PyTree, loss_scale: jax.Array | None
) -> Accumulated:
    """Choose where the microbatches run, and whether their losses are averaged."""
    size = batch_size_of(objective.caller, batch) * (
        objective.devices if objective.mapped_axes else 1
    )
    check_divides(objective.caller, size, objective.devices, objective.microbatches)
    by_device = objective.span_devices is False and objective.mesh is not None
    loop = Loop(objective, objective.axes if by_device else ())
    is_averaged = objective.is_averaged
    is_split = objective.microbatches > 1 and not is_averaged
    traces = Traces(objective, objective, inputs, batch, is_split=is_split)
    if objective.mapped_axes and not is_averaged:
        is_averaged = has_collectives(objective, traces, size // loop.parts)
        if not is_averaged and loop.parts > 1:
            traces = Traces(objective, objective, inputs, batch, is_split=is_split, is_whole=True)
    elif not is_averaged and (objective.microbatches > 1 or objective.measures_noise):
        try:
            traces.at(size)
        except Exception as error:
            if traces.runs_at(size // objective.microbatches):
                error.add_note(
                    "With microbatches, the loss is still traced on the whole batch. Take sizes "
                    "from the batch, as in len(x), or pass loss_per_microbatch=True."
                )
            raise
    split = None
    if not is_averaged and (own := _loop_apart(objective, traces, inputs, size)):
        # Inside `shard_map` a model may trace differently. It then runs on global arrays.
        with contextlib.suppress(Unsplittable):
            split, loop = split_loss(traces, own, size), own
    if objective.measures_noise and loop.parts < 2:
        raise ValueError(
            f"{objective.caller}: the noise scale compares the gradients of several microbatches, "
            "and this step has only one. Pass microbatches=2 or more."
        )
    if is_averaged or loop.parts == 1:
        return averaged(traces, loop, inputs, batch, loss_scale)
    return exact(traces, loop, split or split_loss(traces, loop, size), inputs, batch, loss_scale)


def _loop_apart(objective: Objective, traces: Traces, inputs: Inputs, size: int) -> Loop | None:
    """A loop in which each replica of the weights runs its own microbatches, if that can be done.

    It spares reductions over the replicas, and gives the noise estimate more parts.
    """
    if objective.mesh is None or (objective.microbatches == 1 and not objective.measures_noise):
        return None
    replicas = objective.replica_axes
    needs_all = objective.span_devices or objective.explicit_sharding
    if needs_all or size_of(replicas, objective.mesh.shape) == 1:
        return None
    graph = traces.at(size)
    if traces.names_data_axes or trained_leaves(inputs.model_state):
        return None
    placing = placing_nodes(graph, traces.gradient_path(graph), replicas)
    if placing and not (
        objective.is_fsdp and all(x.name == "sharding_constraint" for x in placing)
    ):
        return None
    return Loop(objective, replicas, uses_vmap=bool(placing))


def _squares(
    objective: Objective,
    inputs: Inputs,
    found: Accumulated,
    grads: Grads,
    direct: Any,
    divisor: Any,
) -> PartSquares:
    """What the noise estimate needs. A microbatch's gradient is its term's, over its share."""
    axes, weights = objective.mapped_axes, trained_leaves(inputs.params)
    counts = jax.vmap(functools.partial(objective.weights, inputs))
    share = shares_of({"": total(counts(found.batches))}, axes)[""]
    # The tokens of a sequence are not independent, so examples are counted, but not padding.
    singles = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), found.batches)
    norms = found.sums.norms / jnp.asarray(divisor, found.sums.norms.dtype)
    squares = divide_or(0, norms**2, share.astype(norms.dtype))
    mean_square = Join("sum").joined(squares, axes)
    if direct:  # it moves all microbatches' gradients alike, and so adds no noise
        looped = [grad - direct[i] if i in direct else grad for i, grad in enumerate(grads)]
        whole, own = (
            noise_norm(objective, dict(enumerate(x)), weights) / divisor for x in (grads, looped)
        )
        mean_square += Join("first").joined((whole**2 - own**2)[None], axes)
    parts, examples = (
        Join("sum").joined((x != 0).astype(jnp.int32), axes)
        for x in (share, total(counts(singles)))
    )
    return PartSquares(mean_square, parts, examples)
