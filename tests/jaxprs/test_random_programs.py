"""Random programs of operations that keep examples apart and of ones that mix them.

Each is either refused, or has plain JAX's value and gradient on the whole batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradtx
from tests.trees import assert_close, lenient

KEY = jax.random.key(0)


def scanned(x, w):
    return lax.scan(jax.checkpoint(lambda x, k: (jnp.tanh(k * x @ w), None)), x, jnp.ones(2))[0]


def recurrent(x, w):
    def step(state, x):
        return (state := jnp.tanh(state @ w + x)), state

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def in_pairs(x, w):
    chosen, rejected = jnp.split(jnp.concatenate([x, jnp.cos(x)]) @ w, 2)
    return chosen - rejected


def labels(x):
    return lax.stop_gradient(x).argmax(-1)


def rows(x):
    return jnp.arange(len(x))[:, None]


def balanced(x, w):
    def layer(x, _):
        return jnp.sin(x @ w), x.mean((0, 1)) @ (x > 0).mean((0, 1))

    x, terms = lax.scan(layer, x, length=2)
    return x * terms.sum()


# Each maps an array of shape (examples, 4, 4) to another, and may use a weight of shape (4, 4).
APART = [
    scanned,
    recurrent,
    in_pairs,
    lambda x, w: x @ w,
    lambda x, w: jax.nn.relu(x) - jax.nn.softplus(w[0]),
    lambda x, w: jax.nn.softmax(x @ x.swapaxes(1, 2)) @ x,
    lambda x, w: (x.reshape(-1, 4) @ w).reshape(x.shape),
    lambda x, w: (x.swapaxes(0, 1).reshape(-1, 4) @ w).reshape(4, -1, 4).swapaxes(0, 1),
    lambda x, w: lax.map(lambda row: jnp.sin(row @ w), x.reshape(-1, 2, 4)).reshape(x.shape),
    lambda x, w: jnp.cumsum(x, 1)[:, ::-1] + jnp.sort(x, 2),
    lambda x, w: jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1],
    lambda x, w: x + w[labels(x)],
    lambda x, w: x * jnp.take_along_axis(x, labels(x)[..., None], -1),
    lambda x, w: x * x[rows(x), jnp.arange(4), labels(x)][..., None],
    lambda x, w: x.at[rows(x)[:, 0], labels(x)[:, 0]].set(1.0).at[:, 2].add(w[0]),
    lambda x, w: lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, 1, 2, 1), 2, 1),
    lambda x, w: lax.conv_general_dilated(x, jnp.stack([w, w], -1), (1,), "SAME"),
    lambda x, w: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME"),
    lambda x, w: lax.cond(w[0, 0] > 0, jnp.matmul, lambda x, w: x * w, x, w),
    lambda x, w: jnp.where(jax.random.bernoulli(KEY, 0.7, x.shape), x, 0),
    lambda x, w: x * jnp.cos(rows(x))[..., None] / len(x) * 8,
    lambda x, w: jnp.concatenate([jnp.tile(w[None, :1], (len(x), 1, 1)), x[:, 1:]], 1),
]
MIXING = [
    balanced,
    lambda x, w: x - x.mean(0),
    lambda x, w: x / (1 + jnp.abs(x).max()),
    lambda x, w: x[::-1] + jnp.roll(x, 1, 0),
    lambda x, w: jnp.cumsum(x, 0) / 4,
    lambda x, w: jnp.sort(x, 0),
    lambda x, w: x * x[0],
    lambda x, w: x[rows(x)[:, 0] ^ 1] * x,
    lambda x, w: x * x[rows(x) // 2, jnp.arange(4), labels(x)][..., None],
    lambda x, w: x.swapaxes(0, 1).reshape(x.shape),
    lambda x, w: x + x.reshape(4, -1, 4).swapaxes(0, 1),
    lambda x, w: jnp.concatenate(jnp.split(x, 2)[::-1]) * x,
    lambda x, w: x - x.reshape(-1, 2, 4, 4).mean(1).repeat(2, 0),
    lambda x, w: jnp.pad(x, [(1, 0), (0, 0), (0, 0)])[:-1],
    lambda x, w: x.at[: len(x) // 2].set(0.5),
    lambda x, w: jnp.einsum("ab,bij->aij", jax.nn.softmax(x[:, 0] @ x[:, 1].T), x),
    lambda x, w: lax.scan(lambda total, row: (0.5 * total + row, total + row), w, x)[1],
    lambda x, w: lax.reduce_window(x, 0.0, lax.add, (2, 1, 1), (1, 1, 1), "SAME"),
    lambda x, w: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    lambda x, w: lax.cond(w[0, 0] > 9, jnp.sin, lambda x: x - x.mean(), x),
    lambda x, w: x * jax.ops.segment_sum(x[:, 0, 0], labels(x)[:, 0], 4),
]
ENDS = [
    lambda x: jnp.mean(x**2),
    lambda x: jnp.sum(x, where=x > 0) / (1 + jnp.sum(x > 0)),
    lambda x: jnp.sqrt(1 + jnp.sum(x**2)),
    lambda x: x.max() + x.var(),
    lambda x: jax.nn.logsumexp(x[:, 0, 0]) + jnp.median(x[:, 1, 1]),
]


def run(operations, end, microbatches, seed):
    def loss_fn(weights, x):
        for operation, w in zip(operations, weights, strict=True):
            x = jnp.tanh(operation(x, w) + 0.1 * w)
        return end(x)

    rng = np.random.default_rng(seed)
    weights = list(rng.normal(0, 0.5, (len(operations), 4, 4)).astype("f"))
    ours = gradtx.value_and_grad(loss_fn, microbatches=microbatches)
    if seed % 3 == 0:  # here the microbatches take turns, one example at a time
        ours = jax.value_and_grad(gradtx.microbatched(loss_fn, microbatches))
    both = jax.jit(lambda *given: (ours(*given), jax.value_and_grad(loss_fn)(*given)))
    with lenient():
        assert_close(*both(weights, rng.normal(size=(8, 4, 4)).astype("f")), 1e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(APART)))
def test_an_operation_that_keeps_examples_apart_may_come_before_a_layer(index):
    layer = APART[3]
    run([layer, APART[index], layer], ENDS[0], [8, 2][index % 2], index)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(MIXING)))
def test_an_operation_that_mixes_examples_may_come_after_the_layers(index):
    run([APART[3], MIXING[index]], ENDS[0], [2, 8][index % 2], index)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 4)) for n in range(24)]
)
def test_a_random_program_is_exact_or_mixes_examples_before_a_layer(seed):
    rng = np.random.default_rng(seed)
    mixes = rng.random(4) < [0.1, 0.1, 0.2, 0.5]
    operations = [rng.choice(MIXING if each else APART) for each in mixes]
    try:
        run(operations, rng.choice(ENDS), rng.choice([2, 4, 8]).item(), seed)
    except ValueError as error:
        assert "would need the whole batch" in str(error) and mixes[:-1].any()
