"""Each matrix's covariances, against the Jacobian of its product and its outputs' gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradtx import Axes
from gradtx.jaxprs.covariances import run_with_probes, zero_covariances
from gradtx.jaxprs.interpreter import traced
from gradtx.tree.matrices import Matrices
from tests.trees import lenient

RNG = np.random.default_rng(0)
X, IMAGES = (RNG.normal(size=shape).astype("f") for shape in [(9, 6), (2, 5, 5, 6)])
IDS = RNG.integers(0, 6, (3, 4))
LAYOUT = ("NHWC", "HWIO", "NHWC")


def scanned(w, x):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.sin(x), x @ w)), x, w)[1]


def nested(w, x):
    def group(x, w):
        return jax.lax.scan(lambda x, w: (jnp.sin(x), x @ w), x, w, reverse=True)

    return jax.lax.scan(group, x, w.reshape(2, 2, 6, 4))[1].reshape(4, 9, 4)


def convolved(w, x, **options):
    return jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=LAYOUT, **options)


# Each function is linear in the weight. Its result has any layers first, and the outputs last.
CASES = {
    "plain": (lambda w, x: x @ w, (6, 4), Axes(inputs=0), X),
    "transposed": (lambda w, x: (w @ x.T).T, (4, 6), Axes(inputs=1), X),
    "flipped": (lambda w, x: x @ w[::-1], (6, 4), Axes(inputs=0), X),
    "permuted": (lambda w, x: x @ w.T.reshape(4, 6).T, (2, 3, 4), Axes(outputs=2), X),
    "heads": (
        lambda w, x: jnp.einsum("ti,hid->thd", x, w).reshape(9, 4),
        (2, 6, 2),
        Axes(inputs=1),
        X,
    ),
    "used twice": (lambda w, x: jnp.stack([x @ w, x**2 @ w]), (6, 4), Axes(inputs=0), X),
    "in chunks": (
        lambda w, x: jax.lax.map(lambda x: x @ w, x.reshape(3, 3, 6)),
        (6, 4),
        Axes(inputs=0),
        X,
    ),
    "scanned": (scanned, (3, 6, 4), Axes(layers=0, inputs=1), X),
    "scanned in groups": (nested, (4, 6, 4), Axes(layers=0, inputs=1), X),
    "indexed": (
        lambda w, x: jnp.stack([x**2 @ w[0], x @ w[1]]),
        (2, 6, 4),
        Axes(layers=0, inputs=1),
        X,
    ),
    "experts": (lambda w, x: x.reshape(3, 3, 6) @ w, (3, 6, 4), Axes(experts=0, inputs=1), X),
    "convolution": (convolved, (3, 2, 6, 4), Axes(outputs=3), IMAGES),
    "grouped convolution": (
        lambda w, x: convolved(w, x, feature_group_count=2),
        (3, 2, 3, 4),
        Axes(outputs=3),
        IMAGES,
    ),
    "transposed convolution": (
        lambda w, x: jax.lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True),
        (2, 3, 4, 6),
        Axes(outputs=2),
        IMAGES,
    ),
    "lookup": (lambda w, ids: w[ids], (6, 4), Axes(inputs=0), IDS),
    "mapped lookup": (lambda w, ids: jax.vmap(lambda i: w[i])(ids), (6, 4), Axes(inputs=0), IDS[0]),
    "one-hot": (lambda w, ids: jax.nn.one_hot(ids, 6) @ w, (6, 4), Axes(inputs=0), IDS),
}


def measured(function, w, x, axes, delta, block_size=None):
    """The covariances, if the gradient of the function's result is `delta`."""
    matrices = {0: Matrices(w.shape, axes.fitted(w.ndim), block_size)}

    def loss(probes):
        graph, _ = traced(lambda w, x: jnp.sum(function(w, x) * delta), w, x)
        return run_with_probes(graph, [w, x], {0: probes}, matrices, [1])[0]

    with lenient():
        return jax.jit(jax.grad(loss))(zero_covariances(matrices[0], jnp.float32))


def assert_proportional(found, expected):
    scaled = (x / np.trace(x, axis1=-2, axis2=-1)[..., None, None] for x in (found, expected))
    np.testing.assert_allclose(*scaled, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_covariances(name):
    function, shape, axes, x = CASES[name]
    w, axes = RNG.normal(size=shape).astype("f"), axes.fitted(len(shape))
    with lenient():
        jacobian = np.asarray(jax.jit(jax.jacfwd(function))(w, x), float)
    delta = RNG.normal(size=jacobian.shape[: -w.ndim]).astype("f")
    inputs, outputs = (each[..., 0, :, :] for each in measured(function, w, x, axes, delta))
    order = (0, *(1 + axis for axis in axes.stack + axes.inputs + axes.outputs))
    stack = [shape[axis] for axis in axes.stack]
    rows = jacobian.reshape(-1, *shape).transpose(order)
    rows = rows.reshape(len(rows), *stack, *axes.sides(shape))
    assert_proportional(inputs, np.einsum("t...io,t...jo->...ij", rows, rows))
    deltas = delta.reshape(*stack, -1, 4)
    assert_proportional(outputs, deltas.mT @ deltas)


def test_ragged_experts_have_their_own_tokens():
    sizes, w, delta = np.array([4, 0, 5]), np.ones((3, 6, 4), "f"), np.cos(X[:, :4])
    found = measured(
        lambda w, x: jax.lax.ragged_dot(x, w, sizes), w, X, Axes(experts=0, inputs=1), delta
    )
    for side, rows in zip(found, (X, delta), strict=True):
        expected = [own.T @ own for own in np.split(rows, [4, 4])]
        np.testing.assert_allclose(side[:, 0], expected, atol=1e-5)


def test_blocks_parts_and_padding():
    delta = np.cos(X[:, :5]) * (np.arange(9) < 7)[:, None]
    axes = Axes(inputs=0, parts=(2, 3))
    found = measured(lambda w, x: x @ w, np.ones((6, 5), "f"), X, axes, delta, 4)
    rows = [X[:7, :4], np.pad(X[:7, 4:], [(0, 0), (0, 2)])], [delta[:, :2]], [delta[:, 2:]]
    for side, blocks in zip(found, rows, strict=True):
        np.testing.assert_allclose(side, [x.T @ x for x in blocks], atol=1e-5)


def test_a_side_in_an_unknown_order_stays_zero():
    def function(w, x):
        return x @ jnp.concatenate([w[:, 2:], w[:, :2]], 1)

    inputs, outputs = measured(function, np.ones((6, 4), "f"), X, Axes(inputs=0), X[:, :4])
    assert_proportional(inputs[0], X.T @ X)
    assert not outputs.any()
