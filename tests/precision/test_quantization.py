"""The 8-bit formats by themselves, seen through a momentum that stores its input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.trees import assert_close, assert_equal, random_tree

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("optimised")]

BF16 = jnp.bfloat16
WIDE, NARROW = gradtx.trace(0.0), gradtx.narrow_moments(gradtx.trace(0.0), bits=8)


def stored(x):
    state = jax.jit(NARROW.update)(x, NARROW.init(x))[1]
    return np.asarray(gradtx.adopt_state(WIDE.init(x), state).trace)


def neighbours(x):
    """The format in float64: the values that a code can have below and above each element's."""
    groups = np.pad(np.asarray(x, float), [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    size, depth = np.abs(groups), np.where((groups < 0).any(-1, keepdims=True), 10, 18)
    with np.errstate(divide="ignore"):
        unit = 2 ** (np.floor(np.log2(size.max(-1, keepdims=True) * 64 / 62)) - depth)
        spacing = np.maximum(2 ** (np.floor(np.log2(size)) - 4), unit)
    ends = np.floor(groups / spacing) * spacing, np.ceil(groups / spacing) * spacing
    return [end.reshape(len(x), -1)[:, : x.shape[1]] for end in ends]


@pytest.mark.parametrize("shape", [(64, 64), (1, 4099), (131, 33)], ids=str)
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("power", [3, 6], ids=["signed", "positive"])
def test_a_value_becomes_one_of_its_two_neighbours(shape, scale, power):
    x = scale * random_tree(0, shape) ** power
    (low, high), found = neighbours(x), stored(x)
    assert ((found == low) | (found == high)).all()
    assert 0.3 < (found == low).mean() < 0.7


def test_a_short_last_group_as_an_accelerator_takes_it(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda default, **others: default())
    x = random_tree(0, (67, 71)) ** 3
    (low, high), found = neighbours(x), stored(x)
    assert ((found == low) | (found == high)).all()


def test_rounding_is_right_on_average_down_to_a_fraction_of_the_smallest_code():
    row = np.float32(np.concatenate([[-1.0], 0.7 ** np.arange(1, 32)]))
    means = stored(jnp.tile(row, (2**16, 1))).mean(0, float)
    assert_close(means, row, rtol=3e-4, atol=6e-6)  # the smallest code is 1e-3


def test_a_stored_value_is_not_rounded_again_when_its_groups_scale_changes():
    x = jnp.asarray(stored(1 + jnp.abs(random_tree(0, (128, 32)))))
    assert_equal(stored(x.at[:, 0].set(37.7))[:, 1:], x[:, 1:])


def test_a_square_never_rounds_to_zero_and_zero_stays():
    x = jnp.full((128, 32), 1e-12).at[:, 0].set(1).at[:, 1].set(0).at[0].set(0)
    wide = gradtx.scale_by_rms(decay=0.0)
    narrow = gradtx.narrow_moments(wide, bits=8)
    state = jax.jit(narrow.update)(jnp.sqrt(x), narrow.init(x))[1]
    assert_equal(gradtx.adopt_state(wide.init(x), state).nu > 0, x > 0)


def test_a_nan_shows_in_its_group_and_no_other():
    x = jnp.ones((64, 64)).at[3, 40].set(jnp.nan).at[5, :32].set(jnp.finfo(jnp.float32).max)
    found = stored(x)
    assert np.argwhere(~np.isfinite(found)).tolist() == [[3, n] for n in range(32, 64)]


def after(tx, params, grad, steps):
    def step(_, carry):
        updates, state = tx.update(grad, carry[1], carry[0])
        return gradtx.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))


def test_a_slow_average_keeps_moving():
    tx, grad = gradtx.scale_by_adam(), 1 + jnp.abs(random_tree(0, (64, 64)))
    _, state = after(gradtx.narrow_moments(tx, 8), grad, grad, 3000)
    ratios = gradtx.adopt_state(tx.init(grad), state).nu / grad**2
    assert_close(ratios.mean(), 1 - 0.999**3000, rtol=5e-3)
    assert ratios.std() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("rate", [2**-20, 1e-4])
