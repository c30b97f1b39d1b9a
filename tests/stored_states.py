"""The runs behind tests/fixtures: states and a checkpoint as a released gradtx stored them.

Those files never change. For a new optimizer or format version, add files with
`JAX_NUM_CPU_DEVICES=2 python -m tests.stored_states`, which leaves existing ones alone.
"""

import re
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from gradtx.checkpoint.manifest import FORMAT_VERSION
from tests.catalogue import NOISE, with_keywords
from tests.processes import ROOT
from tests.trees import random_tree, train

FIXTURES = Path(__file__).parent / "fixtures"


def changelog_names():
    """What the changelog's code defines."""
    text, names = (ROOT / "CHANGELOG.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", text)), names)
    return names


RATE = gradtx.linear_schedule(0.1, 0.01, 10)
OPTIMIZERS = {
    "sgd": gradtx.sgd(0.1, 0.9),
    "sgd_dampened": gradtx.sgd(RATE, 0.9, dampening=0.1, weight_decay=0.1),
    "nesterov": gradtx.nesterov(RATE),
    "adagrad": gradtx.adagrad(RATE),
    "rmsprop": gradtx.rmsprop(RATE, centered=True, momentum=0.5, bias_correction=True),
    "adam": gradtx.adam(0.1),
    "adamw": gradtx.adamw(RATE, weight_decay=RATE),
    "lars": gradtx.lars(RATE, 0.1, trust_coefficient=0.1),
    "lamb": gradtx.lamb(RATE, max_grad_norm=1.0, record_ratios=True),
    "adafactor": gradtx.adafactor(RATE, 2, momentum=0.5),
    "muon": gradtx.muon(RATE, adam_learning_rate=0.01),
    "shampoo": gradtx.shampoo(RATE, eps=0.1, axes={"kernel": gradtx.Axes(parts=2)}),
    "large_batch_optimizer": changelog_names()["recipe_0_2"](1024, 10),
    "recipe_2": gradtx.large_batch_optimizer(1024, 10),
    "adascale": with_keywords(gradtx.adascale(RATE, 16, 0.9), noise=NOISE),
    "counting": with_keywords(
        gradtx.chain(gradtx.track_noise(), gradtx.count_examples(lambda n: gradtx.sgd(RATE(n)))),
        noise=NOISE,
        weight=1.5,
    ),
    "average_weights": gradtx.average_weights(gradtx.adam(RATE), 0.9),
    "with_loss_scaling": gradtx.with_loss_scaling(gradtx.adam(RATE)),
    "wrappers": gradtx.skip_nonfinite(
        gradtx.accumulate(
            gradtx.partition(
                {"a": gradtx.narrow_moments(gradtx.adam(RATE)), "b": gradtx.ema(0.5)},
                {"kernel": "a", "bias": "b"},
            ),
            2,
        )
    ),
}
ROWS = np.sin(np.arange(16, dtype=np.float32)).reshape(8, 2)

# What format 2 added, and two paths that Orbax would give one name.
VALUES = {
    "text": "épée",
    "bytes": b"\0\xff",
    "long": 2**100,
    "int4": np.arange(-3, 4).astype(jnp.int4),
    "a.b": 1.0,
    "a": {"b": 2.0},
}


def first_params():
    return {"kernel": jnp.array([[1.0, -2.0], [0.5, 3.0]]), "bias": jnp.ones(2, jnp.bfloat16)}


def loss_fn(params, rows):
    return jnp.mean((rows @ params["kernel"] + params["bias"].astype(float)[None] - 3) ** 2)


def stepped(tx, params, state, steps):
    for _ in range(steps):
        updates, state = jax.jit(tx.update)(jax.grad(loss_fn)(params, ROWS), state, params)
        params = gradtx.apply_updates(params, updates)
    return params, state


def own_run(tx, steps):
    return stepped(tx, first_params(), tx.init(first_params()), steps)


def whitened_run(steps, start=None):
    """The covariances are measured once, before the first step."""
    tx = gradtx.large_batch_optimizer(64, 10, method="whitened")
    params, state = start or (params := random_tree(0, (6, 4)), tx.init(params))

    def loss(params, rows):
        return jnp.mean(jnp.sin(rows @ params))

    rows = random_tree(1, (32, 6))
    if steps and not start:
        state = gradtx.refresh_whitening(tx, state, params, loss, rows)
    for _ in range(steps):
        updates, state = jax.jit(tx.update)(jax.grad(loss)(params, rows), state, params)
        params = gradtx.apply_updates(params, updates)
    return params, state


