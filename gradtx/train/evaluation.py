"""An evaluation pass in which every example counts once."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradtx.base import PyTree
from gradtx.data import batch_size_of
from gradtx.train.global_batch import Feeder
from gradtx.train.mesh_gradient import spanning_devices, tolerating_explicit_axes
from gradtx.train.outputs import sort_outputs
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.tree.shards import Split, with_auto_axes


def evaluate(
    training: Training,
    feeder: Feeder,
    splits: Sequence[Split],
    eval_fn: Callable[..., PyTree],
    state: TrainState,
    batches: Iterable[PyTree],
) -> PyTree:
    """The weighted mean of `eval_fn`'s floats and the sum of its integers, as NumPy values."""
    totals, total_weight = None, 0.0
    pending: list[Any] = []

    def settle() -> None:
        nonlocal totals, total_weight
        weight, result = jax.device_get(pending.pop(0))
        if weight != 0:
            part = jax.tree.map(lambda value: _as_total(value, weight), result)
            totals = part if totals is None else jax.tree.map(np.add, totals, part)
            total_weight += float(weight)

    given = {} if state.model_state is None else {"model_state": state.model_state}
    for batch in batches:
        for part in feeder.exact_parts(batch):
            pending.append(_measure(training, tuple(splits), eval_fn, state.params, part, given))
        # One result stays in flight, so the devices work while the host fetches the next batch.
        while len(pending) > 1:
            settle()
    while pending:
        settle()
    if totals is None:
        raise ValueError(
            "data_parallel: evaluate got no examples with any weight. "
            "An iterator such as minibatches is used up after one pass: make a new one."
        )
    return jax.tree.map(lambda x: x if x.dtype == np.int64 else x / total_weight, totals)


def _as_total(value: np.ndarray, weight: np.ndarray) -> np.ndarray:
    if jnp.issubdtype(value.dtype, jnp.inexact):
        return value.astype(np.complex128 if np.iscomplexobj(value) else np.float64) * float(weight)
    return value.astype(np.int64)[()]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _measure(
    training: Training,
    splits: tuple[Split, ...],
    eval_fn: Callable[..., PyTree],
    params: PyTree,
    batch: PyTree,
    given: dict[str, Any],
) -> tuple[jax.Array, PyTree]:
    mesh = training.mesh.abstract_mesh
    row_spec = PartitionSpec(*jax.typeof(jax.tree.leaves(batch)[0]).sharding.spec[:1])
    function = tolerating_explicit_axes(eval_fn, mesh.explicit_axes, splits, row_spec)
    rows = batch_size_of("data_parallel", batch)

    def run(params: PyTree, batch: PyTree, given: dict[str, Any]) -> tuple[jax.Array, PyTree]:
        def result_of(batch: PyTree) -> PyTree:
            return spanning_devices(lambda: function(params, batch, **given), training.axes)

        outputs = sort_outputs("data_parallel", result_of(batch), batch, result_of)
        if jax.tree.leaves(outputs.per_example):
            raise ValueError(
                "data_parallel: evaluate's function returned a value for each example. "
                "Return means over the batch, or integer counts."
            )
        results = (training.objective.weight(batch, rows), outputs.shared)
        return jax.lax.with_sharding_constraint(results, PartitionSpec())

    return with_auto_axes(run, mesh, PartitionSpec())(params, batch, given)
