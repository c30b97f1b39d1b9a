"""Hyperparameters that follow the examples or tokens seen, and not the steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import AnyTransform, Transform, checks
from gradtx.engine import (
    Flow,
    Pending,
    Scope,
    Stage,
    Wrapper,
    as_stage,
    as_transform,
    declare_state,
)
from gradtx.precision.optax_wrappers import is_inside_multi_steps


def _exact_count(state: "CountExamplesState") -> dict[str, Any]:
    if checks.is_traced(state.examples):
        return {"examples": state.examples}
    return {"examples": np.asarray(state.examples, float) - np.asarray(state.excess, float)}


@declare_state(
    "count_examples",
    examples="examples",
    excess="statistic",
    inner_state="inner",
    metrics=_exact_count,
)
class CountExamplesState(NamedTuple):
    """`excess` is what rounding has added to `examples`, so that trillions still add up."""

    examples: jax.Array
    excess: jax.Array
    inner_state: Any

    def plus(self, weight: jax.Array) -> "CountExamplesState":
        added = weight - self.excess
        # Without the barrier, the compiler may cancel the rounding error that is being measured.
        examples = jax.lax.optimization_barrier(self.examples + added)
        return self._replace(examples=examples, excess=examples - self.examples - added)


def count_skipped(opt_state: Any, weight: jax.Array) -> Any:
    """`opt_state` after a skipped step, whose examples were used up all the same."""

    def add(node: Any) -> Any:
        if not isinstance(node, CountExamplesState):
            return node
        usable = jnp.where(jnp.isfinite(weight), weight, 0).astype(jnp.float32)
        return node.plus(usable)._replace(inner_state=count_skipped(node.inner_state, weight))

    return jax.tree.map(add, opt_state, is_leaf=lambda node: isinstance(node, CountExamplesState))


@dataclasses.dataclass
class _CountExamples(Wrapper):
    build: Callable[[jax.Array], Stage]

    def init(self, scope: Scope) -> CountExamplesState:
        if is_inside_multi_steps():
            raise ValueError(
                "count_examples: optax.MultiSteps would show it only the last batch of each "
                "window. Use gradtx.accumulate, which adds up their weights."
            )
        zeros = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)
        return CountExamplesState(*zeros, self.inner.init(scope))

    def run(self, flow: Flow, scope: Scope, state: CountExamplesState) -> Pending:
        weight = flow.weight("count_examples")
        if weight is None:
            raise TypeError(
                "count_examples: needs the size of each batch. Call update(..., weight=n) with "
                "its examples or tokens over all devices, as data_parallel does."
            )
        pending = self.build(state.examples).run(flow, scope, state.inner_state)
        return lambda: state.plus(weight)._replace(inner_state=pending())


@checks.checked
def count_examples(build: Callable[[jax.Array], AnyTransform]) -> Transform:
    """Set any hyperparameter by the examples or tokens seen, so that it survives a change of batch.

    `update` takes the batch's size as the keyword `weight`. `data_parallel` passes the examples, or
    the tokens if its `weight_fn` counts those. `metrics` reports the total as `examples`.
    Skipped steps count too, and outside `jit` the total is exact, so the data can resume from it.

    Args:
        build: `build(seen)` returns the transform, gradtx's or Optax's, for the step that follows
            `seen` examples. `seen` is a float32 scalar, traced under `jit`.

    Examples:
        >>> rate = gradtx.linear_schedule(1.0, 0.0, transition_steps=1000)
        >>> tx = gradtx.count_examples(lambda seen: gradtx.sgd(rate(seen)))
        >>> _, state = tx.update(1.0, tx.init(0.0), weight=250)
        >>> float(tx.update(1.0, state, weight=500)[0])
        -0.75
    """

    def stage_at(examples: jax.Array) -> Stage:
        return as_stage("the result of build", build(examples))

    return as_transform(_CountExamples(stage_at(jnp.zeros((), jnp.float32)), stage_at))
