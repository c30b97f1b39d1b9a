"""gradtx inside Optax's wrappers, and Optax inside gradtx's."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train

MASK = {"dense": {"kernel": True, "bias": False}, "gain": True}
LABELS = {"dense": "a", "gain": "b"}


@pytest.fixture(autouse=True)
def _optax_is_not_strict():
    with lenient():
        yield


def lamb(library):
    return library.lamb(optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.1)


WRAPPERS = {
    "chain": lambda outer, inner: outer.chain(inner.clip_by_global_norm(1.0), lamb(inner)),
    "masked": lambda outer, inner: outer.masked(lamb(inner), MASK),
    "masked to nothing": lambda outer, inner: outer.masked(lamb(inner), False),
    "partition": lambda outer, inner: outer.partition(
        {"a": lamb(inner), "b": inner.sgd(0.1, 0.9), "unused": inner.adam(1.0)}, LABELS
    ),
    "MultiSteps": lambda outer, inner: outer.chain(optax.MultiSteps(lamb(inner), 3)),
    "apply_if_finite": lambda outer, inner: outer.chain(optax.apply_if_finite(lamb(inner), 3)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("outer", "inner"), [(optax, gradtx), (gradtx, optax), (gradtx, gradtx)])
def test_mixing_changes_nothing(wrapper, outer, inner):
    params, grads = random_tree(0), gradients(9)
    expected, _ = train(WRAPPERS[wrapper](optax, optax), params, grads)
    assert_close(train(WRAPPERS[wrapper](outer, inner), params, grads)[0], expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sgd", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.0}),
        ("nesterov", {}),
        ("adagrad", {}),
        ("rmsprop", {"momentum": 0.5}),
        ("adam", {}),
        ("adafactor", {"momentum": 0.5}),
        ("adamw", {"exclude": "*/bias"}),
        ("lars", {"weight_decay": 0.1, "denominator": "sum_of_norms", "max_ratio": 1}),
        ("lamb", {"exclude": ["gain"], "min_ratio": 0.1, "max_ratio": 10, "max_grad_norm": 1.0}),
    ],
)
def test_inject_hyperparams(name, arguments):
    params, grads, make = random_tree(0), gradients(5), getattr(gradtx, name)
    rate = optax.linear_schedule(0.1, 0.01, 5)
    static = ["min_dim_size_to_factor"] if name == "adafactor" else []
    result, state = train(optax.inject_hyperparams(make, static)(rate, **arguments), params, grads)
    assert_close(result, train(make(rate, **arguments), params, grads)[0], 1e-4)
    assert_close(gradtx.metrics(state)["learning_rate"], rate(4))


def test_an_injected_rate_can_be_changed_and_the_state_donated():
    tx = optax.inject_hyperparams(gradtx.nesterov)(0.1, 0.0)
    update = jax.jit(tx.update, donate_argnums=1)
    _, state = update(1.0, tx.init(jnp.zeros(())))
    updates, _ = update(1.0, optax.tree.set(state, learning_rate=jnp.float32(0.5)))
    assert updates == -0.5


def test_vectors_is_not_mistaken_for_a_schedule():
    params = random_tree(0)
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(gradtx.lamb)(0.1, exclude=gradtx.vectors).init(params)
    tx = optax.inject_hyperparams(gradtx.lamb, "exclude")(0.1, exclude=gradtx.vectors)
    expected = first_update(gradtx.lamb(0.1, exclude=gradtx.vectors), params, params)
    assert_close(first_update(tx, params, params), expected, 1e-4)


def test_a_pattern_may_match_only_what_an_outer_mask_hides():
    params = random_tree(0)
    for library in (optax, gradtx):
        tx = library.masked(gradtx.lamb(0.1, exclude="*/bias"), MASK)
        expected = first_update(optax.masked(optax.lamb(0.1), MASK), params, params)
        assert_close(first_update(tx, params, params), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tree_map_params_finds_the_moments(dtype):
    params, tx = random_tree(0, dtype=dtype), gradtx.adamw(0.1, exclude="*/bias")
    marks = jax.tree.map(lambda _: "marked", params)
    state = optax.tree_map_params(tx, lambda _, mark: mark, tx.init(params), marks)
    assert (state[0].mu, state[0].nu, state[0].count) == (marks, marks, 0)


def test_tree_get_reads_the_state():
    _, state = train(gradtx.adam(0.1), random_tree(0), gradients(3))
    assert optax.tree.get(state, "count") == 3


def test_keywords_reach_the_transforms_that_take_them():
    def update(updates, state, params=None, *, boost, **_):
        return jax.tree.map(jnp.multiply, updates, boost), state

    boosting = optax.GradientTransformationExtraArgs(lambda _: (), update)
    inner = gradtx.masked(boosting, "a", mask_compatible_extra_args=True)
    for library in (optax, gradtx):
        tx = library.chain(gradtx.chain(optax.scale(2.0), inner), gradtx.sgd(1.0))
        ones = {"a": 1.0, "b": 1.0}
        updates, _ = tx.update(ones, tx.init(ones), boost={"a": 3.0, "b": 5.0})
        assert updates == {"a": -6.0, "b": -2.0}


def test_a_wrapped_update_is_not_bypassed():
    tx = gradtx.sgd(1.0)

    @functools.wraps(tx.update)
    def doubled(updates, state, params=None):
        return tx.update(2 * updates, state, params)

    assert (
        first_update(gradtx.chain(optax.GradientTransformation(tx.init, doubled)), 0.0, 1.0) == -2
    )
