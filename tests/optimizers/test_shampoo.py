"""Shampoo against its formula in float64, with roots from `eigh`."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.base.roots import FLOOR, SHIFT, inverse_roots
from tests.trees import assert_close, assert_equal, first_update, gradients, random_tree, train


def root(a, stronger=False):
    values, vectors = np.linalg.eigh(a / np.linalg.norm(a))
    roots = np.sqrt(values + FLOOR)
    return vectors / (roots * (roots + SHIFT) ** (stronger / 4)) @ vectors.conj().T


def directions(grads, b1=0.9, b2=0.9, eps=3e-4, stronger=False):
    """For one block, each step's direction with a spectral norm of about 1."""
    m, factors, damped, roots = 0, [0, 0], [0, 0], [np.eye(n) for n in grads[0].shape]
    for t, g in enumerate(grads, start=1):
        m = b1 * m + (1 - b1) * g
        ahead = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        for side, x in enumerate([g @ roots[1], (roots[0] @ g).conj().T]):
            factors[side] = a = b2 * factors[side] + (1 - b2) * x @ x.conj().T / np.vdot(x, x).real
            damped[side] = a + eps * np.diag(a).mean() * np.eye(len(a))
        roots = list(map(root, damped))
        u = root(damped[0], stronger) @ ahead @ root(damped[1], stronger)
        values = np.linalg.svd(u, compute_uv=False)
        share = min(1, 10 * np.abs(g).max() / np.abs(ahead).max())
        yield share * u / (np.sum(values**8) / np.sum(values**4)) ** 0.25


def updates_of(tx, grads):
    def step(state, grad):
        return tx.update(grad, state)[::-1]

    return np.asarray(jax.lax.scan(step, tx.init(grads[0]), jnp.asarray(grads))[1])


def correlated(steps, rows, columns, imaginary=0):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(2, steps, rows, columns))
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] for n in (rows, columns))
    spread = np.geomspace(1, 0.1, rows)[:, None] * np.geomspace(1, 0.1, columns)
    return left @ ((noise[0] + imaginary * noise[1]) * spread) @ right


def assert_alike(actual, expected, error):
    norms = (np.linalg.norm(x, axis=(1, 2)) for x in (actual - expected, expected))
    assert np.divide(*norms).max() < error


@pytest.mark.parametrize(
    ("shape", "options", "error"),
    [
        ((12, 12), {}, 1e-3),
        ((20, 6), {}, 2e-3),
        ((64, 256), {}, 2e-3),
        ((5, 9), {"b1": 0.5, "b2": 0.6, "eps": 0.1}, 1e-5),
        ((64, 256), {"stronger": True}, 2e-3),
        ((5, 9, 1j), {"eps": 0.1}, 1e-5),
    ],
    ids=str,
)
def test_it_follows_its_formula(shape, options, error):
    grads = correlated(12, *shape)
    expected = np.sqrt(max(1, shape[1] / shape[0])) * np.array(list(directions(grads, **options)))
    assert_alike(updates_of(gradtx.scale_by_shampoo(**options), grads), expected, error)


def test_it_follows_its_formula_when_the_gradient_drops():
    grads = correlated(12, 5, 9) * np.where(np.arange(12) < 6, 1, 1e-3)[:, None, None]
    expected = np.sqrt(9 / 5) * np.array(list(directions(grads, eps=0.1)))
    assert np.linalg.norm(expected[6]) < 0.1 * np.linalg.norm(expected[5])
    assert_alike(updates_of(gradtx.scale_by_shampoo(eps=0.1), grads), expected, 1e-5)


@pytest.mark.parametrize(("rms", "scale"), [(None, (1 / 6) ** 0.5), (0.3, 0.3 * 2)])
def test_a_large_matrix_goes_in_padded_blocks(rms, scale):
    grads = correlated(6, 10, 7)
    padded = np.pad(grads, [(0, 0), (0, 2), (0, 1)])
    for row, column in itertools.product((0, 4, 8), (0, 4)):
        block = padded[:, row : row + 4, column : column + 4]
        block[:] = list(directions(block, eps=0.1))
    tx = gradtx.scale_by_shampoo(eps=0.1, block_size=4, consistent_rms=rms)
    assert_alike(updates_of(tx, grads), scale * padded[:, :10, :7], 1e-5)


