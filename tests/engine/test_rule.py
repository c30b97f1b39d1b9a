"""Rules that declare their state, take means, and get arrays as hyperparameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.testing import check_transform
from tests.tokens import mesh_of
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train


@gradtx.declare_state("test", moment="moment", peak="report")
class State(NamedTuple):
    moment: Any
    peak: Any


def with_moment(rule, **options):
    return gradtx.per_leaf(rule, init=lambda leaves: State(leaves.full(0, **options), jnp.ones(())))


@pytest.mark.parametrize("axis", [0, -1, (0, 1), None])
def test_a_mean_over_chosen_axes_is_right_on_shards(axis):
    tx = gradtx.per_leaf(lambda g, leaf: (g - leaf.mean(g, axis), {}))
    x = random_tree(0, (6, 4, 2))
    assert_close(first_update(tx, x, x), x - np.asarray(x).mean(axis, keepdims=True))
    check_transform(tx, [x, x[0]])


def test_a_huge_leafs_mean_over_one_axis():
    tx = gradtx.per_leaf(lambda g, leaf: (g - leaf.mean(g, 1), {}))
    x = random_tree(0, (4096, 2051))
    expected = x - np.asarray(x).mean(1, keepdims=True)
    assert_close(jax.jit(lambda x: first_update(tx, x, x))(x), expected)


def test_a_declared_moment_with_one_number_a_row():
    def rule(g, leaf, *, moment):
        moment = moment + leaf.mean(g * g, -1)
        return g / jnp.sqrt(moment + 1), {"moment": moment}

    tx, params = with_moment(rule, without=lambda shape, axes: [-1]), [random_tree(0, (6, 4))]
    check_transform(tx, params)
    assert gradtx.narrow_moments(tx).init(params).inner_state.moment[0].dtype == jnp.bfloat16
    state = gradtx.data_parallel(lambda p, x: 0.0, tx, mesh_of(2)).init(params)
    assert (state.opt_state.moment[0].shape, gradtx.metrics(state)["peak"]) == ((6, 1), 1)
    assert state.opt_state.moment[0].sharding.spec == jax.P("data")


def test_an_integer_moment_takes_integers_only():
    x = jnp.array([-0.5, 0.5])
    signs = with_moment(lambda g, _, moment: (g, {"moment": moment + (g > 0)}), dtype=jnp.int8)
    assert signs.update(x, signs.init(x))[1].moment.tolist() == [0, 1]
    truncating = with_moment(lambda g, _, moment: (g, {"moment": moment + g}), dtype=jnp.int8)
    with pytest.raises(TypeError, match=r"stored as int8\[2\], which cannot hold .* float32"):
        first_update(truncating, x, x)


def test_a_bad_declaration():
    with pytest.raises(TypeError, match="give a role to each field"):
        gradtx.declare_state("test", moment="moment")(State)
    with pytest.raises(ValueError, match="the role of moment must be"):
        gradtx.declare_state("test", moment="momentum")


RATES = np.linspace(0.01, 0.04, 4, dtype=np.float32)[:, None, None]
STACKED = {"up": (4, 6, 2), "down": (4, 2, 6)}


@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.adamw(RATES),
        lambda lib: lib.adamw(jnp.asarray(RATES), weight_decay=10 * RATES),
        lambda lib: lib.lars(lambda step: RATES * (1 + jnp.float32(step)), trust_coefficient=1.0),
        lambda lib: lib.scale(-RATES),
    ],
)
def test_a_learning_rate_for_each_layer(build):
    params, grads = random_tree(0, STACKED), gradients(4, STACKED)
    with lenient():
        expected = train(build(optax), params, grads)[0]
    assert_close(train(build(gradtx), params, grads)[0], expected)
    check_transform(build(gradtx), params)


def test_a_learning_rate_that_would_change_a_leafs_shape():
    with pytest.raises(ValueError, match=r'^adamw: .* \(4, 1, 1\) does not broadcast to "bias"'):
        first_update(gradtx.adamw(RATES), {"bias": jnp.ones((4, 2))}, {"bias": jnp.ones((4, 2))})


def test_scale_by_layer_follows_the_declared_axis_on_shards_too():
    shapes, factors = (
        {"heads": (4, 4, 2, 4), "second": (4, 4), "plain": (4,)},
        np.float32([1, 2, 3, 4]),
    )
    axes = {"heads": gradtx.Axes(layers=0), "second": gradtx.Axes(layers=1)}
    tx, x = gradtx.scale_by_layer(factors, axes=axes), random_tree(0, shapes)
    by_hand = {"heads": factors[:, None, None, None], "second": factors[None], "plain": 1}
    assert_close(first_update(tx, x, x), jax.tree.map(jnp.multiply, x, by_hand))
    check_transform(tx, x)
    with pytest.raises(ValueError, match=r'^scale_by_layer: .*\(3,\), but the layers of "heads"'):
        gradtx.scale_by_layer(factors[:3], axes=axes).init(x)


def test_scale_by_layer_takes_traced_factors_and_needs_a_leaf_with_layers():
    x = {"blocks": jnp.ones((3, 2)), "head": jnp.ones(2)}

    def scaled(decay):
        tx = gradtx.scale_by_layer([decay**n for n in range(3)], stacked="blocks")
        return first_update(tx, x, x)["blocks"][:, 0]

    assert jax.jit(scaled)(0.5).tolist() == [1, 0.5, 0.25]
    with pytest.raises(ValueError, match="no leaf has layers"):
        experts = gradtx.scale_by_layer([1, 2, 3], axes={"blocks": gradtx.Axes(experts=0)})
        gradtx.chain(experts, gradtx.freeze("head")).init(x)
    with pytest.raises(TypeError, match="not a function"):
        gradtx.scale_by_layer(abs, stacked="blocks")
    frozen = gradtx.chain(gradtx.scale_by_layer([1, 2, 3], stacked="blocks"), gradtx.freeze("b*"))
    assert_close(first_update(frozen, x, x)["head"], x["head"])


def test_a_rule_that_changes_the_shape_is_refused():
    with pytest.raises(TypeError, match=r"shape \(1,\) into one of \(8,\)"):
        first_update(gradtx.per_leaf(lambda g, _: (g * jnp.ones(8), {})), jnp.ones(1), jnp.ones(1))