def trainer():
    def with_state(params, rows, model_state, key):
        return loss_fn(params, rows), {"seen": model_state["seen"] + rows.mean()}

    return gradtx.data_parallel(with_state, OPTIMIZERS["lamb"])


def frozen_trainer():
    tx = gradtx.chain(gradtx.adam(0.1), gradtx.freeze("bias"))
    return gradtx.data_parallel(lambda p, x, model_state, key: (loss_fn(p, x), model_state), tx)


def attention_run(tx, steps, start=None):
    """Flax's attention has biases of rank 2, which format 1's Muon took for matrices."""
    shapes = {"query": {"kernel": (6, 2, 3), "bias": (2, 3)}, "out": {"kernel": (2, 3, 6)}}
    params = random_tree(0, shapes)
    params, state = start or (params, tx.init(params))
    for _ in range(steps):
        updates, state = jax.jit(tx.update)(jax.tree.map(jnp.sin, params), state, params)
        params = gradtx.apply_updates(params, updates)
    return params, state


# Models that gradtx 0.3.0 read in another way, with the axes that the changelog gives for them.
OLD_READINGS = {
    "untied": (
        {
            "tok_emb": (12, 4),
            "c_fc": {"kernel": (6, 4), "bias": (6,)},
            "stem": {"kernel": (3, 3, 2, 4)},
            "Dense_0": {"kernel": (6, 5)},
        },
        {
            "tok_emb": gradtx.Axes(kind="matrix"),
            "c_fc/kernel": gradtx.Axes(inputs=0),
            "stem/kernel": gradtx.Axes(outputs=-1),
            "Dense_0/kernel": gradtx.Axes(kind="head"),
        },
    ),
    "tied": (
        {"wte": (12, 4), "wpe": (6, 4), "mix": (4, 4)},
        {"wte": gradtx.Axes(kind="tied"), "wpe": gradtx.Axes(kind="tied")},
    ),
}


def old_reading_run(name, steps, start=None, **options):
    """gradtx 0.3.0 stored this with no options, after 3 steps and after 6."""
    tx = gradtx.large_batch_optimizer(64, 10, method="muon", **options)
    params = random_tree(0, OLD_READINGS[name][0])
    params, state = start or (params, tx.init(params))
    for _ in range(steps):
        updates, state = jax.jit(tx.update)(jax.tree.map(jnp.sin, params), state, params)
        params = gradtx.apply_updates(params, updates)
    return params, state


def eight_bit_run(steps, start=None):
    """Signed and positive groups, a short last one, a correction, and a leaf too small for any."""
    tx = gradtx.narrow_moments(gradtx.adamw(RATE), bits=8)
    params = random_tree(0, {"kernel": (60, 70), "bias": (70,)}, jnp.bfloat16)
    params, state = start or (params, tx.init(params))
    for _ in range(steps):
        updates, state = jax.jit(tx.update)(jax.tree.map(jnp.negative, params), state, params)
        params = gradtx.apply_updates(params, updates)
    return params, state


IS_IDLE = np.arange(4096) % 32 == 0


def idle_eight_bit_run(steps, start=None):
    """Idle weights have one gradient. gradtx 0.3.0 stored their first moments stuck above 0."""
    tx, params = gradtx.narrow_moments(gradtx.adam(1e-3, b2=0.95), bits=8), jnp.zeros(4096)
    grads = np.ones((steps, 4096), np.float32)
    grads[0 if start else 1 :, IS_IDLE] = 0
    params, state = start or (params, tx.init(params))
    return train(tx, params, grads, state)


def training_run(dp, steps, state=None):
    state = state or dp.init(first_params(), model_state={"seen": 0.0}, key=jax.random.key(7))
    for _ in range(steps):
        state, _ = dp.step(state, ROWS)
    return state


if __name__ == "__main__":
    folder = FIXTURES / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, tx in OPTIMIZERS.items():
        if not any(FIXTURES.glob(f"*/{name}.msgpack")):
            (folder / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(own_run(tx, 3)))
    if not any(FIXTURES.glob("*/whitened.msgpack")):
        both = whitened_run(3), whitened_run(6)
        (folder / "whitened.msgpack").write_bytes(flax.serialization.to_bytes(both))
    runs = {"run": training_run(trainer(), 3), "values": VALUES, "eight_bits": eight_bit_run(3)}
    for name, state in runs.items():
        if (folder / name).exists():
            continue
        gradtx.save(folder / name, state, step=3)
        gradtx.wait_for_saves(release=True)
        for marker in (folder / name).rglob("commit_success.txt"):
            marker.write_text("")  # Orbax notes the absolute path there, and never reads it