@pytest.mark.parametrize("start", [1.0, -1.0])
def test_steps_below_a_corrections_spacing_add_up(rate, start):
    params = jnp.full((64, 64), start, BF16)
    tx = gradtx.narrow_moments(gradtx.sgd(rate), 8)
    moved, state = after(tx, params, jnp.ones_like(params), 5000)
    assert state.inner_state[-1].master.dtype == jnp.int8
    master = gradtx.adopt_state(gradtx.sgd(rate).init(moved), state)[-1].master
    assert_close(start - np.mean(master, dtype=float), 5000 * rate, rtol=5e-3, atol=0)
    assert_close(moved, master, rtol=2**-8)


def test_a_parameter_that_the_user_sets_stays_so():
    tx, params = gradtx.narrow_moments(gradtx.sgd(1e-3), 8), random_tree(0, (64, 64), BF16)
    _, state = after(tx, params, params, 3)
    pruned = jnp.where(params > 0, 2 * params, 0)
    assert_equal(tx.update(jnp.zeros_like(params), state, pruned)[0], jnp.zeros((64, 64)))


def test_a_step_larger_than_the_parameter():
    tx, params = gradtx.narrow_moments(gradtx.sgd(1.0), 8), random_tree(0, (64, 64), BF16)
    grad = random_tree(1, (64, 64), BF16).at[0].set(params[0])
    moved, state = after(tx, params, grad, 1)
    master = gradtx.adopt_state(gradtx.sgd(1.0).init(moved), state)[-1].master
    exact = np.asarray(params, float) - np.asarray(grad, float)
    assert (np.abs(master - exact) <= 2**-7 * np.abs(np.asarray(grad, float)) + 1e-4).all()


@pytest.mark.parametrize("size", [1e-20, 1e-10, 1.0, 1e10])
def test_adam_steps_alike_for_gradients_of_any_size(size):
    tx, params = gradtx.adam(1e-3, eps=1e-8 * max(size, 1e-10)), jnp.zeros((64, 64))
    grad = size * random_tree(0, (64, 64))
    exact, found = (
        after(each, params, grad, 200)[0] for each in (tx, gradtx.narrow_moments(tx, 8))
    )
    assert 0 < jnp.linalg.norm(found - exact) < 0.07 * jnp.linalg.norm(exact)
    assert_close(jnp.abs(found).mean(), jnp.abs(exact).mean(), rtol=0.01, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("is_head", [False, True], ids=["embedding", "head"])
def test_rare_tokens_learn_as_in_float32(is_head):
    """In a head, rare and frequent tokens share their groups."""
    rng, vocabulary = np.random.default_rng(0), 509
    chances = rng.permutation(np.arange(1.0, vocabulary + 1) ** -1.5)
    tokens = rng.choice(vocabulary, (3000, 32), p=chances / chances.sum())
    counts, targets = np.bincount(tokens.ravel(), minlength=vocabulary), rng.normal(size=(509, 32))

    def errors(tx):
        def step(carry, tokens):
            def loss(w):
                rows = (w.T if is_head else w)[tokens]
                return jnp.square(rows - jnp.asarray(targets, jnp.float32)[tokens]).mean()

            updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1])
            return (carry[0] + updates, state), None

        first = jnp.zeros((32, vocabulary) if is_head else (vocabulary, 32))
        (w, _), _ = jax.lax.scan(step, (first, tx.init(first)), tokens)
        return np.square(np.asarray(w.T if is_head else w) - targets).mean(1)

    tx = gradtx.adam(3e-3)
    exact, found, is_rare = errors(tx), errors(gradtx.narrow_moments(tx, 8)), counts < 10
    assert is_rare.sum() > 100 and (counts == 0).any()
    assert_equal(found[counts == 0], exact[counts == 0])
    gains = [(np.square(targets).mean(1) - each)[is_rare].mean() for each in (found, exact)]
    assert_close(*gains, rtol=0.03, atol=0)
