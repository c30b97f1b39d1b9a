"""Small trees, and running a transform over them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import gradtx

SHAPES = {"dense": {"kernel": (6, 4), "bias": (4,)}, "gain": ()}


def random_tree(seed, shapes=SHAPES, dtype=jnp.float32, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(scale * rng.normal(size=shape), dtype),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def gradients(steps, shapes=SHAPES, dtype=jnp.float32):
    """A gradient for each step, stacked on axis 0, with sizes that vary a hundredfold."""
    each = [random_tree(100 + t, shapes, dtype, 10.0 ** (t % 3 - 1)) for t in range(steps)]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def train(tx, params, grads, state=None, apply=gradtx.apply_updates):
    """The parameters and state after one step for each of the stacked `grads`."""

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (apply(carry[0], updates), state), None

    state = tx.init(params) if state is None else state
    return jax.lax.scan(step, (params, state), grads)[0]


def first_update(tx, params, grads):
    return tx.update(grads, tx.init(params), params)[0]


def assert_close(actual, expected, rtol=2e-5, atol=2e-6):
    def check(path, a, b):
        assert np.shape(a) == np.shape(b), jax.tree_util.keystr(path)
        wide = np.complex128 if np.iscomplexobj(a) else np.float64
        a, b = np.asarray(a).astype(wide), np.asarray(b).astype(wide)
        np.testing.assert_allclose(a, b, rtol, atol, False, jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, actual, expected)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def lenient():
    """Standard promotion, for other libraries' code, which is not written for strict."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
