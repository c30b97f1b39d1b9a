"""Multiplying by a constant, a schedule or the learning rate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import EmptyState, Scalar, ScalarOrSchedule, Schedule, Transform, checks
from gradtx.base.dtypes import as_float
from gradtx.base.numerics import increment, zero_count
from gradtx.engine import Leaf, Moments, Scope, declare_state, per_leaf


@declare_state("schedule", count="step")
class ScaleByScheduleState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]


@declare_state("schedule", last_rate="learning_rate")
class ConstantRateState(NamedTuple):
    # Not `learning_rate`, which optax.tree_get would confuse with an injected hyperparameter.
    last_rate: jax.Array


class _CountAndRate(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array


@declare_state("schedule", count="step", last_rate="learning_rate")
class ScheduledRateState(_CountAndRate, ScaleByScheduleState):  # type: ignore[misc]
    """Optax's users find a schedule's place with `isinstance(state, ScaleByScheduleState)`."""

    __slots__ = ()


def multiply(g: jax.Array, leaf: Leaf, *, factor: Scalar) -> tuple[jax.Array, Moments]:
    return factor * g, {}


def _unchanged(g: jax.Array, leaf: Leaf) -> tuple[jax.Array, Moments]:
    return g, {}


def identity() -> Transform:
    """Holds the place of an optional step, so that a chain's state is laid out as Optax's is."""
    return per_leaf(_unchanged, mask=False)


def counting(value: ScalarOrSchedule, name: str) -> dict[str, Any]:
    """The `init` and `begin` of a rule whose argument `name` is a constant or a schedule."""

    def init(leaves: Scope) -> Any:
        return ScaleByScheduleState(zero_count()) if callable(value) else EmptyState()

    def begin(state: Any) -> tuple[Any, dict[str, Any]]:
        if not callable(value):
            return state, {name: value}
        return state._replace(count=increment(state.count)), {name: as_float(value(state.count))}

    return {"init": init, "begin": begin}


@checks.checked
def scale(step_size: Scalar) -> Transform:
    """Multiply the update by `step_size`.

    Examples:
        >>> tx = gradtx.scale(-2.0)
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        -6.0
    """
    return per_leaf(
        multiply, constants={"factor": checks.broadcast("step_size", step_size, checks.finite)}
    )


@checks.checked
def scale_by_schedule(step_size_fn: Schedule) -> Transform:
    """Multiply the update by `step_size_fn(t)`, with `t` counted from 0.

    Examples:
        >>> tx = gradtx.scale_by_schedule(gradtx.linear_schedule(2.0, 0.0, 10))
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        6.0
    """
    return per_leaf(multiply, **counting(step_size_fn, "factor"))


@checks.checked
def scale_by_learning_rate(
    learning_rate: checks.Rate | None = None, *, flip_sign: bool = True
) -> Transform:
    """Multiply the update by `−η`, and keep `η` for `metrics`.

    Args:
        learning_rate: `η`, or a schedule for it. An array broadcasts against each leaf. With
            None the update passes unchanged.
        flip_sign: If False, multiply by `+η`.

    Examples:
        >>> tx = gradtx.scale_by_learning_rate(0.5)
        >>> updates, state = tx.update(3.0, tx.init(0.0))
        >>> float(updates), float(gradtx.metrics(state)["learning_rate"])
        (-1.5, 0.5)
    """
    if learning_rate is None:
        return identity()
    rate = learning_rate
    sign = -1 if flip_sign else 1
    name = checks.caller()

    def init(leaves: Scope) -> ConstantRateState | ScheduledRateState:
        if not callable(rate):
            return ConstantRateState(_reported(rate))
        return ScheduledRateState(zero_count(), first_rate(name, rate))

    def begin(state: Any) -> tuple[Any, dict[str, Any]]:
        if not callable(rate):
            return ConstantRateState(_reported(rate)), {"factor": sign * rate}
        # Built anew, since Optax's users set the step with a bare `ScaleByScheduleState`.
        now = as_float(rate(state.count))
        return ScheduledRateState(increment(state.count), _reported(now)), {"factor": sign * now}

    return per_leaf(multiply, init=init, begin=begin)


def first_rate(name: str, rate: ScalarOrSchedule) -> jax.Array:
    """The learning rate at step 0, which is as much of a schedule as can be checked."""
    first = _reported(rate(zero_count()) if callable(rate) else rate)
    if not (checks.is_traced(first) or jnp.all((first >= 0) & (first < jnp.inf))):
        raise ValueError(
            f"{name}: learning_rate gives {first} at step 0. "
            "It must give finite numbers, 0 or more: the optimizer adds the minus sign."
        )
    return first


def _reported(rate: Scalar) -> jax.Array:
    # A copy: a state that held the caller's own array could not be donated beside it.
    return jnp.array(rate, jnp.float32)
