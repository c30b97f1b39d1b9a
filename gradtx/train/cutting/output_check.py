"""Trying on real examples the auxiliary outputs whose trace leaves a doubt.

With `u` and `v` two sets of examples, the parts `(u,u)` and `(v,v)` hold the same examples as
`(u,v)` twice, and no shape differs. The parts `u` and `u` hold those of `(u,u)`.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key, widen
from gradtx.base.numerics import divide_or
from gradtx.data import batch_size_of
from gradtx.train.cutting.combining import Combining
from gradtx.train.cutting.trace_check import refuse_output
from gradtx.train.cutting.trials import runs_on, steady, taken, tolerance_of
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.outputs import combine

# At two sizes, rounding differs and may flip a choice. A sum and a mean are further apart.
_ACROSS_SIZES = 0.25


def misjudged(
    objective: Objective, inputs: Inputs, part: PyTree, plan: Combining
) -> dict[str, jax.Array]:
    """For each doubt, whether the examples bear it out."""
    size = batch_size_of(objective.caller, part) // 2
    if not (any(plan.trials) and size):
        return {}
    objective = steady(plan.exposing(objective))
    u, v = np.arange(2 * size).reshape(size, 2).T

    def measured(examples: Any) -> tuple[list[Any], Any]:
        batch = taken(part, examples)
        leaves = jax.tree.leaves(objective(inputs, batch)[2])
        return list(map(jnp.asarray, leaves)), objective.weights(inputs, batch)

    rows = np.array([[u, u], [v, v], [u, v]]).reshape(3, -1)
    tolerance = tolerance_of(jax.make_jaxpr(measured)(rows[0]), 32)
    values, weights = jax.lax.map(measured, rows)
    halves = measured(u)[0] if runs_on(objective, inputs, taken(part, u)) else None

    def combined(index: int, stacked: jax.Array, chosen: list[int]) -> jax.Array:
        own = {name: weight[np.array(chosen)] for name, weight in weights.items()}
        shares = {name: divide_or(0, weight, weight.sum()) for name, weight in own.items()}
        whole = divide_or(0, total(own), total(own).sum())
        how = [plan.reductions[index]]
        return combine(stacked, whole, (), how, term_shares=shares, saturate=False)

    def is_wrong(index: int) -> jax.Array:
        each, half = values[index], None if halves is None else halves[index]
        if half is not None and half.shape != each.shape[1:]:  # an entry for each example
            apart = jnp.concatenate([each[0, size:], each[1, :size]])
            return _differ(apart, each[2], tolerance) | _differ(half, each[0, :size], _ACROSS_SIZES)
        mixed = combined(index, jnp.stack([each[2], each[2]]), [2, 2])
        differ = _differ(combined(index, each[:2], [0, 1]), mixed, tolerance)
        if half is None:
            return differ
        twice = combined(index, jnp.stack([half, half]), [0, 0])
        return differ | (_differ(twice, each[0], _ACROSS_SIZES) & (total(weights)[0] > 0))

    found: dict[str, jax.Array] = {}
    for index, doubt in enumerate(plan.trials):
        if doubt and not is_key(values[index]):
            found[doubt] = is_wrong(index) | found.get(doubt, False)
    return found


def _differ(a: jax.Array, b: jax.Array, tolerance: float) -> jax.Array:
    a, b = widen(a), widen(b)
    return (jnp.abs(a - b) > tolerance * jnp.maximum(jnp.abs(a), jnp.abs(b)).max() + 1e-5).any()


def refuse_misjudged(caller: str, found: Mapping[str, Any], option: str) -> None:
    for doubt, is_wrong in found.items():
        if is_wrong:
            refuse_output(caller, doubt, option)
