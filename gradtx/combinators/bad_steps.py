"""Leaving out steps whose gradient would do lasting harm."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import AnyTransform, Scalar, Transform, checks
from gradtx.base.numerics import increment, zero_count
from gradtx.combinators.conditional import run_if
from gradtx.combinators.example_count import count_skipped
from gradtx.engine import Flow, Pending, Scope, Wrapper, as_stage, as_transform, declare_state
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import as_varying

# The typical norm is an average over about this many steps, and no spike is judged before them.
_MEMORY = 10


@declare_state(
    "skip_nonfinite",
    skipped="statistic",
    skipped_in_a_row="statistic",
    finite_steps="statistic",
    typical_norm="statistic",
    metrics=lambda state: {"skipped": state.skipped, "skipped_in_a_row": state.skipped_in_a_row},
    has_updated=lambda old, new: new.skipped_in_a_row == 0,
)
class SkipCountState(NamedTuple):
    """`typical_norm` is a moving average of the `finite_steps` finite norms so far."""

    skipped: jax.Array
    skipped_in_a_row: jax.Array
    finite_steps: jax.Array
    typical_norm: jax.Array


@declare_state("skip_nonfinite", skips="inner", inner_state="inner")
class SkipState(NamedTuple):
    skips: SkipCountState
    inner_state: Any


def no_skips() -> SkipCountState:
    return SkipCountState(zero_count(), zero_count(), zero_count(), jnp.zeros((), jnp.float32))


def _spike_factor(name: str, value: Any) -> Scalar:
    checks.require(checks.positive(name, value) > 1, f"{name} must be above 1, not {value}.")
    return value


type SpikeFactor = Annotated[Scalar, _spike_factor]


def judge(
    skips: SkipCountState, norm: jax.Array, spike_factor: Scalar | None
) -> tuple[jax.Array, SkipCountState]:
    """Whether to take a step with this gradient norm, and the counts after that decision."""
    good = finite = jnp.isfinite(norm)
    norm = jnp.minimum(norm, float(jnp.finfo(jnp.float32).max)).astype(jnp.float32)
    if spike_factor is not None:
        known = (skips.finite_steps >= _MEMORY) & (skips.typical_norm > 0)
        ceiling = jnp.asarray(spike_factor, jnp.float32) * skips.typical_norm
        good &= ~known | (norm <= ceiling)
        # A spike still raises the average a little, so that a lasting rise is soon accepted.
        norm = jnp.where(good, norm, ceiling)
    steps = jnp.where(finite, increment(skips.finite_steps), skips.finite_steps)
    share = 1 / jnp.clip(steps, 1, _MEMORY).astype(jnp.float32)
    return good, SkipCountState(
        skipped=jnp.where(good, skips.skipped, increment(skips.skipped)),
        skipped_in_a_row=jnp.where(good, 0, increment(skips.skipped_in_a_row)),
        finite_steps=steps,
        typical_norm=skips.typical_norm + jnp.where(finite, share * (norm - skips.typical_norm), 0),
    )


@dataclasses.dataclass
class _SkipNonfinite(Wrapper):
    spike_factor: Scalar | None

    def init(self, scope: Scope) -> SkipState:
        return SkipState(no_skips(), self.inner.init(scope))

    def run(self, flow: Flow, scope: Scope, state: SkipState) -> Pending:
        grads = flow.values(scope)
        if "weight" in flow.keywords:
            # A call with only padding has the gradient 0/0. It is not bad, and `accumulate` inside
            # must still count it, or its windows would slip.
            empty = jnp.asarray(flow.keywords["weight"]) == 0
            grads = {index: jnp.where(empty, 0, grad) for index, grad in grads.items()}
        trained = self.trained(scope)
        judged = [grads[index] for index in trained.active]
        norm = norm_of_leaves(judged, trained.mesh_axes(), may_overflow=True)
        if mapped := jax.sharding.get_abstract_mesh().manual_axes:
            # Devices may hold different shards of the gradient, and must all decide alike.
            norm = jax.lax.stop_gradient(jnp.where(jnp.isnan(norm), jnp.inf, norm))
            norm = jax.lax.pmax(as_varying(norm, mapped), mapped)
        good, skips = judge(state.skips, norm, self.spike_factor)

        def fork() -> Flow:
            # After a select, a NaN in the unused update would still reach a derivative of the step.
            return flow.fork({index: jnp.where(good, grad, 0) for index, grad in grads.items()})

        inner = run_if(good, self.inner, flow, scope, state.inner_state, fork, is_mostly_due=True)
        if (weight := flow.weight("skip_nonfinite")) is not None:
            inner = count_skipped(inner, jnp.where(good, 0, weight))
        return lambda: SkipState(skips, inner)


@checks.checked
def skip_nonfinite(tx: AnyTransform, *, spike_factor: SpikeFactor | None = None) -> Transform:
    """Skip each step whose gradient is NaN, infinite or too large to square.

    A skipped step gives zero updates and leaves the state of `tx` as it was, however many come in
    a row. `metrics` reports `skipped` and `skipped_in_a_row`. Inside `pmap` or `shard_map`,
    all devices skip if one does. `data_parallel` does this by itself.

    Args:
        tx: Any transform.
        spike_factor: If given, also skip a step whose gradient norm is more than this many times
            the average of the last ten or so. A lasting rise is accepted after a few steps.

    Examples:
        >>> tx = gradtx.skip_nonfinite(gradtx.adam(0.1))
        >>> updates, state = tx.update(jnp.nan, tx.init(0.0))
        >>> float(updates), int(gradtx.metrics(state)["skipped"])
        (0.0, 1)
    """
    return as_transform(_SkipNonfinite(as_stage("tx", tx), spike_factor))
