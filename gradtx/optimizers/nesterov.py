"""Nesterov's method in its original form, where the rate sits inside the velocity."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.dtypes import as_float, widen
from gradtx.base.protocol import PyTree, Scalar, ScalarOrSchedule, Transform
from gradtx.combinators.chain import chain
from gradtx.engine import declare_state, per_leaf
from gradtx.engine.state import instances
from gradtx.optimizers.learning_rate import descend
from gradtx.optimizers.sgd import MOMENTUM, heavy_ball
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree import FlatTree
from gradtx.tree.paths import unbox


@declare_state(MOMENTUM, trace="moment", last_momentum="setting")
class LookAheadState(NamedTuple):
    """`trace` is `−v`. `last_momentum` lets `nesterov_weights` undo the look-ahead."""

    trace: PyTree
    last_momentum: jax.Array


def look_ahead(momentum: Scalar) -> Transform:
    """Turn steps `−ηg` into steps of the point `θ = w − βv`: `Δθ = −ηg − βv`."""
    momentum = checks.fraction("momentum", momentum)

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
        momentum, traces = unbox(state.last_momentum), FlatTree(state.trace)
        for keys, param in zip(flat.keys, flat.leaves, strict=True):
            if (trace := traces.get(keys)) is not None:
                point = widen(param)
                moved = point - momentum.astype(point.dtype) * trace.astype(point.dtype)
                weights[keys] = moved.astype(jnp.result_type(param))
    return flat.replace(weights)


@checks.names_errors
def nesterov(learning_rate: ScalarOrSchedule, momentum: Scalar = 0.9) -> Transform:
    """Nesterov's look-ahead method: `v ← βv + η∇f(w − βv)`, `w ← w − v`.

    The parameters are the look-ahead point `w − βv`, so take gradients at them as usual, and read
    `w` with `nesterov_weights`. This equals `sgd(nesterov=True)` until the rate changes.

    Args:
        learning_rate: `η`, or a schedule for it.
        momentum: `β`.

    Examples:
        >>> tx = gradtx.nesterov(0.5, momentum=0.5)
        >>> float(tx.update(1.0, tx.init(0.0))[0])
        -0.75
    """
    return chain(descend(learning_rate), look_ahead(momentum), keep_master_weights())
