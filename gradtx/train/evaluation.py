"""An evaluation pass in which every example counts once."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from gradtx.base import PyTree
from gradtx.base.dtypes import as_float
from gradtx.data import batch_size_of
from gradtx.train.cutting.combining import Combining, combining, combining_by_part
from gradtx.train.cutting.dependence import Doubt, first_of
from gradtx.train.cutting.output_check import misjudged, refuse_misjudged
from gradtx.train.cutting.reading import Reading, read
from gradtx.train.cutting.trace_check import refuse_output
from gradtx.train.mesh_gradient import Layout
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.outputs import Mean, Reduction, sort_outputs
from gradtx.train.totals import Total, derived_from, refuse_shapes
from gradtx.tree.shards import with_auto_axes

_CALLER = "data_parallel"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Measured:
    """One batch's results, then its formula's statistics, and their weights and last its own."""

    values: list[jax.Array]
    weights: jax.Array
    structure: Any = dataclasses.field(metadata={"static": True})
    plan: Combining = dataclasses.field(metadata={"static": True})


class Evaluation:
    """`eval_fn`, or else the loss, over any batches. It keeps its compiled programs."""

    def __init__(
        self,
        objective: Objective,
        layout: Layout,
        eval_fn: Callable[..., PyTree] | None,
        per_batch: bool,
    ) -> None:
        self._objective, self._layout = objective, layout
        self._eval_fn, self._per_batch = eval_fn, per_batch
        self._measure, self._try = (
            jax.jit(with_auto_axes(self._spread(each), layout.mesh, PartitionSpec()))
            for each in (self._measured, self._misjudged)
        )

    def __call__(self, inputs: Inputs, batches: Iterable[PyTree]) -> PyTree:
        """What one batch of all the examples would give, as NumPy values."""
        totals: dict[int, Total] = collections.defaultdict(Total)
        first, weight = None, 0.0
        tried, doubts = set[str | None]([None]), set[str | None]()
        # One result stays in flight, so the devices work while the host fetches the next batch.
        queue: Any = itertools.chain(((x, self._measure(inputs, x)) for x in batches), [None])
        for (batch, measured), following in itertools.pairwise(queue):
            first = first or measured
            if following or measured is not first:
                _check_combines(first, measured)
                doubts.update(measured.plan.doubts)
                if not tried.issuperset(measured.plan.trials):
                    found = self._try(inputs, batch)
                    refuse_misjudged(_CALLER, found, "per_batch")
                    tried |= found.keys()
            own = jax.device_get(measured)
            weight += own.weights[-1]
            for index, how in enumerate(first.plan.reductions or [None] * len(own.values)):
                totals[index].add(how, float(own.weights[index]), own.values[index])
        if first is None or not weight:
            raise ValueError(
                "data_parallel: evaluate got no examples with any weight. "
                "An iterator such as minibatches is used up after one pass: make a new one."
            )
        if untried := min(filter(None, doubts - tried), default=None):  # one example shows nothing
            refuse_output(_CALLER, untried, "per_batch")
        results, count = [each.result() for each in totals.values()], first.structure.num_leaves
        derived = derived_from(first.plan.formula, results[count:]) if first.plan.formula else {}
        return first.structure.unflatten(map(derived.get, range(count), results))

    def _spread(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def run(inputs: Inputs, batch: PyTree) -> PyTree:
            # Inside a program, a batch that does not divide can still be spread over the devices.
            batch = jax.lax.with_sharding_constraint(batch, PartitionSpec(self._layout.axes))
            result = function(*self._planned(inputs, batch), Inputs(inputs.params), batch)
            return jax.lax.with_sharding_constraint(result, PartitionSpec())

        return run

    def _planned(self, inputs: Inputs, batch: PyTree) -> tuple[Objective, Combining]:
        """The function's results as auxiliary outputs, and how they combine."""
        function = self._layout.on_global_arrays(self._eval_fn or self._objective.loss_fn)
        given = {} if inputs.model_state is None else {"model_state": inputs.model_state}
        bound = functools.partial(function, **given, **inputs.loss_args or {})
        objective = dataclasses.replace(
            Objective.of_outputs(_CALLER, bound),
            weight_fn=functools.partial(self._objective.weights, inputs),
        )
        reading = read(objective, Inputs(inputs.params), batch)
        if self._per_batch:
            return objective, combining_by_part(reading)
        is_sized = self._objective.weight_fn and not any(reading.counts.values())  # as x.size is
        plan = combining(reading, shapes_vary=not is_sized)
        if self._is_loss_of_a_batch(reading, plan):
            plan = plan._replace(refusals=(), doubts=(), trials=())
        return objective, plan

    def _is_loss_of_a_batch(self, reading: Reading, plan: Combining) -> bool:
        """A training loss that mixes examples, as a contrastive one does, is meant for a batch."""
        has_aux = self._objective.has_aux
        each = zip(reading.paths, reading.outputs, plan.refusals, strict=False)
        terms = (x for path, x, refusal in each if refusal and not (has_aux and path[0].idx))
        return not self._eval_fn and any(
            x.mixed or x.curved or Doubt.FED_BACK in x.doubts for x in terms
        )

    def _measured(
        self, objective: Objective, plan: Combining, inputs: Inputs, batch: PyTree
    ) -> _Measured:
        def results_of(batch: PyTree) -> PyTree:
            return plan.exposing(objective)(inputs, batch)[2]

        results, per_example = sort_outputs(_CALLER, results_of(batch), batch, results_of)
        if jax.tree.leaves(per_example):
            raise ValueError(
                "data_parallel: evaluate's function returned a value for each example. "
                "Return means over the batch, or integer counts."
            )
        terms, leaves = objective.weights(inputs, batch), jax.tree.leaves_with_path(results)
        counts: dict[Any, Any] = {None: batch_size_of(_CALLER, batch), **terms}

        def weight_of(path: Any, how: Reduction) -> Any:
            """A result under a term's name has that term's weight."""
            named = terms.get(getattr(path[-1], "key", "") if path else "", total(terms))
            return counts[how.term] * how.elements if isinstance(how, Mean) else named

        pairs = itertools.zip_longest((path for path, _ in leaves), plan.reductions)
        return _Measured(
            [leaf for _, leaf in leaves],
            as_float([*itertools.starmap(weight_of, pairs), total(terms)]),
            jax.tree.structure(results[0] if plan.formula else results),
            plan,
        )

    def _misjudged(
        self, objective: Objective, plan: Combining, inputs: Inputs, batch: PyTree
    ) -> dict[str, jax.Array]:
        return misjudged(objective, inputs, batch, plan)


def _check_combines(first: _Measured, other: _Measured) -> None:
    def outline(measured: _Measured) -> Any:
        formula = measured.plan.formula
        return measured.structure, [x.shape for x in measured.values], formula and formula.outline

    if cause := first_of(other.plan.refusals):
        refuse_output(_CALLER, cause, "per_batch")
    if other.plan is not first.plan and outline(other) != outline(first):
        refuse_shapes()
