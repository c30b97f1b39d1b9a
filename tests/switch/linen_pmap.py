"""A Linen classifier under `pmap`, with BatchNorm, accumulation and a masked weight decay."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3), use_bias=False)(x)
        x = nn.BatchNorm(use_running_average=False, axis_name="batch")(x)
        return nn.Dense(3)(nn.relu(x).mean((1, 2)))


class TrainState(train_state.TrainState):
    batch_stats: Any


def create_state(images):
    variables = CNN().init(jax.random.key(0), images)
    warmup, decay = optax.linear_schedule(0.0, 0.05, 2), optax.cosine_decay_schedule(0.05, 6)
    tx = optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.adamw(
            optax.join_schedules([warmup, decay], [2]),
            weight_decay=0.1,
            mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        ),
    )
    return TrainState.create(apply_fn=CNN().apply, tx=optax.MultiSteps(tx, 2), **variables)


def train_step(state, images, labels):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, new = state.apply_fn(variables, images, mutable=["batch_stats"])
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 3), 0.1)
        return jnp.mean(optax.softmax_cross_entropy(logits, targets)), new

    grads, new = jax.grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=jax.lax.pmean(grads, "batch"), **new)


def main():
    rng, step = np.random.default_rng(0), jax.pmap(train_step, "batch")
    state = jax.pmap(create_state, "batch")(np.zeros((2, 1, 6, 6, 1), np.float32))
    first = state.params
    for _ in range(12):
        images = rng.normal(size=(2, 8, 6, 6, 1)).astype(np.float32)
        state = jax.block_until_ready(step(state, images, rng.integers(0, 3, (2, 8))))
    return first, state.params
