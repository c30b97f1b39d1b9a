"""Momentum, as a decaying sum or as a moving average."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.dtypes import as_float
from gradtx.base.numerics import debias_factor, increment, zero_count
from gradtx.base.protocol import PyTree, Scalar, Transform
from gradtx.engine.leaf import Leaf, Moments
from gradtx.engine.rule import per_leaf
from gradtx.engine.scope import Scope


class TraceState(NamedTuple):
    trace: PyTree


class DampenedTraceState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    trace: PyTree


class EmaState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    ema: PyTree


def heavy_ball(
    g: jax.Array, leaf: Leaf, *, trace: jax.Array, decay: Scalar, nesterov: bool, intake: Scalar = 1
) -> tuple[jax.Array, Moments]:
    trace = decay * trace + intake * g
    return g + decay * trace if nesterov else trace, {"trace": trace}


@checks.names_errors
def trace(
    decay: Scalar,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: Scalar | None = None,
) -> Transform:
    """Heavy-ball momentum: `b ← βb + g`, and the update is `b`.

    Args:
        decay: `β`.
        nesterov: Whether the update is `g + βb` instead.
        accumulator_dtype: How to store `b`; by default in at least float32.
        dampening: As in PyTorch: after the first step, `b ← βb + (1 − dampening)g`.

    Examples:
        >>> tx = gradtx.trace(0.5)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> float(tx.update(1.0, state)[0])
        1.5
    """
    decay = checks.fraction("decay", decay)
    dtype = checks.storage_dtype("accumulator_dtype", accumulator_dtype)
    constants = {"decay": decay, "nesterov": checks.flag("nesterov", nesterov)}
    if dampening is None:
        return per_leaf(
            heavy_ball,
            init=lambda leaves: TraceState(leaves.full(0, dtype)),
            moments=["trace"],
            constants=constants,
        )
    dampening = checks.fraction("dampening", dampening)

    def init(leaves: Scope) -> DampenedTraceState:
        return DampenedTraceState(zero_count(), leaves.full(0, dtype))

    def begin(state: DampenedTraceState) -> tuple[DampenedTraceState, dict[str, Any]]:
        intake = jnp.where((state.count == 0) | (decay == 0), 1, 1 - as_float(dampening))
        return state._replace(count=increment(state.count)), {"intake": intake}

    return per_leaf(heavy_ball, init=init, begin=begin, moments=["trace"], constants=constants)


def _moving_average(
    g: jax.Array, leaf: Leaf, *, ema: jax.Array, decay: Scalar, debias: Scalar
) -> tuple[jax.Array, Moments]:
    ema = decay * ema + (1 - decay) * g
    return debias * ema, {"ema": ema}


@checks.names_errors
def ema(decay: Scalar, debias: bool = True, accumulator_dtype: Any = None) -> Transform:
    """Averaged momentum: `v ← βv + (1 − β)g`, and the update is `v`.

    Args:
        decay: `β`.
        debias: Whether to divide the update by `1 − βᵗ`.
        accumulator_dtype: How to store `v`; by default in at least float32.

    Examples:
        >>> tx = gradtx.ema(0.75, debias=False)
        >>> float(tx.update(1.0, tx.init(0.0))[0])
        0.25
    """
    decay, debias = checks.decay("decay", decay), checks.flag("debias", debias)
    dtype = checks.storage_dtype("accumulator_dtype", accumulator_dtype)

    def begin(state: EmaState) -> tuple[EmaState, dict[str, Any]]:
        count = increment(state.count)
        return state._replace(count=count), {"debias": debias_factor(decay, count) if debias else 1}

    return per_leaf(
        _moving_average,
        init=lambda leaves: EmaState(zero_count(), leaves.full(0, dtype)),
        begin=begin,
        moments=["ema"],
        constants={"decay": decay},
    )
