"""A weight whose gradient stops, as an idle expert's does, comes to rest in every format."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests import catalogue
from tests.trees import assert_close, assert_equal, lenient, random_tree, train


def recipe(method):
    """With a learning rate that never falls, so that only the gradient can stop the steps."""
    options = {"learning_rate": lambda step: 1e-3, "momentum": 0.9, "weight_decay": 0.0}
    return gradtx.large_batch_optimizer(64, 1000, method=method, **options)


OPTIMIZERS = {
    "sgd": gradtx.sgd(1e-3, 0.9),
    "nesterov": gradtx.nesterov(1e-3),
    "adagrad": gradtx.adagrad(1e-2),
    "rmsprop": gradtx.rmsprop(1e-3, momentum=0.9),
    "adam": gradtx.adam(1e-3, b2=0.95),
    "adamw": gradtx.adamw(1e-3, weight_decay=0.0),
    "lars": gradtx.lars(1.0),
    "lamb": gradtx.lamb(1e-3),
    "adafactor": gradtx.adafactor(1e-2, 32, momentum=0.9),
    "muon": gradtx.muon(1e-3, beta=0.9),
    "shampoo": gradtx.shampoo(0.02),
    "adascale": gradtx.adascale(1e-3, 4, 0.9),
} | {f"recipe's {method}": recipe(method) for method in ("shampoo", "muon", "adamw")}
STEPS = np.arange(700)
# These normalise the whole matrix, so its other rows' gradients would go on moving an idle one.
OF_MATRICES = {"muon", "shampoo", "recipe's muon", "recipe's shampoo"}


def run(tx, params, gradient_at, steps):
    """The last parameters and state, and the parameters before each step."""

    def step(carry, number):
        grads = jax.tree.map(lambda g, p: g.astype(p.dtype), gradient_at(number), carry[0])
        updates, state = tx.update(grads, carry[1], carry[0], noise=catalogue.NOISE)
        return (gradtx.apply_updates(carry[0], updates), state), carry[0]

    return jax.lax.scan(step, (params, tx.init(params)), jnp.asarray(steps))


def test_every_optimizer_is_listed():
    assert set(catalogue.OPTIMIZERS) <= set(OPTIMIZERS)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_in_every_format_coasts_no_further_than_in_float32(name):
    params, gradient = random_tree(0, (64, 64), scale=0.02), 1 + jnp.abs(random_tree(1, (64, 64)))
    # Idle weights share their 8-bit groups with busy ones, and all gradients have one sign.
    is_idle = np.broadcast_to((np.arange(64) % 2 == 0) | (name in OF_MATRICES), (64, 64))

    def history(tx):
        _, weights = run(tx, params, lambda t: jnp.where(is_idle & (t >= 10), 0, gradient), STEPS)
        return np.asarray(weights)[:, is_idle]

    tx = OPTIMIZERS[name]
    wide, *narrow = map(history, (tx, gradtx.narrow_moments(tx), gradtx.narrow_moments(tx, 8)))
    coasting = np.linalg.norm(wide[-1] - wide[10])
    for weights in (wide, *narrow):
        assert_equal(weights[-1], weights[-100])
        assert np.any(weights[10] != weights[0])
        assert np.linalg.norm(weights[-1] - weights[10]) <= 1.3 * coasting


@pytest.mark.parametrize("name", sorted(OF_MATRICES - {"muon"}))
def test_normalised_steps_do_not_follow_a_stale_momentum(name):
    params, grads = (
        random_tree(seed, dict.fromkeys(["idle", "busy"], (32, 32))) for seed in (0, 1)
    )
    early = grads["idle"].at[0].set(0).at[:, 0].set(0)

    @jax.jit
    def stale_steps(later):
        """From step 10 the gradient is in one corner, so all other movement is the momentum's."""
        late = jnp.zeros((32, 32)).at[0, 0].set(later)
        first = jax.tree.map(lambda x: 0.02 * x, params)
        _, weights = run(
            OPTIMIZERS[name],
            first,
            lambda t: grads | {"idle": jnp.where(t < 10, early, late)},
            STEPS,
        )
        sizes = jnp.linalg.norm(jnp.diff(weights["idle"][:, 1:, 1:], axis=0), axis=(1, 2))
        return sizes[10:].sum() / sizes[9]

    assert stale_steps(0.0) == 0
    # However far the gradient falls, that adds only the 33 steps in which a momentum of 0.9 goes
    # from ten times the gradient to its size: (ln 10 + 1) / (1 − 0.9).
    assert stale_steps(1e-9) < stale_steps(jnp.linalg.norm(early)) + 40


def test_muon_keeps_optaxs_numbers_on_a_gradient_that_stops():
    params = random_tree(0, (32, 32), scale=0.02)
    grads = jnp.zeros((200, 32, 32)).at[:10].set(random_tree(1, (10, 32, 32)))
    with lenient():
        ours, theirs = (train(lib.muon(0.02), params, grads)[0] for lib in (gradtx, optax.contrib))
    assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.compiler
@pytest.mark.usefixtures("optimised")
def test_an_8_bit_adam_weight_with_one_gradient_rests_where_float32s_does():
    tx = gradtx.narrow_moments(gradtx.adam(1e-3, b2=0.95), bits=8)
    is_idle = np.arange(4096) % 32 == 0
    _, weights = run(
        tx, jnp.zeros(4096), lambda t: jnp.where(is_idle & (t > 0), 0.0, 1.0), np.arange(3000)
    )
    assert_equal(weights[-1][is_idle], weights[500][is_idle])
    assert_close(weights[-1][is_idle].mean(), -0.0068, rtol=0.02)


class Moments(NamedTuple):
    first: Any
    second: Any


def belief(g, leaf, *, first, second):
    first = 0.9 * first + 0.1 * g
    second = 0.9 * second + 0.1 * (g - first) ** 2
    return first * jax.lax.rsqrt(second + 1e-30), {"first": first, "second": second}


def unit_momentum_beside_a_lagging_divisor(g, leaf, *, first, second):
    first = 0.9 * first + 0.1 * g
    update = first / leaf.norms(first)[0] + jax.lax.cond(True, lambda: g / (second + 1), lambda: g)
    return update, {"first": first, "second": 0.9 * second + 0.1 * g**2}


@pytest.mark.compiler
@pytest.mark.parametrize("rule", [belief, unit_momentum_beside_a_lagging_divisor])
def test_in_a_users_8_bit_rule_only_what_it_divides_by_stays_above_zero(rule):
    own = gradtx.per_leaf(
        rule, init=lambda leaves: Moments(leaves.full(0), leaves.full(0)), moments=Moments._fields
    )
    is_idle = np.arange(4096) % 32 == 0

    def gradient_at(t):
        return jnp.where(is_idle & (t > 0), 0, jnp.where(t % 2, 1.0, 2.0))

    (_, state), _ = run(gradtx.narrow_moments(own, 8), jnp.zeros(4096), gradient_at, STEPS)
    first, second = (moment.codes[is_idle] for moment in state.inner_state)
    assert not first.any() and second.all()
