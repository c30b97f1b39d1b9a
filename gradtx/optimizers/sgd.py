"""Gradient descent and momentum, Nesterov's included."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, Transform, checks
from gradtx.base.dtypes import as_float, is_array, is_trainable, widen
from gradtx.base.numerics import debias_factor, increment, zero_count
from gradtx.combinators.chain import optimizer
from gradtx.engine import (
    Flow,
    Leaf,
    Moments,
    Scope,
    Wrapper,
    as_stage,
    as_transform,
    declare_state,
    per_leaf,
)
from gradtx.engine.declarations import instances
from gradtx.engine.storage import MomentTree
from gradtx.optimizers.learning_rate import identity, scale_by_learning_rate
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.quantization import in_full
from gradtx.tree import AxesByGlob, Choice, FlatTree
from gradtx.tree.paths import unbox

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


@checks.checked
def trace(
    decay: checks.Fraction,
    nesterov: bool = False,
    accumulator_dtype: checks.StorageDtype = None,
    *,
    dampening: checks.Fraction | None = None,
) -> Transform:
    """Heavy-ball momentum: `b ← βb + g`, and the update is `b`.

    Paper: [Sutskever et al., 2013](https://proceedings.mlr.press/v28/sutskever13.pdf).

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
    constants = {"decay": decay, "nesterov": nesterov}
    if dampening is None:
        return per_leaf(
            heavy_ball,
            init=lambda leaves: TraceState(leaves.full(0, accumulator_dtype)),
            constants=constants,
        )

    def init(leaves: Scope) -> DampenedTraceState:
        return DampenedTraceState(zero_count(), leaves.full(0, accumulator_dtype))

    def begin(state: DampenedTraceState) -> tuple[DampenedTraceState, dict[str, Any]]:
        intake = jnp.where((state.count == 0) | (decay == 0), 1, 1 - as_float(dampening))
        return state._replace(count=increment(state.count)), {"intake": intake}

    return per_leaf(heavy_ball, init=init, begin=begin, constants=constants)


def _moving_average(
    g: jax.Array, leaf: Leaf, *, ema: jax.Array, decay: Scalar, debias: Scalar
) -> tuple[jax.Array, Moments]:
    ema = decay * ema + (1 - decay) * g
    return debias * ema, {"ema": ema}


class _KeepingIntegers(Wrapper):
    """By itself, `ema` is often given the weights, whose integer leaves must not become zeros."""

    def update(self, flow: Flow, state: Any) -> tuple[PyTree, Any]:
        averages, state = super().update(flow, state)
        given = flow.tree.arrays() if flow.param_tree is None else {}
        kept = {
            k: x
            for k, x in given.items()
            if is_array(x) and not is_trainable(x) and jnp.result_type(x) != jax.dtypes.float0
        }
        return FlatTree(averages).replace(kept), state


@checks.checked
def ema(
    decay: checks.Decay, debias: bool = True, accumulator_dtype: checks.StorageDtype = None
) -> Transform:
    """Averaged momentum: `v ← βv + (1 − β)g`, and the update is `v`.

    Args:
        decay: `β`.
        debias: Whether to divide the update by `1 − βᵗ`.
        accumulator_dtype: How to store `v`; by default in at least float32. Asking for float32
            does not keep it out of 8 bits.

    Examples:
        >>> tx = gradtx.ema(0.75, debias=False)
        >>> float(tx.update(1.0, tx.init(0.0))[0])
        0.25
    """

    def init(leaves: Scope) -> EmaState:
        # Adafactor asks for float32 by default, as Optax's does.
        quantize = accumulator_dtype in (None, jnp.float32)
        return EmaState(zero_count(), leaves.full(0, accumulator_dtype, quantize=quantize))

    def begin(state: EmaState) -> tuple[EmaState, dict[str, Any]]:
        count = increment(state.count)
        return state._replace(count=count), {"debias": debias_factor(decay, count) if debias else 1}

    average = per_leaf(_moving_average, init=init, begin=begin, constants={"decay": decay})
    return as_transform(_KeepingIntegers(as_stage("tx", average)))


def optional_momentum(momentum: Scalar | None, *args: Any, **kwargs: Any) -> Transform:
    return identity() if momentum is None else trace(momentum, *args, **kwargs)


@checks.checked
def sgd(
    learning_rate: checks.Rate,
    momentum: checks.Fraction | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: checks.Fraction | None = None,
    weight_decay: checks.Rate | None = None,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Stochastic gradient descent: `d = g + λw`, `b ← βb + d`, `w ← w − ηb`.

    Paper: [Sutskever et al., 2013](https://proceedings.mlr.press/v28/sutskever13.pdf).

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
    decay = []
    if weight_decay is not None:
        decay = [add_decayed_weights(weight_decay, exclude=exclude, stacked=stacked, axes=axes)]
    return optimizer(
        *decay,
        optional_momentum(momentum, nesterov, accumulator_dtype, dampening=dampening),
        scale_by_learning_rate(learning_rate),
    )


@declare_state(MOMENTUM, trace="moment", last_momentum="setting")
class LookAheadState(NamedTuple):
    """`trace` is `−v`. `last_momentum` lets `nesterov_weights` undo the look-ahead."""

    trace: PyTree
    last_momentum: jax.Array


def look_ahead(momentum: Scalar) -> Transform:
    """Turn steps `−ηg` into steps of the point `θ = w − βv`: `Δθ = −ηg − βv`."""

    def stored() -> jax.Array:
        return jnp.array(as_float(momentum))

    return per_leaf(
        heavy_ball,
        init=lambda leaves: LookAheadState(leaves.full(0), stored()),
        begin=lambda state: (state._replace(last_momentum=stored()), {}),
        constants={"decay": momentum, "nesterov": True},
    )


def nesterov_weights(params: PyTree, opt_state: Any) -> PyTree:
    """The weights `w` of a run with `nesterov`, whose parameters are the point `w − βv`.

    Examples:
        >>> tx = gradtx.nesterov(0.5, momentum=0.5)
        >>> updates, state = tx.update(1.0, tx.init(0.0))
        >>> params = gradtx.apply_updates(0.0, updates)
        >>> float(params), float(gradtx.nesterov_weights(params, state))
        (-0.75, -0.5)
    """
    states = instances(opt_state, LookAheadState).values()
    if not states:
        raise ValueError("nesterov_weights: opt_state does not come from gradtx.nesterov.")
    flat = FlatTree(params)
    weights = {}
    for state in states:
        momentum, traces = unbox(state.last_momentum), MomentTree(state.trace)
        for keys, param in zip(flat.keys, flat.leaves, strict=True):
            if (trace := traces.get(keys)) is not None:
                point = widen(param)
                moved = point - momentum.astype(point.dtype) * in_full(trace).astype(point.dtype)
                weights[keys] = moved.astype(jnp.result_type(param))
    return flat.replace(weights)


@checks.checked
def nesterov(learning_rate: checks.Rate, momentum: checks.Fraction = 0.9) -> Transform:
    """Nesterov's look-ahead method: `v ← βv + η∇f(w − βv)`, `w ← w − v`.

    The parameters are the look-ahead point `w − βv`, so take gradients at them as usual, and read
    `w` with `nesterov_weights`. This equals `sgd(nesterov=True)` until the learning rate changes.

    Paper: [Sutskever et al., 2013](https://proceedings.mlr.press/v28/sutskever13.pdf).

    Args:
        learning_rate: `η`, or a schedule for it.
        momentum: `β`.

    Examples:
        >>> tx = gradtx.nesterov(0.5, momentum=0.5)
        >>> float(tx.update(1.0, tx.init(0.0))[0])
        -0.75
    """
    return optimizer(scale_by_learning_rate(learning_rate), look_ahead(momentum))
