"""Hyperparameters that follow the examples or tokens seen, and not the steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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


@declare_state(
    "count_examples",
    examples="examples",
    excess="statistic",
    inner_state="inner",
    metrics=lambda state: {"examples": state.examples},
)
class CountExamplesState(NamedTuple):
    """`excess` is what rounding has added to `examples`, so that trillions still add up."""

    examples: jax.Array
    excess: jax.Array
    inner_state: Any


@dataclasses.dataclass
class _CountExamples(Wrapper):
    build: Callable[[jax.Array], Stage]

    def init(self, scope: Scope) -> CountExamplesState:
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
        added = weight - state.excess
        examples = state.examples + added
        return lambda: CountExamplesState(examples, examples - state.examples - added, pending())


@checks.checked
def count_examples(build: Callable[[jax.Array], AnyTransform]) -> Transform:
    """Set any hyperparameter by the examples or tokens seen, so that it survives a change of batch.

    `update` takes the batch's size as the keyword `weight`. `data_parallel` passes the examples, or
    the tokens if its `weight_fn` counts those. `metrics` reports the total as `examples`.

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
