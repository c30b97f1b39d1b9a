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
from gradtx.jaxprs.batch_norm import batch_statistics, running_averages
from gradtx.jaxprs.equations import user_line
from gradtx.jaxprs.graph import Graph, Node
from gradtx.jaxprs.interpreter import Apply, bind, run_graph, traced
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.searches import used_inputs
from gradtx.jaxprs.split import Split, Unsplittable, is_marked_draw
from gradtx.jaxprs.zones import Knowledge
from gradtx.train.accumulated import (
    Accumulated,
    needed_scale,
    report_on,
)
from gradtx.train.loop import Loop, Sums
from gradtx.train.mapped import as_on_one_device
from gradtx.train.objective import Inputs, Objective, Results, total
from gradtx.train.stages import Stages
from gradtx.train.tracing import Traces, guarding_division
from gradtx.tree.shards import as_varying, own_shard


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
        carried = running_averages(zones, state, traces.losses(graph))
    if objective.is_auto:
        _refuse_dependence(objective.caller, graph, statistics)
    return Split(
        zones,
        functools.partial(traces.at_other_size, part, loop.manual),
        losses=traces.losses(graph),
        carried=carried,
        is_batch_at_hand=not objective.mapped_axes,
    )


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
    if loop.objective.mapped_axes:
        inputs = as_on_one_device(loop.objective, split.zones.comparison, inputs)
    stages = Stages(loop, split, inputs, batch)
    tail = _Tail(traces, loop.objective, split, stages.arrays)
    path = traces.gradient_path(split.graph)
    scale = needed_scale(loss_scale, path)
    if loop.objective.weight_fn is not None:
        weights = jnp.stack([*loop.objective.weights(inputs, batch).values()])
        is_empty = (Join("sum").joined(weights[None], tail.axes) == 0).any()
        tail.apply = guarding_division({value.node for value in path if value.node}, is_empty)
    everything = range(len(split.crossings))
    if split.has_pure_loss:
        graph, _ = traced(functools.partial(tail.cotangents, scale), split.total_types())
        first = used_inputs(graph)
        known = stages.forward(first)
        totals: list[Any] = [known.get(index) for index in everything]  # None if it is not read
        cotangents = run_graph(graph, totals)
        sums, stacked = stages.backward(cotangents, known)
        known |= stages.joined(stacked)
        outputs, direct, _ = tail.finish(scale, [known[index] for index in everything], ())
    else:  # The tail has effects, so it may run only once.
        first, stacked = list(everything), {}
        known = stages.forward(first)
        outputs, direct, cotangents = tail.finish(scale, list(known.values()), split.live)
        sums, _ = stages.backward(cotangents, known)
    if loop.objective.measures_noise and direct and not split.live:
        raise Unsplittable(
            "the gradient is not a sum over the examples, so there is no noise between them to "
            "measure"
        )
    largest = dict(sorted(split.whole_arrays(), key=lambda item: item[1]))
    return Accumulated(
        results=tail.results(outputs, stacked, sums),
        sums=sums,
        batches=jax.tree.map(stages.microbatches_of, batch),
        direct=direct,
        loss_scale=scale,
        report=dataclasses.replace(
            report_on(traces, split.graph),
            passes=1 + split.runs_model(first),
            whole_arrays=tuple(largest.items()),
        ),
    )


class _Tail:
    """The last stage of a split loss, on the arrays of the whole batch."""

    def __init__(self, traces: Traces, objective: Objective, split: Split, arrays: Any) -> None:
        self._traces, self._objective, self._split, self._arrays = traces, objective, split, arrays
        self.axes = objective.mapped_axes
        self.apply: Apply = bind
        # The loss's terms come first among the outputs, and the model state follows them.
        self._term_count = len(split.loss.wanted)

    def cotangents(self, scale: Any, totals: list[Any]) -> list[Any]:
        return self._pulled_back(self._split.loss, scale, totals, (), self._split.live)[2]

    def finish(self, scale: Any, totals: list[Any], live: Sequence[int]) -> tuple[Any, Any, Any]:
        """The outputs, the weights' direct gradient, and the cotangents of the `live` totals."""
        split, trained = self._split, self._traces.trained
        read = {value for value, _ in (split.loss if split.has_pure_loss else split.tail).imports}
        weights = [n for n, index in enumerate(trained) if split.graph.inputs[index] in read]
        weights = [n for n in weights if n not in self._objective.frozen]
        return self._pulled_back(split.tail, scale, totals, weights, live)

    def _pulled_back(
        self, stage: Any, scale: Any, totals: list[Any], weights: Sequence[int], live: Sequence[int]
    ) -> tuple[list[Any], dict[int, Any], list[Any]]:
        split, trained = self._split, self._traces.trained
        count = self._term_count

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
        start = self._term_count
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
            return Join("first").joined(whole[None], self.axes)
        sizes = self._split.zones.comparison.sizes
        if value in rows and place.width and value.shape[axis] == sizes.whole * place.width:
            return Join("rows", axis, int(place.width * sizes.run)).joined(rows[value])
        return own_shard(whole, [()] * axis + [self.axes])
