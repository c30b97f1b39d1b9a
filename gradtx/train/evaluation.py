"""An evaluation pass in which every example counts once."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradtx.base import PyTree
from gradtx.train.feeder import Feeder
from gradtx.train.mesh_gradient import Layout
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.outputs import sort_outputs
from gradtx.tree.shards import with_auto_axes


def evaluate(measure: Callable[[PyTree], Any], feeder: Feeder, batches: Iterable[PyTree]) -> PyTree:
    """The weighted mean of the measured floats and the sum of the integers, as NumPy values."""
    totals: Any = None
    pending: list[Any] = []

    def settle() -> None:
        nonlocal totals
        weights, result = jax.device_get(pending.pop(0))
        part = jax.tree.map(np.float64, weights), jax.tree.map(_as_total, result, weights)
        totals = part if totals is None else jax.tree.map(np.add, totals, part)

    for part in feeder.exact_parts(batches):
        pending.append(measure(part))
        # One result stays in flight, so the devices work while the host fetches the next batch.
        while len(pending) > 1:
            settle()
    while pending:
        settle()
    if totals is None or not any(jax.tree.leaves(totals[0])):
        raise ValueError(
            "data_parallel: evaluate got no examples with any weight. "
            "An iterator such as minibatches is used up after one pass: make a new one."
        )
    return jax.tree.map(lambda w, x: x if x.dtype == np.int64 else x / (w or np.nan), *totals)


def _as_total(value: np.ndarray, weight: np.ndarray) -> np.ndarray:
    is_mean = jnp.issubdtype(value.dtype, jnp.inexact)
    wide = value.astype(
        np.complex128 if np.iscomplexobj(value) else np.float64 if is_mean else np.int64
    )
    return (np.zeros_like(wide) if weight == 0 else wide * float(weight) if is_mean else wide)[()]


def measurer(objective: Objective, layout: Layout, eval_fn: Callable[..., PyTree]) -> Any:
    """A jitted function of the inputs and a batch: the weight of each result, and the results."""
    function = layout.on_global_arrays(eval_fn)

    def run(inputs: Inputs, batch: PyTree) -> tuple[PyTree, PyTree]:
        def result_of(batch: PyTree) -> PyTree:
            given = {} if inputs.model_state is None else {"model_state": inputs.model_state}
            return function(inputs.params, batch, **given, **inputs.loss_args or {})

        outputs = sort_outputs("data_parallel", result_of(batch), batch, result_of)
        if jax.tree.leaves(outputs.per_example):
            raise ValueError(
                "data_parallel: evaluate's function returned a value for each example. "
                "Return means over the batch, or integer counts."
            )
        terms = objective.weights(inputs, batch)

        def weight_of(path: Any, leaf: jax.Array) -> jax.Array:
            """A result under a term's name has that term's weight."""
            return terms.get(getattr(path[-1], "key", None) if path else None, total(terms))  # type: ignore[arg-type]

        results = jax.tree.map_with_path(weight_of, outputs.shared), outputs.shared
        return jax.lax.with_sharding_constraint(results, PartitionSpec())

    return jax.jit(with_auto_axes(run, layout.mesh, PartitionSpec()))
