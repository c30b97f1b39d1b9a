"""Moments in half the memory."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.protocol import AnyTransform, Transform
from gradtx.engine.flow import Flow
from gradtx.engine.rounding import scramble
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Foreign, Pending, Stage, as_stage, as_transform, holds


class NarrowMomentsState(NamedTuple):
    rounding_seed: jax.Array
    inner_state: Any


class _NarrowMoments(Stage):
    def __init__(self, inner: Stage) -> None:
        self._inner = inner

    def children(self) -> tuple[Stage, ...]:
        return (self._inner,)

    def init(self, scope: Scope) -> NarrowMomentsState:
        seed = jnp.zeros((), jnp.uint32)
        inner_state = self._inner.init(dataclasses.replace(scope, rounding_seed=seed))
        return NarrowMomentsState(seed, inner_state)

    def run(self, flow: Flow, scope: Scope, state: NarrowMomentsState) -> Pending:
        seed = jnp.asarray(state.rounding_seed)
        scope = dataclasses.replace(scope, rounding_seed=scramble(seed))
        pending = self._inner.run(flow, scope, state.inner_state)
        return lambda: NarrowMomentsState(seed + 1, pending())


@checks.names_errors
def narrow_moments(tx: AnyTransform) -> Transform:
    """Store the float32 moments of `tx` in bfloat16, rounded up or down at random.

    Rounded to the nearest value, a slow average such as Adam's second moment stops moving. Rounded
    at random it is right on average. Master weights and `accumulate`'s sums stay in float32.

    Examples:
        >>> gradtx.narrow_moments(gradtx.trace(0.9)).init(jnp.ones(4)).inner_state.trace.dtype.name
        'bfloat16'
    """
    inner = as_stage("tx", tx)
    checks.require(
        not holds(inner, Foreign),
        "tx holds a transform that is not gradtx's, whose moments it cannot reach. "
        "Wrap only the gradtx parts of the chain.",
    )
    return as_transform(_NarrowMoments(inner))
