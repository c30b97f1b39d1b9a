"""Calls outside `jit`, whose time may grow with the number of leaves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.features.cases import ADAM, THEIR_ADAM, Pair


def _metrics(params: Any, x: jax.Array) -> Pair:
    ours, theirs = ADAM.init(params), optax.inject_hyperparams(optax.adamw)(1e-3).init(params)
    return lambda: gradtx.metrics(ours), lambda: optax.tree.get(theirs, "learning_rate")


def _averaged(params: Any, x: jax.Array) -> Pair:
    state = gradtx.average_weights(ADAM, 0.999).init(params)
    return lambda: gradtx.averaged_params(state), lambda: jax.tree.map(jnp.copy, params)


def _replicas(params: Any, x: jax.Array) -> Pair:
    def by_hand() -> Any:
        copies = jax.device_put(jax.tree.map(lambda w: np.asarray(w)[None], params))
        return jax.tree.map(lambda w: np.array(np.asarray(w)[0]), copies)

    return lambda: gradtx.unreplicate(gradtx.replicate(params)), by_hand


def _adoption(params: Any, x: jax.Array) -> Pair:
    old, new = THEIR_ADAM.init(params), ADAM.init(params)
    return lambda: gradtx.adopt_state(new, old), lambda: jax.tree.map(jnp.copy, old)


def _report(params: Any, x: jax.Array) -> Pair:
    norms = jax.jit(functools.partial(jax.tree.map, jnp.linalg.norm))
    return lambda: gradtx.layer_report(params, params), lambda: jax.device_get(
        norms((params, params))
    )


def _look_ahead(params: Any, x: jax.Array) -> Pair:
    state = gradtx.nesterov(0.1).init(params)
    return (
        lambda: gradtx.nesterov_weights(params, state),
        lambda: jax.tree.map(lambda w, v: w - 0.9 * v, params, params),
    )


def _named(params: Any, describe: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): describe(leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
    }


def _axes(params: Any, x: jax.Array) -> Pair:
    return lambda: gradtx.find_axes(params), lambda: _named(params, jnp.ndim)


def _paths(params: Any, x: jax.Array) -> Pair:
    return lambda: gradtx.leaf_paths(params), lambda: list(_named(params, id))


def _specs(params: Any, x: jax.Array) -> Pair:
    def by_hand() -> Any:
        shapes = jax.eval_shape(lambda params: THEIR_ADAM.init(params), params)
        return jax.tree.map(lambda leaf: jax.P(*["data"][: leaf.ndim]), shapes)

    tx = gradtx.shard_optimizer(ADAM, "data")
    return lambda: gradtx.state_specs(tx, params, {"data": 8}), by_hand


FEATURES = {
    "`metrics`": ("`tree.get`", _metrics),
    "`averaged_params`": ("A copy", _averaged),
    "`nesterov_weights`": ("`tree.map`", _look_ahead),
    "`replicate`, `unreplicate`": ("`device_put` and back", _replicas),
    "`adopt_state`": ("A copy of the state", _adoption),
    "`layer_report`": ("Jitted norms", _report),
    "`find_axes`": ("Ranks by path", _axes),
    "`leaf_paths`": ("`keystr`", _paths),
    "`state_specs`": ("`eval_shape`, and specs by rank", _specs),
}
