"""The algorithms against float64 NumPy, over many steps under a changing rate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests import formulas
from tests.trees import assert_close, first_update, gradients, random_tree, train

STEPS = 200


def rate(step):
    return 0.02 * (1.1 + jnp.sin(jnp.asarray(step, float) / 7))


def by_formula(formula, params, grads, **arguments):
    def one_leaf(w, gs):
        wide = np.complex128 if np.iscomplexobj(w) else np.float64
        rates = 0.02 * (1.1 + np.sin(np.arange(len(gs)) / 7))
        steps = zip(range(1, len(gs) + 1), rates, np.asarray(gs, wide), strict=True)
        return formula(np.asarray(w, wide), steps, **arguments)

    return jax.tree.map(one_leaf, params, grads)


CASES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("sgd", {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("adagrad", {}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 0.1, "eps_in_sqrt": False}),
    ("rmsprop", {}),
    ("rmsprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}),
    ("adam", {}),
    ("adamw", {"b1": 0.8, "b2": 0.95, "eps": 0.01, "weight_decay": 0.1}),
    ("lamb", {"weight_decay": 0.1}),
    ("lamb", {"min_ratio": 2.0, "max_ratio": 3.0}),
    ("lars", {"weight_decay": 0.1, "trust_coefficient": 0.1, "eps": 0.01}),
    ("lars", {"weight_decay": 0.5, "trust_coefficient": 0.1, "denominator": "sum_of_norms"}),
    ("lars", {"trust_coefficient": 0.1, "max_ratio": 0.05}),
]


def formula_for(name):
    return getattr(formulas, {"adamw": "adam"}.get(name, name))


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_optimizer_follows_its_formula(name, arguments):
    params, grads = random_tree(0), gradients(STEPS)
    result, _ = train(getattr(gradtx, name)(rate, **arguments), params, grads)
    assert_close(result, by_formula(formula_for(name), params, grads, **arguments), 1e-4, 2e-5)


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
@pytest.mark.parametrize("dtype", [jnp.float64, jnp.complex128])
def test_wide_leaves_keep_their_precision(name, arguments, dtype):
    with jax.enable_x64():
        turn = 0.6 + 0.8j if dtype == jnp.complex128 else 1.0
        params = jax.tree.map(lambda w: w * turn, random_tree(0, dtype=dtype))
        grads = jax.tree.map(lambda g: g * turn**2, gradients(20, dtype=dtype))
        result, _ = train(getattr(gradtx, name)(rate, **arguments), params, grads)
    assert result["gain"].dtype == dtype
    assert_close(result, by_formula(formula_for(name), params, grads, **arguments), 1e-11, 1e-12)


@pytest.mark.parametrize("debias", [False, True])
def test_averaged_momentum(debias):
    params, grads = random_tree(0), gradients(STEPS)
    tx = gradtx.chain(gradtx.ema(0.9, debias), gradtx.scale_by_learning_rate(rate))
    expected = by_formula(formulas.averaged_momentum, params, grads, decay=0.9, debias=debias)
    assert_close(train(tx, params, grads)[0], expected)


def test_nesterov_takes_its_gradient_at_the_look_ahead_point():
    curvature, momentum = np.array([1.0, 5.0, 20.0]), 0.9
    w, v = np.ones(3), 0.0
    tx = gradtx.nesterov(rate, momentum)
    params = jnp.ones(3)
    state = tx.init(params)
    for step in range(60):
        v = momentum * v + float(rate(step)) * curvature * (w - momentum * v)
        w = w - v
        updates, state = tx.update(jnp.asarray(curvature, jnp.float32) * params, state)
        params = gradtx.apply_updates(params, updates)
        assert_close(params, w - momentum * v)
        assert_close(gradtx.nesterov_weights(params, state), w)


def test_the_two_nesterov_forms_agree_only_at_a_constant_rate():
    params, grads = random_tree(0), gradients(20)

    def gap(rate):
        inside = train(gradtx.nesterov(rate, 0.9), params, grads)[0]
        outside = train(gradtx.sgd(rate, 0.9, nesterov=True), params, grads)[0]
        return float(gradtx.global_norm(jax.tree.map(jnp.subtract, inside, outside)))

    assert gap(0.02) < 1e-5 < 0.1 < gap(rate)


def test_lamb_moves_each_layer_by_the_rate_times_its_norm():
    params = random_tree(0)
    updates = first_update(gradtx.lamb(0.1, weight_decay=0.3), params, random_tree(1))
    sizes = jax.tree.map(np.linalg.norm, updates)
    assert_close(sizes, jax.tree.map(lambda w: 0.1 * np.linalg.norm(w), params))


def test_lamb_clips_before_its_moments():
    params, grads = random_tree(0), gradients(30)
    sizes = np.sqrt(sum((np.reshape(g, (30, -1)) ** 2).sum(1) for g in jax.tree.leaves(grads)))
    clipped = jax.tree.map(lambda g: (np.asarray(g).T / np.maximum(sizes, 1)).T, grads)
    result, _ = train(gradtx.lamb(rate, max_grad_norm=1.0), params, grads)
    assert_close(result, by_formula(formulas.lamb, params, clipped), 1e-4)


@pytest.mark.parametrize("make", [gradtx.lamb, gradtx.lars])
def test_a_zero_norm_gives_a_ratio_of_one(make):
    params = {"new": jnp.zeros(2), "idle": jnp.ones(2)}
    updates = first_update(make(0.5), params, {"new": jnp.ones(2), "idle": jnp.zeros(2)})
    assert_close(updates, {"new": np.full(2, -0.5), "idle": np.zeros(2)})


def test_excluded_leaves_get_neither_decay_nor_ratio():
    params, grads = random_tree(0), gradients(20)
    result, _ = train(gradtx.lamb(rate, weight_decay=0.2, exclude=gradtx.vectors), params, grads)
    plain = by_formula(formulas.adam, params, grads, eps=1e-6)
    plain["dense"]["kernel"] = by_formula(formulas.lamb, params, grads, weight_decay=0.2)["dense"][
        "kernel"
    ]
    assert_close(result, plain, 1e-4)


def test_the_lars_papers_form_honours_both_masks():
    params = dict.fromkeys(["both", "decayed", "scaled", "neither"], jnp.array([3.0, 4.0]))
    tx = gradtx.lars(
        1.0, 0.5, ["both", "decayed"], 1.0, 0.0, ["both", "scaled"], denominator="sum_of_norms"
    )
    updates = first_update(tx, params, dict.fromkeys(params, jnp.array([0.0, -2.5])))
    expected = {"both": [-1.5, 0.5], "decayed": [-1.5, 0.5], "scaled": [0, 5], "neither": [0, 2.5]}
    assert_close(updates, {name: np.array(value) for name, value in expected.items()})
    params["both"] = 2 * params["both"]
    updates = first_update(tx, params, dict.fromkeys(params, jnp.array([0.0, -2.5])))
    assert_close(updates["both"], -10 / 7.5 * np.array([3.0, 1.5]))


@pytest.mark.parametrize(
    "make",
    [
        lambda **stacked: gradtx.lamb(rate, weight_decay=0.1, **stacked),
        lambda **stacked: gradtx.lamb(rate, weight_decay=0.1, exclude=gradtx.vectors, **stacked),
        lambda **stacked: gradtx.lars(rate, 0.1, denominator="sum_of_norms", **stacked),
        lambda **stacked: gradtx.adamw(rate, weight_decay=0.1, exclude=gradtx.vectors, **stacked),
    ],
)
def test_stacked_layers_equal_the_same_layers_unstacked(make):
    layer = {"kernel": (4, 3), "bias": (3,), "gain": ()}
    shapes = {"blocks": [layer] * 3, "head": (3, 2)}
    params, grads = random_tree(0, shapes), gradients(10, shapes)

    def stack(tree, axis=0):
        return tree | {"blocks": jax.tree.map(lambda *x: jnp.stack(x, axis), *tree["blocks"])}

    stacked, _ = train(make(stacked="blocks/*"), stack(params), stack(grads, axis=1))
    assert_close(stacked, stack(train(make(), params, grads)[0]))


def test_two_stacked_axes():
    params = jnp.array([[[3.0, 4.0], [30.0, 40.0]], [[6.0, 8.0], [0.3, 0.4]]])
    updates = first_update(gradtx.lamb(0.1, stacked=2), params, jnp.ones_like(params))
    assert_close(np.linalg.norm(updates, axis=-1), np.array([[0.5, 5.0], [1.0, 0.05]]))