@pytest.mark.parametrize(
    ("side", "stored"), [(1024, (1, 1024)), (1100, (2, 640)), (50257, (50, 1024))]
)
def test_the_blocks_follow_from_the_shape(side, stored):
    state = jax.eval_shape(gradtx.scale_by_shampoo().init, jax.ShapeDtypeStruct((side, 8), "f"))
    assert state.own.left.shape == (stored[0], 1, stored[1] + 1, stored[1])


@pytest.mark.parametrize("spectrum", [np.ones(200), np.geomspace(1, 1e-9, 200), np.eye(200)[0]])
def test_the_root_is_right_at_any_spectrum(spectrum):
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]
    a = (vectors * spectrum @ vectors.T).astype(np.float32)
    half, eighth = inverse_roots(jnp.asarray(a), True)
    for stronger, ours in enumerate((half, half @ eighth)):
        ratios = np.linalg.eigvals(np.linalg.solve(root(a.astype(float), stronger), ours))
        assert np.abs(ratios - 1).max() < 0.01


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_gradients_scale_does_not_matter(scale):
    tx, grads = gradtx.scale_by_shampoo(eps=0.1), correlated(5, 6, 4)
    assert_alike(updates_of(tx, scale * grads), updates_of(tx, grads), 1e-5)


@pytest.mark.parametrize("options", [{"eps": 0, "stronger": True}, {}], ids=str)
@pytest.mark.parametrize("kind", ["rank one", "one element", "rows of any size", "mostly zero"])
def test_no_gradient_makes_a_large_step(kind, options):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(300, 48, 32))
    grads = {
        "rank one": noise[:, :1, :1] * np.outer(noise[0, :, 0], noise[0, 0]),
        "one element": noise * np.outer(np.eye(48)[0], np.eye(32)[0]),
        "rows of any size": noise * np.geomspace(1e-30, 1e30, 48)[:, None],
        "mostly zero": noise * (np.arange(300) % 290 == 5)[:, None, None],
    }[kind]
    norms = np.linalg.norm(updates_of(gradtx.scale_by_shampoo(b2=0.5, **options), grads), 2, (1, 2))
    last = np.flatnonzero(grads.any((1, 2)))[-1]
    assert 0.99 < norms[last] <= norms.max() < 1.5


@pytest.mark.parametrize("stronger", [False, True])
def test_a_rank_one_gradients_rounding_errors_do_not_take_over(stronger):
    grad = np.outer(*np.random.default_rng(0).normal(size=(2, 256)))
    updates = updates_of(gradtx.scale_by_shampoo(stronger=stronger), np.stack([grad] * 4))
    assert_alike(updates, grad[None] / np.linalg.norm(grad), 0.02)


def test_a_zero_gradient_leaves_the_factors():
    tx, params = gradtx.scale_by_shampoo(), random_tree(0)
    _, state = train(tx, params, gradients(2))
    _, later = train(tx, params, jax.tree.map(jnp.zeros_like, gradients(3)), state)
    assert_close(later.own, state.own, rtol=1e-3)


def test_the_whitening_asks_for_float32_products_and_no_decomposition():
    tx, grad = gradtx.scale_by_shampoo(), jnp.ones((6, 4))
    traced = jax.jit(tx.update).trace(grad, tx.init(grad))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"dot_general.*", text)
    # The two others only measure the result's size.
    assert sum("HIGHEST" not in line for line in products) == 2 < len(products)
    assert "custom_call" not in text


def test_the_optimizer_decays_matrices_and_gives_the_rest_to_adam():
    params, grads = random_tree(0), random_tree(1)
    updates = first_update(gradtx.shampoo(0.1, weight_decay=0.5), params, grads)
    expected = first_update(gradtx.adam(0.1, nesterov=True), params, grads)
    (direction,) = directions(np.asarray(grads["dense"]["kernel"], float)[None])
    expected["dense"]["kernel"] = -0.1 * (direction + 0.5 * np.asarray(params["dense"]["kernel"]))
    assert_close(updates, expected, atol=1e-4)


def test_a_running_job_moves_from_muon_with_its_momentum():
    params = random_tree(0)
    _, old = train(gradtx.muon(0.1), params, gradients(2))
    new = gradtx.adopt_state(gradtx.shampoo(0.1).init(params), old)
    momentum = new[0].inner_states["shampoo"].inner_state[0].beside["momentum"]
    assert_equal(momentum, old[0].inner_states["muon"].inner_state[0])
