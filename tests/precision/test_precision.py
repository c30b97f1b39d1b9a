"""Narrow dtypes learn as float32 does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
from tests.catalogue import OPTIMIZERS
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal, first_update, lenient, train

BF16, F16 = jnp.bfloat16, jnp.float16
NARROW = pytest.mark.parametrize("dtype", [BF16, F16])


def after_ones(tx, steps, dtype=BF16, shape=(), **options):
    return train(tx, jnp.ones(shape, dtype), jnp.ones((steps, *shape), dtype), **options)


def test_adams_second_moment_keeps_growing():
    assert_close(after_ones(gradtx.adam(0.0), 3000)[1][0].nu, 0.9503, 1e-4)


def test_adagrads_sum_keeps_growing():
    assert_close(after_ones(gradtx.adagrad(0.0), 5000)[1][0].sum_of_squares, 5000.1)


@pytest.mark.compiler
@pytest.mark.parametrize("apply", [gradtx.apply_updates, optax.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.sgd(0.001),
        gradtx.adam(0.001),
        gradtx.chain(gradtx.sgd(0.01), gradtx.scale(0.1)),
        gradtx.chain(gradtx.sgd(0.01), optax.scale(0.1)),
        gradtx.chain(gradtx.sgd(0.1), gradtx.scale(-1.0), gradtx.sgd(0.01)),
        gradtx.chain(optax.sgd(0.001), gradtx.keep_master_weights()),
        optax.chain(optax.clip(1.0), gradtx.sgd(0.001)),
        gradtx.skip_nonfinite(gradtx.accumulate(gradtx.sgd(0.002), 2)),
        gradtx.partition({"all": gradtx.sgd(0.001)}, "all"),
    ],
)
def test_small_steps_add_up(tx, apply):
    w, _ = after_ones(tx, 100, apply=apply)
    assert (w, w.dtype) == (jnp.array(0.9, BF16), BF16)


def test_small_steps_add_up_without_params_and_in_nnx():
    tx, w = gradtx.sgd(0.001), jnp.ones((), BF16)
    state, update = tx.init(w), jax.jit(tx.update)
    model = nnx.Dict(w=nnx.Param(w))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, nnx.state(m))))
    for _ in range(100):
        updates, state = update(jnp.ones((), BF16), state)
        w = optax.apply_updates(w, updates)
        step(model, optimizer)
    assert w == model.w[...] == jnp.array(0.9, BF16)


@pytest.mark.slow
@NARROW
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_follows_float32(name, dtype):
    rng = np.random.default_rng(0)
    params = jnp.asarray(rng.normal(size=(4, 8)), dtype)
    grads = jnp.asarray(rng.normal(0.3, size=(400, 4, 8)), dtype)
    tx = getattr(gradtx, name)(0.05 if name == "lars" else 3e-4)
    expected, _ = train(tx, params.astype(float), grads.astype(float))
    assert_close(train(tx, params, grads)[0], expected, rtol=float(jnp.finfo(dtype).eps), atol=1e-4)


@pytest.mark.parametrize("later", [gradtx.scale(0.1), optax.scale(0.1)])
@pytest.mark.parametrize(
    "wrapped",
    [
        gradtx.skip_nonfinite(gradtx.sgd(0.1)),
        gradtx.accumulate(gradtx.sgd(0.1), 2),
        optax.chain(gradtx.sgd(0.1)),
    ],
)
def test_a_transform_that_the_master_weights_would_miss_is_refused(wrapped, later):
    after_ones(gradtx.chain(wrapped, later), 2, jnp.float32)
    with pytest.raises(ValueError, match="Move that transform inside the wrapper"):
        after_ones(gradtx.chain(wrapped, later), 2)


def test_weights_set_by_the_user_stay():
    tx = gradtx.sgd(0.001)
    _, state = after_ones(tx, 3)
    w, _ = train(tx, jnp.array(0.5, BF16), jnp.ones(100, BF16), state)
    assert w == jnp.array(0.4, BF16)


def test_float32_leaves_pay_nothing():
    params = {"wide": jnp.ones(1000), "narrow": jnp.ones(10, BF16)}
    held = [leaf.size for leaf in jax.tree.leaves(gradtx.sgd(0.1).init(params))]
    assert held == [1, 10]

    def program(tx):
        return str(jax.make_jaxpr(tx.update)(params["wide"], tx.init(params["wide"])))

    assert program(gradtx.sgd(0.1)) == program(gradtx.scale_by_learning_rate(0.1))


def test_float16_adam_does_not_underflow():
    update = first_update(gradtx.adam(0.001, eps=1e-4), jnp.ones((), F16), jnp.array(0.005, F16))
    assert_close(update, -0.00098, rtol=2e-3)


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function])
@pytest.mark.parametrize("grads", [np.array([300, 400], F16), np.array([3e20, 4e20], np.float32)])
def test_clipping_does_not_overflow(grads, jit):
    tx = gradtx.clip_by_global_norm(1.0)
    assert_close(jit(tx.update)(grads, tx.init(grads))[0], np.array([0.6, 0.8]), rtol=1e-3)


def test_the_norm_of_many_bfloat16_leaves():
    assert_close(gradtx.global_norm([jnp.ones((), BF16)] * 300), 17.3205)


def test_narrow_parameters_with_float32_gradients_and_the_reverse():
    assert train(gradtx.adam(0.001), jnp.ones((), BF16), jnp.ones(100))[0] == jnp.array(0.9, BF16)
    tx = gradtx.sgd(1e-9)
    assert_close(tx.update(jnp.ones((), F16), tx.init(1.0))[0], -1e-9, atol=0)


def test_a_float64_schedule_leaves_float32_leaves_alone():
    with jax.enable_x64():
        params = {
            "single": jnp.ones(2, jnp.float32),
            "double": jnp.ones(2),
            "z": jnp.ones(2, jnp.complex64),
        }
        tx = gradtx.lamb(gradtx.cosine_decay_schedule(0.1, 10), max_grad_norm=1.0)
        updates = first_update(tx, params, params)
    assert all(updates[name].dtype == params[name].dtype for name in params)


def test_stochastic_rounding_keeps_a_slow_average_right():
    _, state = after_ones(gradtx.narrow_moments(gradtx.adam(0.0)), 3000, jnp.float32, (40, 25))
    nu = state.inner_state[0].nu
    assert nu.dtype == BF16
    assert_close(np.mean(nu.astype(float)), 0.9503, rtol=3e-3)
    assert 0 < np.std(nu.astype(float)) < 0.03


def test_stochastic_rounding_keeps_what_is_exact():
    values = jnp.array([0.0, -1.5, 2.0**100, jnp.inf, -jnp.inf, jnp.nan])
    tx = gradtx.narrow_moments(gradtx.trace(0.0))
    np.testing.assert_array_equal(
        tx.update(values, tx.init(values))[1][1].trace.astype(float), values
    )


@NARROW
@pytest.mark.parametrize("shard", ["none", "state", "params"])
def test_data_parallel_keeps_small_steps_of_any_transform(shard, dtype):
    dp = gradtx.data_parallel(
        lambda w, x: jnp.mean(x @ w.astype(float)), optax.adam(1e-4), mesh_of(2), shard=shard
    )
    state = dp.init(jnp.ones(4, dtype))
    with lenient():
        state, metrics = jax.lax.scan(dp.step, state, np.ones((1000, 2, 4), np.float32))
    assert_equal(state.params, jnp.full(4, 0.9, dtype))
    assert state.opt_state[0].nu.dtype == jnp.float32
    assert state.master.is_fully_replicated == (shard == "none")
    assert ("loss_scale" in metrics) == (dtype == F16)


def tiny_float16_loss(w, x):
    return 1e-9 * jnp.mean(jax.checkpoint(lambda w: x.astype(F16) * w.astype(F16))(w).astype(float))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_loss_scaling_saves_tiny_float16_gradients_of_float32_parameters(microbatches):
    rows = np.ones(4, np.float32)
    assert jax.grad(tiny_float16_loss)(0.0, rows) == 0
    dp = gradtx.data_parallel(tiny_float16_loss, gradtx.sgd(1e9), mesh_of(2), microbatches)
    state, metrics = dp.step(dp.init(1.0), rows)
    assert_close(state.params, 0.0, atol=0.01)
    assert_close(metrics["loss"], 1e-9, atol=0)


def test_the_loss_scale_backs_off_grows_and_stays_in_its_bounds():
    scaling = gradtx.LossScaling(initial=8, minimum=2, maximum=16, growth_interval=2)
    dp = gradtx.data_parallel(tiny_float16_loss, gradtx.sgd(1.0), loss_scaling=scaling)
    rows = np.array([np.inf] * 4 + [1] * 10, np.float32)[:, None].repeat(8, 1)
    _, metrics = jax.lax.scan(dp.step, dp.init(1.0), rows)
    assert metrics["loss_scale"].tolist() == [8, 4, 2, 2, 2, 2, 4, 4, 8, 8, 16, 16, 16, 16]


def test_an_overflow_from_the_scale_is_skipped_until_the_scale_fits():
    dp = gradtx.data_parallel(lambda w, x: jnp.mean(w * x), gradtx.sgd(1e-3), mesh_of(1))
    state, metrics = jax.lax.scan(dp.step, dp.init(jnp.zeros((), F16)), np.full((6, 1), 10, F16))
    assert metrics["skipped"][-1] == 3
    assert_close(state.master, -0.03)


def test_data_parallel_descends_in_the_complex_plane():
    dp = gradtx.data_parallel(lambda z, x: jnp.mean(jnp.abs(z - x) ** 2), gradtx.sgd(0.5))
    state, _ = dp.step(dp.init(0j), np.full(8, 3 + 4j, np.complex64))
    assert_close(state.params, np.complex64(3 + 4j))


SLOW = optax.scale_by_schedule(lambda step: 1e-3)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(gradtx.adamw(1.0), SLOW),
        optax.chain(optax.clip(1.0), gradtx.adamw(1.0), optax.scale(0.5)),
        optax.chain(optax.chain(optax.clip(1.0), gradtx.adamw(1.0)), SLOW),
        optax.chain(optax.MultiSteps(gradtx.adamw(1.0), 2), SLOW),
        optax.chain(gradtx.adamw(1.0), gradtx.scale(1e-3)),
        optax.named_chain(("adamw", gradtx.adamw(1.0)), ("slow", SLOW)),
        gradtx.chain(optax.chain(gradtx.adamw(1.0), SLOW)),
    ],
)
def test_a_later_link_of_optaxs_chain_is_refused(tx):
    tx.init(jnp.ones((), jnp.float32))
    with pytest.raises(ValueError, match=r"^adamw: .* Use gradtx\.chain"):
        jax.jit(tx.init)(jnp.ones((), BF16))


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.chain(gradtx.adam(1.0), SLOW),
        optax.chain(SLOW, gradtx.sgd(1.0)),
        optax.chain(optax.chain(SLOW, optax.clip(1.0)), optax.chain(gradtx.sgd(1.0))),
        optax.named_chain(("slow", SLOW), ("sgd", gradtx.sgd(1.0))),
        gradtx.chain(optax.masked(gradtx.sgd(1e-3), True), optax.masked(gradtx.sgd(1.0), False)),
    ],
)
def test_the_ways_out_of_optaxs_chain(tx):
    assert after_ones(tx, 400)[0] == jnp.array(0.6, BF16)


def test_data_parallel_takes_any_optax_chain():
    tx = optax.chain(gradtx.adam(1.0), SLOW)
    dp = gradtx.data_parallel(lambda w, x: jnp.mean(x * w.astype(float)), tx, mesh_of(2))
    state, _ = jax.lax.scan(dp.step, dp.init(jnp.ones((), BF16)), np.ones((400, 2), np.float32))
    assert state.params == jnp.array(0.6, BF16)


def test_frozen_leaves_have_no_master_weights():
    params = {"base": jnp.ones((256, 256), BF16), "head": jnp.ones(2, BF16)}
    tx = gradtx.chain(gradtx.adam(1e-3), gradtx.freeze("base"))
    dp = gradtx.data_parallel(lambda p, x: jnp.mean(x) * gradtx.global_norm(p), tx)
    state, _ = dp.step(dp.init(params), np.ones(8, np.float32))
    for held in (state, (params, tx.init(params))):
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(held)) < params["base"].nbytes + 100
    assert_equal(state.params["base"], params["base"])
    assert_close(state.master["head"], np.full(2, 0.999))


CHANGING_UPDATES = {
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 1e-3),
    "lookahead": lambda tx: optax.lookahead(tx, 5, 0.5),
    "mechanize": optax.contrib.mechanize,
}


@pytest.mark.parametrize("name", CHANGING_UPDATES)
def test_an_optax_wrapper_that_changes_the_updates_is_refused(name):
    tx = gradtx.chain(CHANGING_UPDATES[name](gradtx.adamw(1e-3)))
    tx.init(jnp.ones(()))
    with pytest.raises(ValueError, match=rf"^adamw: .* Optax's {name} .*in float32, or use"):
        tx.init(jnp.ones((), BF16))


def test_data_parallel_takes_schedule_free_with_bfloat16_parameters():
    tx = CHANGING_UPDATES["schedule_free"](gradtx.adamw(1e-3))
    dp = gradtx.data_parallel(lambda w, x: jnp.mean(x * w.astype(float)), tx, mesh_of(2))
    with lenient():
        state, _ = jax.lax.scan(dp.step, dp.init(jnp.ones((), BF16)), np.ones((300, 2), "f"))
    assert_close(state.opt_state.z, 0.7, atol=1e-3)


@pytest.mark.parametrize(
    "wrap",
    [
        optax.flatten,
        optax.contrib.split_real_and_imaginary,
        lambda tx: optax.partition({"all": tx}, "all"),
        lambda tx: optax.apply_if_finite(tx, 1),
        lambda tx: optax.conditionally_mask(tx, lambda step: True),
        lambda tx: optax.conditionally_transform(tx, lambda step: True),
        lambda tx: optax.inject_hyperparams(lambda: tx)(),
    ],
)
def test_optax_wrappers_that_pass_the_updates_on_are_accepted(wrap):
    with lenient():
        assert after_ones(wrap(gradtx.sgd(1e-3)), 400)[0] == jnp.array(0.6, BF16)
