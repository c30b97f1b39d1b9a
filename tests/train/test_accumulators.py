"""Microbatches' gradients are added in place, in float32 or with stochastic rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.tokens import mesh_of
from tests.train.losses import stepped
from tests.trees import assert_close, lenient

pytestmark = pytest.mark.compiler

RNG = np.random.default_rng(0)
STACK = (0.3 * RNG.normal(size=(4, 8, 8))).astype("f")
ROWS = RNG.normal(size=(16, 8)).astype("f")


def layer(x, w):
    return jnp.tanh(x @ w.astype(x.dtype)), None


def scanned(w, x, body=layer, **options):
    return jax.lax.scan(body, x, w, **options)[0]


def in_float16(w, x):
    return 1e-6 * scanned(w.astype(jnp.float16), x.astype(jnp.float16)).astype(float)


MODELS = {
    "scanned": scanned,
    "reversed": lambda w, x: scanned(w, x, reverse=True),
    "remat inside": lambda w, x: scanned(w, x, jax.checkpoint(layer)),
    "remat outside": jax.checkpoint(scanned),
    "layers on the last axis": lambda w, x: scanned(w.transpose(2, 0, 1), x[:, :4], halved),
    "used twice": lambda w, x: scanned(w, x) * scanned(w, -x, reverse=True),
    "in a loop over time": lambda w, x: scanned(
        None, x, lambda x, _: (scanned(w, x), None), length=3
    ),
    "float16": in_float16,
}


def halved(x, w):
    return jnp.tanh(x @ w)[:, ::2], None


def loss_of(model):
    return lambda w, x: jnp.mean(model(w, x) * x[:, :1])


def tied(w, x):
    return scanned(w, x) @ w[0].T


@pytest.mark.parametrize("shard", ["state", "params"])
@pytest.mark.parametrize("model", [*MODELS.values(), tied], ids=[*MODELS, "tied"])
def test_the_sum_is_the_whole_batchs_gradient(model, shard):
    oracle, factor = (scanned, 1e-6) if model is in_float16 else (model, 1)
    dp = gradtx.data_parallel(loss_of(model), gradtx.sgd(1 / factor), mesh_of(2), 4, shard=shard)
    state, _ = dp.step(dp.init(STACK), ROWS)
    tolerance = 2e-3 if model is in_float16 else 1e-6
    assert_close(STACK - state.params, jax.grad(loss_of(oracle))(STACK, ROWS), 1e-4, tolerance)


def test_a_stack_that_also_reaches_the_loss_through_a_ref():
    def model(w, x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += x @ w[0]
        return scanned(w, x) + total[...]

    grad, _ = stepped(loss_of(model), STACK, ROWS, 1, microbatches=4, loss_per_microbatch=True)
    assert_close(grad, jax.grad(loss_of(model))(STACK, ROWS), 1e-4, 1e-6)


def test_a_stack_of_no_layers():
    params = {"none": STACK[:0], "all": STACK}
    loss_fn = loss_of(lambda params, x: scanned(params["all"], scanned(params["none"], x)))
    grads, _ = stepped(loss_fn, params, ROWS, 2, microbatches=4)
    assert_close(grads, jax.grad(loss_fn)(params, ROWS), 1e-4, 1e-6)


def scratch(model, tx=None, params=None, **options):
    """The step's temporary memory, in gradients of one stack of 32 layers."""
    stack = jax.ShapeDtypeStruct((32, 128, 128), jnp.float32)
    dp = gradtx.data_parallel(loss_of(model), tx or gradtx.sgd(1.0), mesh_of(1), 4, **options)
    plan = dp.plan(params(stack) if params else stack, jax.ShapeDtypeStruct((4, 128), jnp.float32))
    return (plan.peak - plan.held) / (4 * stack.size)


@pytest.mark.parametrize("name", ["scanned", "remat inside", "remat outside", "used twice"])
def test_no_second_whole_gradient_exists(name):
    assert 1 <= scratch(MODELS[name]) < 1.3


def test_a_frozen_leaf_has_no_accumulator():
    def model(params, x):
        return scanned(params["tuned"], scanned(params["frozen"], x))

    tx = gradtx.chain(gradtx.freeze("frozen"), gradtx.sgd(1.0))
    assert scratch(model, tx, lambda x: {"frozen": x, "tuned": x}) < 1.3


@pytest.mark.parametrize("name", ["scanned", "used twice"])
def test_the_noise_is_that_of_a_model_with_no_scan(name, monkeypatch):
    def noise():
        options = {"microbatches": 4, "noise_scale": True}
        return stepped(loss_of(MODELS[name]), STACK, ROWS + 2, 2, **options)[1]["noise_scale"]

    def unrolled(w, x, reverse=False):
        for own in w[::-1] if reverse else w:
            x, _ = layer(x, own)
        return x

    found = noise()
    monkeypatch.setitem(MODELS, "scanned", unrolled)
    monkeypatch.setitem(globals(), "scanned", unrolled)
    assert_close(found, noise(), 1e-3)


def narrow_error(count, uses=1, mean=0.0):
    """The relative errors of the sums of a stack's and a plain leaf's known gradients."""
    grads = np.random.default_rng(count).normal(mean, 1, (count, 2, 4096)).astype("f")

    def loss_fn(params, x):
        def add(total, pair):
            return total + pair[0] @ pair[1].T, None

        each = params["stack"], x.swapaxes(0, 1)
        stacked = sum(jax.lax.scan(add, jnp.zeros(len(x)), each)[0] for _ in range(uses))
        return stacked.sum() / uses + jnp.sum(x * params["plain"][None])

    dp = gradtx.data_parallel(loss_fn, gradtx.narrow_moments(gradtx.sgd(1.0)), mesh_of(1), count)
    zeros = dict.fromkeys(("stack", "plain"), np.zeros((2, 4096), "f"))
    with lenient():
        state, _ = dp.step(dp.init(zeros), grads)
    exact = -grads.sum(0, dtype=float)
    errors = {name: np.asarray(x, float) - exact for name, x in state.params.items()}
    assert all(abs(x.mean()) <= 4 * x.std() / x.size**0.5 + 1e-9 for x in errors.values())
    return {name: np.linalg.norm(x) / np.linalg.norm(exact) for name, x in errors.items()}


@pytest.mark.parametrize("mean", [0.0, 10.0], ids=["noise", "signal"])
@pytest.mark.parametrize("count", [4, 128])
def test_a_bfloat16_sum_is_unbiased_and_within_two_percent(count, mean):
    for error in narrow_error(count, mean=mean).values():
        assert 0.0005 * count**0.5 < error < min(0.02, 0.002 * count**0.5)


def test_a_sum_of_more_than_128_roundings_is_in_float32():
    assert max(narrow_error(129).values()) < 1e-6
    errors = narrow_error(128, uses=2)
    assert errors["stack"] < 1e-6 < errors["plain"]
