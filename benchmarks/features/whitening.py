"""Whitened Muon and the roles that it reads from the loss, beside code written for this network."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks.features.cases import THEIR_ADAM, Pair, jitted, loss_fn
from benchmarks.timing import Loop

WHITENED = gradtx.scale_by_whitened_muon()


def _root(rows: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(rows.T @ rows)
    return vectors * (values + 0.01 * values.mean()) ** -0.25 @ vectors.T


def _roots(params: Any, x: jax.Array) -> Any:
    """Zeros that are added to each layer's outputs have those outputs' gradients."""

    def probed(zeros: Any) -> Any:
        h, inputs = x, {}
        for name, layer in params.items():
            inputs[name], h = h, jnp.tanh(h @ layer["kernel"] + layer["bias"] + zeros[name])
        return jnp.mean((h - x) ** 2), inputs

    gradients, inputs = jax.grad(probed, has_aux=True)(dict.fromkeys(params, jnp.zeros_like(x)))
    return {name: (_root(inputs[name]), _root(gradients[name])) for name in params}


def _refresh(params: Any, x: jax.Array) -> Pair:
    def ours(state: Any, params: Any, x: jax.Array) -> Any:
        return gradtx.refresh_whitening(WHITENED, state, params, loss_fn, x)

    return jitted([ours, lambda _, *given: _roots(*given)], WHITENED.init(params), params, x)


def _update(params: Any, x: jax.Array) -> Pair:
    grads, roots = jax.grad(loss_fn)(params, x), _roots(params, x)
    kernels = {name: layer["kernel"] for name, layer in grads.items()}
    axes = dict.fromkeys(kernels, optax.contrib.MuonDimensionNumbers())
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=axes)

    def by_hand(kernels: Any, state: Any, roots: Any) -> Any:
        def whitened(tree: Any) -> Any:
            return {name: p @ tree[name] @ q for name, (p, q) in roots.items()}

        directions, state = muon.update(whitened(kernels), state)
        return whitened(directions), state

    ours, theirs = (jax.jit(update, donate_argnums=1) for update in (WHITENED.update, by_hand))
    return (
        Loop(lambda last: ours(grads, last[1]), (None, WHITENED.init(params))),
        Loop(lambda last: theirs(kernels, last[1], roots), (None, muon.init(kernels))),
    )


def _roles(params: Any, x: jax.Array) -> Pair:
    # Each call gets a new function, since JAX would reuse the trace of the last one.
    return (
        lambda: gradtx.find_axes(params, functools.partial(loss_fn), x),
        lambda: jax.make_jaxpr(functools.partial(loss_fn))(params, x),
    )


def _first_state(params: Any, x: jax.Array) -> Pair:
    tx = gradtx.large_batch_optimizer(len(x), 1000, method="whitened")
    return (
        lambda: gradtx.data_parallel(loss_fn, tx).init(params, batch=x),
        lambda: jax.jit(lambda params: (params, THEIR_ADAM.init(params)))(params),
    )


FEATURES = {
    "`scale_by_whitened_muon`": ("Optax's Muon between four products", _update),
    "`refresh_whitening`": ("Covariances by hand, and `eigh`", _refresh),
    "`find_axes` with a loss": ("Tracing the loss", _roles),
    "`dp.init` of the recipe, with a batch": ("Compiling and running Optax's AdamW", _first_state),
}
