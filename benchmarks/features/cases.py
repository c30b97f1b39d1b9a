"""The network and the optimizers that the features are timed on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx

LAYERS, PARTS = 4, 4
ADAM, THEIR_ADAM = gradtx.adamw(1e-3), optax.adamw(1e-3)
# gradtx's call, and its peer's.
Pair = tuple[Callable[[], Any], Callable[[], Any]]


def outputs(params: Any, x: jax.Array) -> jax.Array:
    for layer in params.values():
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x


def loss_fn(params: Any, x: jax.Array) -> jax.Array:
    return jnp.mean((outputs(params, x) - x) ** 2)


def jitted(functions: Any, *arguments: Any) -> Any:
    return tuple(functools.partial(jax.jit(function), *arguments) for function in functions)


def perceptron(width: int, batch: int, layers: int = LAYERS) -> tuple[Any, jax.Array]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape) / width**0.5, jnp.float32)

    params = {str(n): {"kernel": draw(width, width), "bias": draw(width)} for n in range(layers)}
    return params, draw(batch, width)
