"""A tiny language model on padded sequences, and its training on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import gradtx
from tests.trees import lenient, random_tree

# Of these sizes 24 splits over 3 and 8 devices, 6 over 3 only, and 5 and 7 over neither.
SHAPES = {"embed": (7, 24), "blocks": (2, 24, 24), "mix": (24, 6), "head": (6, 7), "bias": (7,)}
PARAMS = random_tree(0, SHAPES, scale=0.3)


def batch(seed, rows=48):
    """Rows with 0 to 5 tokens. The first sixth is all padding, so some device has nothing else."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 6, rows) * (np.arange(rows) >= rows // 6)
    lengths[-1] = 5
    return {
        "tokens": rng.integers(0, 7, (rows, 5)),
        "targets": rng.integers(0, 7, (rows, 5)),
        "mask": (np.arange(5) < lengths[:, None]).astype(np.float32),
    }


BATCHES = [batch(seed) for seed in range(3)]


def count(batch):
    return batch["mask"].sum()


def loss_fn(params, batch):
    hidden = jax.nn.one_hot(batch["tokens"], 7, dtype=params["embed"].dtype) @ params["embed"]
    hidden, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), hidden, params["blocks"])
    logits = hidden @ params["mix"] @ params["head"] + params["bias"][None, None]
    log_chances = jax.nn.log_softmax(logits.astype(jnp.float32))
    losses = -(log_chances * jax.nn.one_hot(batch["targets"], 7)).sum(-1)
    return (losses * batch["mask"]).sum() / count(batch)


# Adam and LAMB hide a gradient that is too large by a factor, and plain SGD does not.
OPTIMIZERS = {
    "sgd": gradtx.sgd(0.5),
    "lamb": gradtx.lamb(
        0.05, eps=1e-3, weight_decay=0.1, stacked="blocks", max_grad_norm=0.1, record_ratios=True
    ),
    "shampoo": gradtx.shampoo(0.05, eps=0.1, adam_eps=1e-3, block_size=8, stacked="blocks"),
    "optax": optax.chain(optax.clip_by_global_norm(0.1), optax.lars(10.0)),
}
MUON = gradtx.muon(0.05, eps=1e-3, weight_decay=0.1, stacked="blocks", exclude="embed")


@functools.cache
def on_one_device(name):
    """The parameters, state and losses after BATCHES, by plain JAX on each whole batch."""
    tx, params, losses = (OPTIMIZERS | {"muon": MUON})[name], PARAMS, []
    state = tx.init(params)
    for each in BATCHES:
        loss, grads = jax.jit(jax.value_and_grad(loss_fn))(params, each)
        with lenient():
            updates, state = jax.jit(tx.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
        losses.append(loss)
    return params, state, losses


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), ("data",))


def run(dp, params=PARAMS, batches=BATCHES, **given):
    state, losses = dp.init(params, **given), []
    for each in batches:
        state, metrics = dp.step(state, each)
        losses.append(metrics["loss"])
    return state, losses
