"""The whole batch's loss and gradient, with one microbatch's activations at a time.

`jaxprs/split.py` cuts the loss into a loop over microbatches and a tail. The chain rule then gives:

    totals = join(part(weights, rows) for rows in microbatches)   # the first pass
    cotangents = grad(tail)(totals)
    gradient = sum(vjp(part)(weights, rows, cotangents) for rows in microbatches)

The first pass computes only the totals that the cotangents depend on. For a mean, also one over a
mask, those are none, and there is no first pass.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key
from gradtx.jaxprs.batch_norm import batch_statistics, running_averages
from gradtx.jaxprs.equations import user_line
from gradtx.jaxprs.graph import Graph, Node
from gradtx.jaxprs.interpreter import Apply, bind, run_graph, traced
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.searches import used_inputs
from gradtx.jaxprs.split import Prepared, Split, Unsplittable, is_marked_draw
from gradtx.jaxprs.zones import Knowledge
from gradtx.train.accumulated import (
    Accumulated,
    gradient_path,
    loss_values,
    needed_scale,
    report_on,
)
from gradtx.train.accumulators import Part
from gradtx.train.loop import Loop, Sums
from gradtx.train.objective import Inputs, Results, total
from gradtx.train.tracing import Traces, guarding_division
from gradtx.tree.shards import as_varying, gathered, own_shard


def split_loss(traces: Traces, loop: Loop, size: int) -> Split:
    """The stages of a loss of `size` examples in all, or else `Unsplittable`."""
    objective, part = loop.objective, size // loop.parts
    # A microbatch that spans all devices takes a run of examples from each. Any other is one run.
    run = part if loop.apart else size // objective.devices // objective.microbatches
    if not objective.axes and jax.sharding.get_abstract_mesh().size > 1:
        run = 1  # so that each device keeps its own examples, however they are sharded
    comparison = traces.compared(size, part, run, loop.manual)
    zones, graph = traces.zones(comparison, Knowledge.BATCH), comparison.graph
    positions = jax.tree.leaves(traces.structure.unflatten(range(len(graph.outputs))).model_state)
    carried: list[int] = []
    if statistics := batch_statistics(zones, positions):
        comparison = traces.compared(size, part, 1, loop.manual)
        zones = traces.zones(comparison, Knowledge.BATCH, statistics=statistics)
        state = dict(zip(positions, traces.state_inputs(graph), strict=True))
        carried = running_averages(zones, state, loss_values(traces, graph))
    if objective.is_auto:
        _refuse_dependence(objective.caller, graph, statistics)
    split = Split(
        zones,
        functools.partial(traces.at_other_size, part, loop.manual),
        losses=loss_values(traces, graph),
        carried=carried,
        is_batch_at_hand=not objective.mapped_axes,
    )
    for value in split.loss.constants:
        own = value.aval.manual_axis_type.varying & set(objective.mapped_axes)
        if own and isinstance(value.constant, jax.core.Tracer) and not is_key(value.aval):
            raise Unsplittable(
                f"the loss closes over a {value.aval.str_short(short_dtypes=True)} that differs "
                "between the devices, and uses it after it has summed over the batch. Compute it "
                "inside the loss, from the batch"
            )
    return split


def _refuse_dependence(caller: str, graph: Graph, statistics: set[Node]) -> None:
    for node in graph.nodes:
        if node in statistics or is_marked_draw(node):
            deed = "takes batch statistics" if node in statistics else "draws under per_example"
            raise ValueError(
                f"{caller}: {user_line(node.source.traceback)} {deed}, so the result depends on "
                'the number of microbatches, and that cannot be "auto". Pass a number.'
            )


def exact(
    traces: Traces, loop: Loop, split: Split, inputs: Inputs, batch: PyTree, loss_scale: Any
) -> Accumulated:
    job = _Job(traces, loop, split, inputs, batch)
    path = gradient_path(traces, split.graph)
    scale = needed_scale(loss_scale, path)
    if loop.objective.weight_fn is not None:
        weights = jnp.stack([*loop.objective.weights(inputs, batch).values()])
        is_empty = (Join("sum").joined(weights[None], job.axes) == 0).any()
        job.apply = guarding_division({value.node for value in path if value.node}, is_empty)
    everything = range(len(split.crossings))
    if split.has_pure_loss:
        graph, _ = traced(functools.partial(job.cotangents, scale), split.total_types())
        first = used_inputs(graph)
        known = job.forward(first)
        cotangents = run_graph(graph, [known.get(index) for index in everything])
        sums, stacked = job.backward(cotangents, known)
        known |= {index: job.joined(index, parts) for index, parts in stacked.items()}
        outputs, direct, _ = job.finish(scale, [known[index] for index in everything], ())
    else:  # The tail has effects, so it may run only once.
        first, stacked = list(everything), {}
        known = job.forward(first)
        outputs, direct, cotangents = job.finish(scale, list(known.values()), split.live)
        sums, _ = job.backward(cotangents, known)
    if loop.objective.measures_noise and direct and not split.live:
        raise Unsplittable("no example has a gradient of its own, so there is no noise to measure")
    largest = dict(sorted(split.whole_arrays(), key=lambda item: item[1]))
    return Accumulated(
        results=job.results(outputs, stacked, sums),
        sums=sums,
        batches=jax.tree.map(job.microbatches_of, batch),
        direct=direct,
        loss_scale=scale,
        report=dataclasses.replace(
            report_on(traces, split.graph, path),
            passes=1 + split.runs_model(first),
            whole_arrays=tuple(largest.items()),
        ),
    )


class _Job:
    """The stages of a split loss, on given arrays."""

    def __init__(
        self, traces: Traces, loop: Loop, split: Split, inputs: Inputs, batch: PyTree
    ) -> None:
        self._traces, self._loop, self._split, self._inputs = traces, loop, split, inputs
        self.axes = loop.objective.mapped_axes
        self.apply: Apply = bind
        self._sizes = split.zones.comparison.sizes
        # The loss's terms come first among the outputs, and the model state follows them.
        self._terms = loss_values(traces, split.graph)
        # Under `pmap` or `shard_map`, the compiler drops the gathers that nothing reads.
        own = jax.tree.leaves(batch)
        whole = [gathered(leaf, self.axes, 0) if self.axes else leaf for leaf in own]
        self._arrays = jax.tree.leaves(inputs) + whole
        self._shared, rows = split.prepare(self._arrays)
        local = dict(zip(split.graph.inputs[-len(own) :], own, strict=True))
        self._rows = [
            self.microbatches_of(local[each.value])
            if each.value in local and each.form == 1
            else loop.spread(each.join, array, self.axes)
            for each, array in zip(split.rows, rows, strict=True)
        ]

    def microbatches_of(self, leaf: Any) -> jax.Array:
        return self._loop.spread(Join("rows", 0, self._sizes.run), leaf)

    def joined(self, index: int, parts: jax.Array) -> jax.Array:
        return self._split.crossings[index].join.joined(parts, self.axes)

    def _run(self, live: Sequence[int], others: Sequence[int], cotangents: Any = None) -> Sums:
        def part(inputs: Inputs, data: Any) -> Part:
            shared, (rows, first) = data
            arrays, chosen = jax.tree.leaves(inputs), [*live, *others]
            results, carried = self._split.part(chosen, arrays, Prepared(shared, rows), first)
            state = self._with_carried(inputs.model_state, carried)
            return Part(results[: len(live)], results[len(live) :], state)

        rows = self._rows, self._loop.numbers() * self._sizes.run
        return self._loop(part, self._inputs, self._shared, rows, cotangents)

    def _with_carried(self, state: PyTree, carried: Sequence[Any]) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        for position, leaf in zip(self._split.carried, carried, strict=True):
            leaves[position - len(self._terms)] = leaf
        return jax.tree.unflatten(structure, leaves)

    def forward(self, chosen: Sequence[int]) -> dict[int, jax.Array]:
        stacked = self._run((), chosen).parts.others if chosen else ()
        return {i: self.joined(i, parts) for i, parts in zip(chosen, stacked, strict=True)}

    def backward(self, cotangents: Sequence[Any], known: Any) -> tuple[Sums, dict[int, jax.Array]]:
        """The loop's sums, and the microbatches' values of the crossings that are not yet known."""
        crossings, live = self._split.crossings, self._split.live
        others = [i for i in range(len(crossings)) if i not in live and i not in known]
        pairs = zip(live, cotangents, strict=True)
        rows = [self._loop.spread(crossings[i].join, x, self.axes) for i, x in pairs]
        sums = self._run(live, others, rows)
        stacked = zip([*live, *others], [*sums.parts.live, *sums.parts.others], strict=True)
        return sums, {index: parts for index, parts in stacked if index not in known}

    def cotangents(self, scale: Any, totals: list[Any]) -> list[Any]:
        return self._pulled_back(self._split.loss, scale, totals, (), self._split.live)[2]

    def finish(self, scale: Any, totals: list[Any], live: Sequence[int]) -> tuple[Any, Any, Any]:
        """The outputs, the weights' direct gradient, and the cotangents of the `live` totals."""
        split, trained = self._split, self._traces.trained
        read = {value for value, _ in (split.loss if split.has_pure_loss else split.tail).imports}
        weights = [n for n, index in enumerate(trained) if split.graph.inputs[index] in read]
        weights = [n for n in weights if n not in self._loop.objective.frozen]
        return self._pulled_back(split.tail, scale, totals, weights, live)

    def _pulled_back(
        self, stage: Any, scale: Any, totals: list[Any], weights: Sequence[int], live: Sequence[int]
    ) -> tuple[list[Any], dict[int, Any], list[Any]]:
        split, trained = self._split, self._traces.trained
        count = len(self._terms)

        def loss(varied: dict[int, Any], chosen: dict[int, Any]) -> tuple[jax.Array, list[Any]]:
            arrays = dict(enumerate(self._arrays)) | {trained[n]: x for n, x in varied.items()}
            own = [chosen.get(index, x) for index, x in enumerate(totals)]
            outputs = split.finish(stage, list(arrays.values()), own, self.apply)
            value = total({str(index): term for index, term in enumerate(outputs[:count])})
            return value if scale is None else value * scale.astype(value.dtype), outputs

        # Typed as in the trace, each device's cotangents are its own, and not summed over devices.
        given = {index: as_varying(totals[index], self.axes) for index in live}
        varied = {n: self._arrays[trained[n]] for n in weights}
        value, back, outputs = jax.vjp(loss, varied, given, has_aux=True)
        direct, cotangents = back(jnp.ones_like(value))
        return outputs, direct, [cotangents[index] for index in live]

    def results(self, outputs: Sequence[Any], stacked: dict[int, Any], sums: Sums) -> Results:
        """The loss's results, from the tail's outputs and the state that the loop carried."""
        split, remaining = self._split, iter(outputs)
        state = jax.tree.leaves(sums.parts.model_state)
        start = len(self._terms)
        leaves = [
            state[position - start][0] if position in split.carried else next(remaining)
            for position in range(len(split.graph.outputs))
        ]
        if self.axes:
            rows = {split.crossings[i].value: x for i, x in stacked.items()}
            leaves = list(map(functools.partial(self._own, rows), split.graph.outputs, leaves))
        return self._traces.structure.unflatten(leaves)

    def _own(self, rows: dict[Any, jax.Array], value: Any, whole: jax.Array) -> jax.Array:
        """For a mapped caller: the device's own rows of an output, or one value for all devices."""
        axis, place = self._split.zones.comparison.axes.get(value), self._split.zones[value]
        if axis is None:
            # The devices' tails differ only if the caller gave each its own key.
            is_loss = value in self._terms
            return Join("mean" if is_loss else "first").joined(whole[None], self.axes)
        if value in rows and place.width and value.shape[axis] == self._sizes.whole * place.width:
            return Join("rows", axis, int(place.width * self._sizes.run)).joined(rows[value])
        return own_shard(whole, [()] * axis + [self.axes])
