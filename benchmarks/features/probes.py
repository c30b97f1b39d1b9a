"""Measurements of the loss. It is jitted, without which each call compiles."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

import gradtx
from benchmarks.features.cases import PARTS, Pair, loss_fn

JITTED = jax.jit(loss_fn)


def _noise(params: Any, x: jax.Array) -> Pair:
    @jax.jit
    def by_hand(params: Any, x: jax.Array) -> Any:
        def add(total: Any, part: jax.Array) -> Any:
            grads = jax.grad(loss_fn)(params, part)
            return optax.tree.add(total, grads), optax.tree.norm(grads)

        total, norms = jax.lax.scan(
            add, optax.tree.zeros_like(params), x.reshape(PARTS, -1, x.shape[1])
        )
        return optax.tree.norm(total), norms

    return lambda: gradtx.gradient_noise(JITTED, params, x, microbatches=PARTS), lambda: by_hand(
        params, x
    )


def _sharpness(params: Any, x: jax.Array) -> Pair:
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def product(flat: jax.Array, x: jax.Array, vector: Any) -> jax.Array:
        return jax.jvp(jax.grad(lambda flat: loss_fn(unravel(flat), x)), (flat,), (vector,))[1]

    hessian = LinearOperator((flat.size,) * 2, functools.partial(product, flat, x), dtype="f")
    return (
        lambda: gradtx.sharpness(JITTED, params, x),
        lambda: eigsh(hessian, 1, which="LA", tol=1e-3, return_eigenvectors=False),
    )


def _slice(params: Any, x: jax.Array) -> Pair:
    end = optax.tree.scale(2.0, params)
    at = jax.jit(lambda a, b, x, t: loss_fn(optax.incremental_update(b, a, t), x))
    return (
        lambda: gradtx.loss_slice(JITTED, params, end, x),
        lambda: jax.device_get([at(params, end, x, t) for t in np.linspace(-1, 2, 31)]),
    )


def _keskar(params: Any, x: jax.Array) -> Pair:
    @jax.jit
    def climb(params: Any, x: jax.Array) -> Any:
        grads = jax.grad(loss_fn)(params, x)
        return jax.tree.map(lambda w, g: w + 1e-4 * (jnp.abs(w) + 1) * jnp.sign(g), params, grads)

    return (
        lambda: gradtx.keskar_sharpness(JITTED, params, x),
        lambda: functools.reduce(lambda moved, _: climb(moved, x), range(11), params),
    )


FEATURES = {
    "`gradient_noise`": ("A jitted scan", _noise),
    "`sharpness`": ("SciPy's `eigsh`", _sharpness),
    "`loss_slice`": ("A jitted loss at each position", _slice),
    "`keskar_sharpness`": ("11 steps of ascent", _keskar),
}
