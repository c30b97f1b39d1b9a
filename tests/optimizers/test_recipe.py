"""`large_batch_optimizer` is the chain that its formula describes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train

pytestmark = pytest.mark.usefixtures("quick_compiles")


def rates(tx, steps):
    def step(state, _):
        state = tx.update(1.0, state, 1.0)[1]
        return state, gradtx.metrics(state)["learning_rate"]

    return jax.lax.scan(step, tx.init(1.0), length=steps)[1]


def rise_and_fall(peak):
    return lambda step: peak * jnp.minimum((step + 1) / 21, (100 - step) / 80)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, lambda: muon(rise_and_fall(0.018), 0.82, 1.2)),
        ({"batch_size": 16}, lambda: muon(rise_and_fall(0.004), 0.82, 1.2)),
        (
            {"total_steps": 40_000, "warmup_steps": 0, "decay_steps": 0},
            lambda: muon(0.0009, 0.95, 0.06),
        ),
        (
            {"learning_rate": lambda step: 0.1, "momentum": 0.5, "weight_decay": 0},
            lambda: muon(0.1, 0.5, 0),
        ),
        (
            {"method": "adamw", "learning_rate": 0.05},
            lambda: optax.nadamw(
                rise_and_fall(0.05), 0.82, 0.95, 1e-12, weight_decay=1.2, mask=MATRICES
            ),
        ),
    ],
)
def test_it_equals_its_formula_built_from_optax(options, steps):
    tx = gradtx.large_batch_optimizer(**{"batch_size": 8192, "total_steps": 100} | options)
    params, grads = random_tree(0), gradients(30)
    with lenient():
        expected, _ = train(optax.chain(optax.clip_by_global_norm(1e-3), steps()), params, grads)
    assert_close(train(tx, params, grads)[0], expected, rtol=1e-4, atol=2e-5)


MATRICES = {"dense": {"kernel": True, "bias": False}, "gain": False}


def muon(rate, beta, decay):
    adam = {"adam_b1": beta, "adam_b2": 0.95}
    return optax.contrib.muon(
        rate, beta=beta, eps=1e-12, weight_decay=decay, consistent_rms=0.6, **adam
    )


def test_the_rate_rises_holds_and_falls():
    tx = gradtx.large_batch_optimizer(8, 8, learning_rate=6.0, warmup_steps=2, decay_steps=3)
    assert_close(rates(tx, 9), np.array([2, 4, 6, 6, 6, 6, 4, 2, 0]))


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_every_step_of_a_very_short_run_moves_and_none_erases(steps):
    each = rates(gradtx.large_batch_optimizer(10**6, steps), steps)
    assert each.min() > 0 and each.max() <= 0.0361


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_steps": 0}, "total_steps must be"),
        ({"warmup_steps": 101}, "do not fit"),
        ({"decay_steps": 101}, "do not fit"),
        ({"learning_rate": lambda step: 1.0, "warmup_steps": 5}, "its own warm-up"),
        ({"momentum": 1}, "momentum must be"),
        ({"method": "lion"}, "method must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"^large_batch_optimizer: .*{message}"):
        gradtx.large_batch_optimizer(**{"batch_size": 64, "total_steps": 100} | options)


@pytest.mark.parametrize("method", ["muon", "adamw"])
def test_only_true_matrices_decay(method):
    shapes = {
        "kernel": (2, 2),
        "bias": (2, 2),
        "shift": (2, 1, 1),
        "table": (2, 2),
        "gains": (2, 2),
    }
    params = random_tree(0, shapes)
    tx = gradtx.large_batch_optimizer(64, 100, method=method, exclude="table", stacked="gains")
    updates = first_update(tx, params, jax.tree.map(jnp.zeros_like, params))
    assert [path for path, update in updates.items() if update.any()] == ["kernel"]
