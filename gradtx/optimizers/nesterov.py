"""Nesterov's method in its original form, where the rate sits inside the velocity."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.dtypes import as_float, widen
from gradtx.base.protocol import PyTree, Scalar, Transform
from gradtx.engine.rule import per_leaf
from gradtx.engine.state import find_states, unboxed
from gradtx.optimizers.momentum import heavy_ball
from gradtx.tree.paths import FlatTree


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
        moments=["trace"],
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
    states = [state for _, state in find_states(opt_state, lambda s: isinstance(s, LookAheadState))]
    if not states:
        raise ValueError("nesterov_weights: opt_state does not come from gradtx.nesterov.")
    flat = FlatTree(params)
    weights = {}
    for state in states:
        momentum, traces = unboxed(state.last_momentum), FlatTree(state.trace)
        for keys, param in zip(flat.keys, flat.leaves, strict=True):
            if (trace := traces.get(keys)) is not None:
                point = widen(param)
                moved = point - momentum.astype(point.dtype) * trace.astype(point.dtype)
                weights[keys] = moved.astype(jnp.result_type(param))
    return flat.replace(weights)
