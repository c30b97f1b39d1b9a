"""Gradient accumulation for loops that feed one microbatch a call."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import AnyTransform, PyTree, Transform, checks
from gradtx.base.numerics import increment, weighted, zero_count
from gradtx.combinators.conditional import run_if
from gradtx.engine import Flow, Pending, Scope, Wrapper, as_stage, as_transform, declare_state
from gradtx.engine.rule import moments_at
from gradtx.engine.storage import MomentTree


@declare_state(
    "accumulate",
    mini_step="progress",
    gradient_step="progress",
    total_weight="progress",
    grad_sum="moment",
    inner_state="inner",
    has_updated=lambda old, new: new.gradient_step != old.gradient_step,
)
class AccumulateState(NamedTuple):
    """`mini_step` counts the calls of this window, and `gradient_step` the finished windows."""

    mini_step: jax.Array
    gradient_step: jax.Array
    total_weight: jax.Array
    grad_sum: PyTree
    inner_state: Any


@dataclasses.dataclass
class _Accumulate(Wrapper):
    every: Any

    def init(self, scope: Scope) -> AccumulateState:
        sums, no_weight = scope.map(jnp.zeros_like), jnp.zeros((), jnp.float32)
        return AccumulateState(zero_count(), zero_count(), no_weight, sums, self.inner.init(scope))

    def run(self, flow: Flow, scope: Scope, state: AccumulateState) -> Pending:
        given = flow.weight("accumulate")
        weight = jnp.ones((), jnp.float32) if given is None else given
        every = self.every(state.gradient_step) if callable(self.every) else self.every
        full = state.mini_step + 1 >= jnp.asarray(every, jnp.int32)
        total_weight = state.total_weight + weight
        stored = MomentTree(state.grad_sum)
        sums = {
            index: _add(moments_at("accumulate", flow, index, {"sum": stored})["sum"], grad, weight)
            for index, grad in flow.values(scope).items()
        }

        def window() -> Flow:
            means = flow.fork({i: s / total_weight.astype(s.dtype) for i, s in sums.items()})
            means.keywords.pop("noise", None)  # it is the last call's, and not the window's
            if given is not None:
                means.keywords["weight"] = total_weight
            return means

        due = full & (total_weight != 0)
        inner_state = run_if(due, self.inner, flow, scope, state.inner_state, window)
        # Cleared by choice and not by multiplying, so that a NaN cannot outlive its window.
        cleared = {scope.tree.keys[i]: jnp.where(full, 0, total) for i, total in sums.items()}
        return lambda: AccumulateState(
            mini_step=jnp.where(full, 0, state.mini_step + 1),
            gradient_step=jnp.where(due, increment(state.gradient_step), state.gradient_step),
            total_weight=jnp.where(full, 0, total_weight),
            grad_sum=stored.replace(cleared),
            inner_state=inner_state,
        )


@jax.jit
def _add(total: jax.Array, grad: jax.Array, weight: jax.Array) -> jax.Array:
    return total + weighted(grad, weight).astype(total.dtype)


@checks.checked
def accumulate(tx: AnyTransform, every: int | Callable[[jax.Array], Any]) -> Transform:
    """Run `tx` once in `every` calls, on the mean of their gradients. Other calls update nothing.

    Schedules inside `tx` count real updates. If the calls differ in size, pass each one's examples
    or tokens as `update(..., weight=n)`; a call of weight 0 adds nothing. Where the whole batch is
    at hand, `value_and_grad(microbatches=...)` is faster: it reduces over devices only once.

    Args:
        tx: Any transform.
        every: The calls in a window, or a function of the number of updates so far.

    Examples:
        >>> tx = gradtx.accumulate(gradtx.sgd(1.0), every=2)
        >>> first, state = tx.update(4.0, tx.init(0.0), weight=1)
        >>> second, state = tx.update(0.0, state, weight=3)
        >>> float(first), float(second)
        (0.0, -1.0)
    """
    if not callable(every) and not checks.is_traced(every):
        every = checks.count("every", every)
    return as_transform(_Accumulate(as_stage("tx", tx), every))
