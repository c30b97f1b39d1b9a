"""Microbatches inside a loss, for a loop of one's own that differentiates it with plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import typed_like, widen
from gradtx.data import batch_size_of
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.split import Split
from gradtx.jaxprs.zones import Knowledge
from gradtx.train.gradient import explaining
from gradtx.train.loop import Loop
from gradtx.train.objective import Inputs, Objective
from gradtx.train.stages import Stages
from gradtx.train.tracing import IS_SPLIT, Traces
from gradtx.train.trained import trained_leaves, with_trained_leaves

# Microbatch `m` of `M` has the examples `m`, `m + M`, ..., so each device keeps its own.
_ROWS = Join("rows")


@checks.checked
def microbatched(
    fn: Callable[..., PyTree], microbatches: checks.Count, *, per_microbatch: bool = False
) -> Callable[..., PyTree]:
    """`fn`, run on one microbatch at a time, in the forward and in the backward pass.

    The result and its gradient are those of `fn` on the whole batch, random draws included. It
    holds one microbatch's activations at a time, and pays with a second forward pass. Use it where
    you differentiate with plain JAX. `data_parallel` and `value_and_grad` need only `microbatches`.
    If those have microbatches of their own, and in `dp.evaluate`, this splits no further.

    Args:
        fn: `fn(params, batch, **keywords)` returns a tree of arrays. Keywords are passed whole.
        microbatches: Into how many parts at least to cut the batch. If that number does not divide
            it, the next one that does is taken.
        per_microbatch: Whether you mean `fn` of each microbatch, as with BatchNorm. Its results
            must then have an entry for each example, and a `key` is varied for each microbatch.

    Examples:
        >>> embed = gradtx.microbatched(lambda w, x: w * x, 2)
        >>> embed(2.0, jnp.arange(4.0)).tolist()
        [0.0, 2.0, 4.0, 6.0]
    """

    def run(params: PyTree, batch: PyTree, **keywords: Any) -> PyTree:
        stored = trained_leaves(params)
        # The loop sums the gradient in the dtype of the arrays that it closes over.
        wide = [widen(leaf) for leaf in stored]

        def call(weights: list[Any], batch: PyTree, **changed: Any) -> PyTree:
            own = with_trained_leaves(params, typed_like(stored, weights))
            return fn(own, batch, **keywords | changed)

        if per_microbatch:
            return _on_each(functools.partial(call, wide), batch, microbatches, keywords.get("key"))
        with explaining("microbatched", "per_microbatch"):
            return _exact(call, wide, batch, microbatches)

    return run


def _exact(call: Callable[..., PyTree], weights: list[Any], batch: PyTree, least: int) -> PyTree:
    size = batch_size_of("microbatched", batch)
    count = next((count for count in range(least, size) if size % count == 0), size)
    if count == 1 or IS_SPLIT.get():
        return jax.checkpoint(call)(weights, batch)
    objective = Objective(caller="microbatched", loss_fn=call, microbatches=count)
    traces = Traces(
        objective, functools.partial(objective.call, call), Inputs(weights), batch, is_split=True
    )
    traces.at(size)  # so that an error in the function is raised as it is
    comparison = traces.compared(size, size // count, 1)
    # The caller may differentiate by the batch too, or by any array that `fn` closes over.
    given = [x for x in comparison.graph.values if isinstance(x.constant, jax.core.Tracer)]
    zones = traces.zones(comparison, Knowledge.BATCH, varied=comparison.graph.inputs + given)
    losses = zones.graph.outputs
    split = Split(zones, functools.partial(traces.at_other_size, size // count), losses=losses)
    stages = Stages(Loop(objective), split, Inputs(weights), batch)
    totals = stages.forward(range(len(split.crossings)), jax.checkpoint)
    return traces.structure.unflatten(split.finish(split.tail, stages.arrays, [*totals.values()]))


def _on_each(call: Callable[..., PyTree], batch: PyTree, count: int, key: Any) -> PyTree:
    examples = batch_size_of("microbatched", batch)
    size = examples + -examples % count
    if size > examples:  # as an evaluation's last batch is; repeats are safer than zeros
        batch = jax.tree.map(lambda x: jnp.asarray(x)[jnp.arange(size) % examples], batch)

    @jax.checkpoint
    def part(numbered: tuple[jax.Array, PyTree]) -> PyTree:
        number, own = numbered
        outputs = call(own) if key is None else call(own, key=jax.random.fold_in(key, number))
        for path, leaf in jax.tree.leaves_with_path(outputs):
            if jnp.shape(leaf)[:1] != (size // count,):
                raise ValueError(
                    f"microbatched: the output{jax.tree_util.keystr(path)} has shape "
                    f"{jnp.shape(leaf)}, and not an entry for each of a microbatch's "
                    f"{size // count} examples. Return a value for each example, and take means "
                    "and sums outside the function."
                )
        return outputs

    parts = jax.tree.map(lambda x: _ROWS.spread(x, count), batch)
    outputs = jax.lax.map(part, (jnp.arange(count), parts))
    return jax.tree.map(lambda x: _ROWS.joined(x)[:examples], outputs)
