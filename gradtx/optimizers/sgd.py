"""Gradient descent, and momentum as a decaying sum or as a moving average."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.dtypes import as_float
from gradtx.base.numerics import debias_factor, increment, zero_count
from gradtx.base.protocol import PyTree, Scalar, ScalarOrSchedule, Transform
from gradtx.combinators.chain import chain
from gradtx.engine import Leaf, Moments, Scope, declare_state, per_leaf
from gradtx.optimizers.learning_rate import descend, identity
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree import AxesByGlob, Choice

MOMENTUM = "momentum"


@declare_state(MOMENTUM, trace="moment")
class TraceState(NamedTuple):
    trace: PyTree


@declare_state(MOMENTUM, count="count", trace="moment")
class DampenedTraceState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    trace: PyTree


@declare_state("ema", count="count", ema="moment")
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
            constants=constants,
        )
    dampening = checks.fraction("dampening", dampening)

    def init(leaves: Scope) -> DampenedTraceState:
        return DampenedTraceState(zero_count(), leaves.full(0, dtype))

    def begin(state: DampenedTraceState) -> tuple[DampenedTraceState, dict[str, Any]]:
        intake = jnp.where((state.count == 0) | (decay == 0), 1, 1 - as_float(dampening))
        return state._replace(count=increment(state.count)), {"intake": intake}

    return per_leaf(heavy_ball, init=init, begin=begin, constants=constants)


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
        constants={"decay": decay},
    )


def optional_momentum(momentum: Scalar | None, *args: Any, **kwargs: Any) -> Transform:
    if momentum is None:
        return identity()
    return trace(checks.fraction("momentum", momentum), *args, **kwargs)


@checks.names_errors
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: Scalar | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Stochastic gradient descent: `d = g + λw`, `b ← βb + d`, `w ← w − ηb`.

    Args:
        learning_rate: `η`, or a schedule for it.
        momentum: `β`. With None there is no buffer, and `w ← w − ηd`.
        nesterov: Whether `w ← w − η(d + βb)` instead.
        accumulator_dtype: How to store `b`; by default in at least float32.
        dampening: As in PyTorch: after the first step, `b ← βb + (1 − dampening)d`.
        weight_decay: `λ`, as in PyTorch: it passes through the momentum.
        exclude: Leaves not to decay.
        stacked: The leaves whose leading axis counts layers, for `gradtx.vectors`.
        axes: `Axes` by glob, for the same.

    Examples:
        >>> tx = gradtx.sgd(0.25, momentum=0.9)
        >>> float(tx.update(2.0, tx.init(0.0))[0])
        -0.5
    """
    checks.require(
        exclude is None or weight_decay is not None,
        "exclude only spares leaves from weight_decay, which is not set. "
        "To stop leaves from training, chain gradtx.freeze.",
    )
    dampening = None if dampening is None else checks.fraction("dampening", dampening)
    decay = []
    if weight_decay is not None:
        decay = [add_decayed_weights(weight_decay, exclude=exclude, stacked=stacked, axes=axes)]
    return chain(
        *decay,
        optional_momentum(momentum, nesterov, accumulator_dtype, dampening=dampening),
        descend(learning_rate),
        keep_master_weights(),
    )
