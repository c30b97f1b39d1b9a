"""Losses in which an example's part depends on the others."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.trees import random_tree

PARAMS = random_tree(
    0, {"left": (6, 24), "right": (6, 24), "router": (6, 4), "experts": (4, 6, 24)}
)
BATCHES = [
    {
        name: np.random.default_rng([seed, i]).normal(size=(48, 6)).astype("f")
        for i, name in enumerate("xy")
    }
    for seed in range(2)
]


def embed(params, batch):
    return jnp.tanh(batch["x"] @ params["left"]), jnp.tanh(batch["y"] @ params["right"])


def contrastive(params, batch, embed=embed):
    left, right = embed(params, batch)
    return -jnp.mean(jnp.diag(jax.nn.log_softmax(left @ right.T)))


def route(params, batch):
    """Each example's loss, its chances for each expert, and its choice."""
    chances = jax.nn.softmax(batch["x"] @ params["router"])
    choice = jax.nn.one_hot(chances.argmax(-1), 4, dtype=chances.dtype)
    outputs = jnp.einsum("be,bi,eio->bo", chances * choice, batch["x"], params["experts"])
    return jnp.mean(outputs**2, -1), chances, choice


def mixture(params, batch, route=route, coefficient=1.0):
    losses, chances, choice = route(params, batch)
    return losses.mean() + coefficient * 4 * jnp.sum(chances.mean(0) * choice.mean(0))


LOSSES = {"contrastive": contrastive, "mixture": mixture}


def on_one_device(loss_fn, params=PARAMS):
    """The parameters after plain gradient descent at 0.1 on BATCHES."""
    for batch in BATCHES:
        grads = jax.jit(jax.grad(loss_fn))(params, batch)
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)
    return params
