import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from tests.trees import assert_close, gradients, lenient, random_tree, train

RATE = gradtx.linear_schedule(1.0, 0.0, 10)


def after(tx, steps):
    with lenient():
        return gradtx.metrics(train(tx, random_tree(0), gradients(steps))[1])


def test_the_rate_is_the_one_just_applied():
    assert gradtx.metrics(gradtx.adam(RATE).init(0.0)) == {"learning_rate": 1.0}
    assert_close(after(gradtx.adam(RATE), 3), {"learning_rate": 0.8})


def test_the_norm_is_taken_before_clipping_and_found_inside_optax_wrappers():
    inner = optax.chain(optax.masked(gradtx.lamb(RATE, max_grad_norm=0.01), True))
    last = jax.tree.map(lambda g: (g[2] + g[3]) / 2, gradients(4))
    expected = {"learning_rate": 0.9, "grad_norm": optax.tree.norm(last)}
    assert_close(after(optax.MultiSteps(inner, 2), 5), expected)


def test_trust_ratios_are_kept_only_when_asked_for():
    params = {"blocks": jnp.array([[3.0, 4.0], [30.0, 40.0]]), "bias": jnp.ones(2)}
    grads = {"blocks": jnp.array([[0.0, 1.0], [0.0, 2.0]]), "bias": jnp.ones(2)}
    for record, ratios in [(True, {"trust_ratio/blocks": np.array([5.0, 25.0])}), (False, {})]:
        tx = gradtx.scale_by_trust_ratio(exclude="bias", stacked="blocks", record_ratios=record)
        _, state = tx.update(grads, tx.init(params), params)
        assert_close(jax.jit(gradtx.metrics)(state), ratios)


def test_several_rates_are_told_apart():
    groups = {"body": gradtx.sgd(0.25), "head": gradtx.adam(0.5)}
    tx = gradtx.partition(groups, {"dense": "body", "gain": "head"})
    assert after(tx, 1) == {"learning_rate/body": 0.25, "learning_rate/head": 0.5}
    assert after(gradtx.chain(*groups.values()), 1) == {
        "learning_rate": 0.25,
        "learning_rate/2": 0.5,
    }


def test_an_injected_rate_of_an_optax_optimizer():
    assert after(optax.inject_hyperparams(optax.sgd)(0.5), 1) == {"learning_rate": 0.5}
