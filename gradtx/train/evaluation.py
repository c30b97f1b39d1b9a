"""An evaluation pass in which every example counts once."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradtx.base import PyTree
from gradtx.train.cutting.example_check import misjudged, refuse_outputs
from gradtx.train.cutting.reading import read
from gradtx.train.feeder import Feeder
from gradtx.train.mesh_gradient import Layout
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.outputs import sort_outputs
from gradtx.tree.shards import with_auto_axes


class _Total:
    """One result over the batches so far."""

    def __init__(self) -> None:
        self._value: Any = None
        self._divisor: Any = None
        self.weight = 0.0

    def add(self, how: str | None, weight: float, value: np.ndarray) -> None:
        is_float = jnp.issubdtype(value.dtype, jnp.inexact)
        if weight == 0 and (how is None or (is_float and np.isnan(value).any())):
            return
        value = value.astype(
            complex if np.iscomplexobj(value) else float if is_float else np.int64
        )[()]
        self.weight += weight
        if is_float and how is None:
            value, self._divisor = value * weight, self.weight
        join = np.maximum if how == "max" else np.minimum if how == "min" else np.add
        self._value = value if self._value is None else join(self._value, value)

    def result(self) -> Any:
        if self._value is None:
            return np.float64(np.nan)
        return self._value if self._divisor is None else self._value / self._divisor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Measured:
    results: PyTree
    weights: PyTree
    is_misjudged: jax.Array | None
    reductions: tuple[str | None, ...] = dataclasses.field(metadata={"static": True})
    lacks_weights: bool = dataclasses.field(metadata={"static": True})


def evaluate(measure: Callable[[PyTree], Any], feeder: Feeder, batches: Iterable[PyTree]) -> PyTree:
    """The weighted means of the measured floats, and the sums and extremes, as NumPy values."""
    totals: dict[int, _Total] = collections.defaultdict(_Total)
    reductions: dict[int, str | None] = {}
    # One result stays in flight, so the devices work while the host fetches the next batch.
    queue: Any = itertools.chain(map(measure, feeder.whole_batches(batches)), [None])
    for measured, following in itertools.pairwise(queue):
        if measured.lacks_weights and following is not None:
            raise ValueError(
                "data_parallel: evaluate's function divides by a count that depends on the data, "
                "so its batches cannot be weighted by their sizes. Give data_parallel a weight_fn "
                "that returns the count, or return the sum and the count."
            )
        if measured.is_misjudged:
            refuse_outputs("data_parallel")
        values, structure = jax.tree.flatten(jax.device_get(measured.results))
        reductions = dict(enumerate(measured.reductions)) | reductions
        for index, weight in enumerate(jax.tree.leaves(jax.device_get(measured.weights))):
            totals[index].add(reductions.get(index), float(weight), values[index])
    if not any(each.weight for each in totals.values()):
        raise ValueError(
            "data_parallel: evaluate got no examples with any weight. "
            "An iterator such as minibatches is used up after one pass: make a new one."
        )
    return jax.tree.unflatten(structure, [each.result() for each in totals.values()])


def measurer(objective: Objective, layout: Layout, eval_fn: Callable[..., PyTree]) -> Any:
    """A jitted function of the inputs and a batch."""
    function = layout.on_global_arrays(eval_fn)

    def run(inputs: Inputs, batch: PyTree) -> _Measured:
        given = {} if inputs.model_state is None else {"model_state": inputs.model_state}

        def result_of(params: PyTree, batch: PyTree) -> PyTree:
            return function(params, batch, **given, **inputs.loss_args or {})

        # Inside a program, a batch that does not divide can still be spread over the devices.
        batch = jax.lax.with_sharding_constraint(batch, PartitionSpec(layout.axes))
        own = functools.partial(result_of, inputs.params)
        outputs = sort_outputs("data_parallel", own(batch), batch, own)
        if jax.tree.leaves(outputs.per_example):
            raise ValueError(
                "data_parallel: evaluate's function returned a value for each example. "
                "Return means over the batch, or integer counts."
            )
        as_aux = Objective.of_outputs(objective.caller, result_of)
        terms = objective.weights(inputs, batch)
        reading = read(as_aux, Inputs(inputs.params), batch)

        def weight_of(path: Any, leaf: jax.Array) -> jax.Array:
            """A result under a term's name has that term's weight."""
            return terms.get(getattr(path[-1], "key", "") if path else "", total(terms))

        weights = jax.tree.map_with_path(weight_of, outputs.shared)
        is_misjudged = misjudged(as_aux, Inputs(inputs.params), batch, reading)
        lacks_weights = not objective.weight_fn and any(any(x.divisors) for x in reading.outputs)
        reductions = tuple(reading.reductions)
        measured = _Measured(outputs.shared, weights, is_misjudged, reductions, lacks_weights)
        return jax.lax.with_sharding_constraint(measured, PartitionSpec())

    return jax.jit(with_auto_axes(run, layout.mesh, PartitionSpec()))
