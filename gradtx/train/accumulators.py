"""Adding up the microbatches' gradients, with no second whole gradient beside the sum.

A scanned layer's gradient is added inside the backward pass, as `jaxprs/stacks.py` explains. Any
other leaf's is added after it, and the compiler moves that addition to where the gradient is made.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable, typed_like, wide_dtype, widen
from gradtx.base.numerics import abs_square
from gradtx.engine.storage import Place
from gradtx.jaxprs.interpreter import traced
from gradtx.jaxprs.stacks import Layer, Stacks
from gradtx.precision.rounding import narrowed_at_random, scramble
from gradtx.train.objective import Inputs, Objective
from gradtx.train.trained import overwritten_leaves, trained_leaves, with_trained_leaves
from gradtx.tree.shards import Split, spec_of, varying_like

# After n stochastic roundings to bfloat16, a sum is off by at most about 0.17% × √n of its norm.
MOST_ROUNDINGS = 128


def sum_dtype(weight: Any, may_be_narrow: bool, additions: int) -> np.dtype:
    """The dtype in which a weight's gradient is summed."""
    wide = wide_dtype(weight)
    is_narrow = may_be_narrow and additions <= MOST_ROUNDINGS and wide == jnp.float32
    return np.dtype(jnp.bfloat16 if is_narrow else wide)


class Part(NamedTuple):
    """What a microbatch gives: results that have a cotangent, others, and the next model state."""

    live: list[Any]
    others: PyTree
    model_state: PyTree


class Microbatch(NamedTuple):
    """One microbatch's arrays.

    Attributes:
        number: Its place among those of all devices.
        cotangents: Those of its live results, or None for a forward pass.
        is_empty: Whether its weight is 0. It then adds no NaN, and leaves the model state alone.
    """

    row: PyTree
    number: jax.Array
    cotangents: list[Any] | None
    is_empty: jax.Array | None


