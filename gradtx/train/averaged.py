"""The weighted mean of the microbatches' own losses, where the user asks for that.

A batch that is not split at all is the case of one microbatch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key, is_trainable, widen
from gradtx.base.numerics import divide_or, weighted
from gradtx.data import batch_size_of
from gradtx.jaxprs.comparison import Comparison, Sizes
from gradtx.jaxprs.graph import Graph
from gradtx.jaxprs.growth import joins_of_outputs
from gradtx.jaxprs.interpreter import bind, run_graph
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.split import Unsplittable
from gradtx.train.accumulated import Accumulated, Report, needed_scale, report_on
from gradtx.train.accumulators import Part
from gradtx.train.loop import Loop
from gradtx.train.objective import Inputs, Results, Terms, fold_keys, total, with_keys_of
from gradtx.train.tracing import Traces, guarding_division
from gradtx.tree.shards import MeshAxes, as_varying


def averaged(
    traces: Traces, loop: Loop, inputs: Inputs, batch: PyTree, loss_scale: Any
) -> Accumulated:
    objective, axes = loop.objective, loop.objective.mapped_axes
    size = batch_size_of(objective.caller, batch) // loop.count
    batches = jax.tree.map(functools.partial(_microbatches_of, loop), batch)
    weights = jax.vmap(functools.partial(objective.weights, inputs))(batches)
    # A plain call is left to `jax.vjp`, so that outside `jit` the loss may branch on values.
    is_plain = loop.parts == 1 and objective.mesh is None and len(weights) == 1
    graph = None if is_plain else traces.at(size, loop.manual)
    path = traces.gradient_path(graph) if graph else set()
    scale = needed_scale(loss_scale, path)

    def part(own: Inputs, data: Any) -> Part:
        _, (batch, number, has_empty_term) = data
        state = own.model_state
        if loop.parts > 1:
            key = None if own.key is None else jax.random.fold_in(own.key, number)
            own = own._replace(model_state=fold_keys(state, number), key=key)
        if graph is None:
            results = objective(own, batch)
        else:
            guard = guarding_division({x.node for x in path if x.node}, has_empty_term)
            apply = guard if len(weights) > 1 else bind
            outputs = run_graph(graph, jax.tree.leaves((own, batch)), apply)
            results = traces.structure.unflatten(outputs)
        if "" not in weights and results.terms.keys() != weights.keys():
            raise TypeError(
                f"{objective.caller}: weight_fn returned the keys {list(weights)}, but the loss "
                f"has the terms {list(results.terms)}. Return a dict with the same keys from both."
            )
        live = [total(results.terms)] if len(weights) == 1 else list(results.terms.values())
        # Made varying, a loss that is the same on all devices counts once for each.
        live = [as_varying(term, axes) for term in live]
        return Part(live, (results.terms, results.aux), with_keys_of(state, results.model_state))

    shares = shares_of(weights, axes)
    share = shares_of({"": total(weights)}, axes)[""]
    # A share of 1 / parts would be rounded in low precision, so that factor waits for the sum.
    factor = loop.parts * (1 if scale is None else scale)
    rows = batches, loop.numbers(), (jnp.stack([*weights.values()]) == 0).any(0)
    is_empty = None if objective.weight_fn is None else share == 0
    sums = loop(part, inputs, None, rows, [x * factor for x in shares.values()], is_empty)
    terms, aux = sums.parts.others
    terms = {k: _mean(x, shares.get(k, share), axes) for k, x in terms.items()}
    if loop.parts == 1:
        aux, state = jax.tree.map(lambda leaf: leaf[0], (aux, sums.parts.model_state))
    else:
        leaves, structure = jax.tree.leaves(aux), jax.tree.structure(aux)
        kinds = kinds_of_outputs(traces, size, objective.axes, loop.manual) if leaves else []
        joined = functools.partial(_joined, loop, share)
        aux = jax.tree.unflatten(structure, map(joined, kinds[len(kinds) - len(leaves) :], leaves))
        merged = functools.partial(_merged, share)
        state = jax.tree.map(merged, inputs.model_state, sums.parts.model_state)
    report = report_on(traces, graph, loop.parts) if graph else Report()
    return Accumulated(Results(terms, state, aux), sums, batches, {}, scale, loop.parts, report)


def shares_of(weights: Terms, axes: MeshAxes) -> Terms:
    """Each microbatch's share of each term's weight."""
    return {name: divide_or(0, x, Join("sum").joined(x, axes)) for name, x in weights.items()}


def _microbatches_of(loop: Loop, leaf: Any) -> jax.Array:
    """Microbatch `m` of `M` has the examples `m`, `m + M`, ..., of the batch or of one device."""
    count = loop.objective.microbatches
    by_device = jnp.reshape(leaf, (loop.count // count, -1, count, *leaf.shape[1:]))
    return jax.lax.collapse(by_device.swapaxes(1, 2), 0, 2)


def kinds_of_outputs(
    traces: Traces, size: int, axes: MeshAxes = (), manual: MeshAxes = ()
) -> Sequence[tuple[str, bool]]:
    """How to join each output of a part of `size` examples, and whether it spans the devices."""
    own: Graph = traces.at(size, manual)
    sample = max(size, 2)
    try:
        graphs = [traces.at_other_size(n, manual) for n in (2 * sample, sample)]
    except Unsplittable:
        if any(x.shape[:1] == (size,) for x in own.outputs):
            raise
        # The function is written for this size alone, so only the dtypes can tell.
        kinds = ["mean" if is_trainable(x.aval) else "sum" for x in own.outputs]
        pairs = zip(own.outputs, kinds, strict=True)
        return [("first" if is_key(x.aval) else kind, False) for x, kind in pairs]
    found = joins_of_outputs(
        Comparison(graphs[0], graphs[1], Sizes(2 * sample, sample, size, 1)), axes
    )
    for (kind, _), a, b in zip(found, *(graph.outputs for graph in graphs), strict=True):
        if kind == "rows" and a.shape != (2 * sample, *b.shape[1:]):
            raise Unsplittable(
                f"an output of shape {b.shape} grows with the batch, but does not have one entry "
                "for each example along axis 0"
            )
    return found


def _mean(parts: jax.Array, share: jax.Array, axes: MeshAxes = ()) -> jax.Array:
    return Join("sum").joined(weighted(parts, share.reshape(-1, *[1] * (parts.ndim - 1))), axes)


def _joined(loop: Loop, share: jax.Array, kind: tuple[str, bool], parts: jax.Array) -> jax.Array:
    (name, spans_devices), axes = kind, loop.objective.mapped_axes
    if name == "mean":
        return _mean(parts, share, axes)
    count = loop.objective.microbatches
    by_device = parts.reshape(-1, count, *parts.shape[1:])
    if name == "rows":
        return jax.lax.collapse(by_device.swapaxes(1, 2), 0, 3)
    if name == "sum" and spans_devices:  # every device has the same total
        return Join("first").joined(jax.vmap(Join("sum").joined)(by_device), axes)
    return Join(name).joined(parts, axes)


def _merged(share: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """One model state from every device's: the weighted mean change, and the largest counter."""
    if len(new) == 1 or not is_trainable(old):
        return Join("max" if jnp.issubdtype(old.dtype, jnp.integer) else "first").joined(new)
    change = _mean(widen(new) - widen(old)[None], share.reshape(len(new), -1).sum(1))
    return (widen(old) + change).astype(old.dtype)