class Accumulators:
    """The sums of the gradients of `part(inputs, (shared, row))`, by the leaves' numbers.

    Args:
        row: Any microbatch's row, for its types.
        splits: How each leaf's sum is split, or None to leave that to the compiler.
    """

    def __init__(
        self,
        objective: Objective,
        part: Callable[[Inputs, PyTree], Part],
        inputs: Inputs,
        shared: PyTree,
        row: PyTree,
        splits: Sequence[Split] | None,
    ) -> None:
        self._objective, self._part, self._shared, self._splits = objective, part, shared, splits
        self._weights, self._overwritten = (
            trained_leaves(inputs.params),
            overwritten_leaves(inputs.params),
        )
        self._summed = sorted(
            {*range(len(self._weights))} - objective.frozen - {*self._overwritten}
        )
        self._additions: dict[int, int] = {}
        self._stacks = None
        if objective.microbatches > 1:
            graph, self._structure = traced(part, inputs, (shared, row))
            params = zip(jax.tree.leaves(inputs.params), graph.inputs, strict=False)
            values = [value for leaf, value in params if is_trainable(leaf)]
            live = self._structure.unflatten(graph.outputs).live
            self._stacks = Stacks(graph, live, {leaf: values[leaf] for leaf in self._summed})
            # The noise needs the square of a sum, which the squares of its terms do not give.
            most = 1 if objective.measures_noise else np.inf
            self._additions = {leaf: n for leaf, n in self._stacks.additions.items() if n <= most}

    def zeros(self) -> dict[int, jax.Array]:
        """The first sums. One microbatch needs none."""
        zeros = {}
        for leaf in self._summed if self._stacks else ():
            additions = self._objective.microbatches * self._additions.get(leaf, 1)
            dtype = sum_dtype(self._weights[leaf], leaf in self._objective.narrow, additions)
            zeros[leaf] = self._placed(leaf, jnp.zeros_like(self._weights[leaf], dtype))
        return zeros

    def add(
        self, totals: dict[int, jax.Array], inputs: Inputs, batch: Microbatch
    ) -> tuple[dict[int, jax.Array], Part, dict[int, jax.Array], list[jax.Array]]:
        """The new sums, the results, an array with each gradient's norm, and overwritten leaves."""
        whole = [i for i in self._summed if i not in self._additions] + self._overwritten
        seed = scramble(
            scramble(jnp.uint32(self._objective.seed)) + batch.number.astype(jnp.uint32)
        )
        given = seed, batch.is_empty

        def run(chosen: dict[int, Any], sinks: dict[int, Any]) -> tuple[Any, Part]:
            weights = [chosen.get(leaf, weight) for leaf, weight in enumerate(self._weights)]
            own = inputs._replace(params=with_trained_leaves(inputs.params, weights))
            if self._stacks is None:
                result = self._part(own, (self._shared, batch.row))
            else:
                arrays = jax.tree.leaves((own, self._shared, batch.row))
                outputs, sinks = self._stacks.run(arrays, sinks, self._add_layer, given)
                result = self._structure.unflatten(outputs)
            return (result.live, sinks), result

        stacked = {i: (totals[i], self._no_square(totals[i])) for i in self._additions}
        chosen, sinks = {i: self._weights[i] for i in whole}, jax.tree.map(jnp.zeros_like, stacked)
        (live, _), back, result = jax.vjp(run, chosen, sinks, has_aux=True)
        pairs = zip(typed_like(live, batch.cotangents), live, strict=True)
        grads, stacked = back(([varying_like(x, jax.typeof(y)) for x, y in pairs], stacked))
        new_values = [widen(grads.pop(leaf)) for leaf in self._overwritten]
        grads = {i: _cleaned(self._placed(i, grad), batch.is_empty) for i, grad in grads.items()}
        new = {i: _sum(totals[i], g, scramble(seed + i)) if totals else g for i, g in grads.items()}
        new |= {leaf: total for leaf, (total, _) in stacked.items()}
        grads |= {i: jnp.sqrt(square) for i, (_, square) in stacked.items() if square is not None}
        return {i: self._placed(i, x) for i, x in new.items()}, result, grads, new_values

    def _no_square(self, total: jax.Array) -> jax.Array | None:
        zero = jnp.zeros((), wide_dtype(total)).real
        return varying_like(zero, jax.typeof(total)) if self._objective.measures_noise else None

    def _add_layer(
        self, layer: Layer, sink: Any, grad: jax.Array, indices: list[jax.Array], given: Any
    ) -> Any:
        (total, square), (seed, is_empty), (axis, *others) = sink, given, layer.order
        grad = jnp.expand_dims(grad.transpose(np.argsort(others)), axis)
        grad = _cleaned(self._placed(layer.leaf, grad, without=axis), is_empty)
        for number in (len(self._weights) + layer.number, *indices):
            seed = scramble(seed + jnp.uint32(number))
        old = jax.lax.dynamic_slice_in_dim(total, indices[-1], 1, axis)
        total = jax.lax.dynamic_update_slice_in_dim(total, _sum(old, grad, seed), indices[-1], axis)
        square = None if square is None else square + abs_square(grad).sum().astype(square.dtype)
        return self._placed(layer.leaf, total), square

    def _placed(self, leaf: int, array: jax.Array, without: int | None = None) -> jax.Array:
        # Inside a `shard_map` over all axes, there is nothing left to constrain.
        if self._splits is None or not jax.sharding.get_abstract_mesh().auto_axes:
            return array
        split = tuple(() if a == without else own for a, own in enumerate(self._splits[leaf]))
        return jax.lax.with_sharding_constraint(array, spec_of(split))


def _cleaned(grad: jax.Array, is_empty: jax.Array | None) -> jax.Array:
    """The mean over no tokens is 0/0, and zero times its gradient is still NaN."""
    grad = widen(grad)
    return grad if is_empty is None else jnp.where(is_empty & ~jnp.isfinite(grad), 0, grad)


def _sum(total: jax.Array, grad: jax.Array, seed: jax.Array) -> jax.Array:
    wide = widen(total) + grad.astype(wide_dtype(total))
    return narrowed_at_random(wide, total.dtype, Place.whole(wide.shape), seed)
