"""What `dp.step` is given, and what it must not silently get wrong."""

import gc
import weakref
from types import SimpleNamespace

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.sharding.topology import in_network_order
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal, lenient

ONES = np.ones(8, np.float32)


def total_of(params, x):
    return jnp.mean(x) * sum(leaf.astype(float).sum() for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("shard", ["state", "params"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state._replace(params={"a": jnp.zeros(8), "b": np.zeros(8)}),
        lambda state: state._replace(params=dict.fromkeys("ab", state.params["a"])),
        jax.device_get,
        lambda state: flax.serialization.from_bytes(state, flax.serialization.to_bytes(state)),
    ],
    ids=["new", "tied", "host", "flax"],
)
def test_an_edited_state_trains(edit, shard):
    dp = gradtx.data_parallel(total_of, gradtx.sgd(1.0, 0.0), shard=shard)
    state, _ = dp.step(dp.init({"a": ONES, "b": ONES}), ONES)
    state, _ = dp.step(edit(state), ONES)
    assert_equal(state.params, {"a": -ONES, "b": -ONES})
    assert state.params["a"].is_fully_replicated == (shard == "state")


def test_loss_args_compile_once_and_may_be_the_states_own_arrays():
    traces = []

    def loss_fn(w, x, factor, teacher):
        traces.append(1)
        return factor * jnp.mean(x) * jnp.sum((w - teacher - 1) ** 2)

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.5), shard="params")
    state = dp.init(ONES)
    for factor in (1.0, 0.5):
        state, _ = dp.step(state, ONES, loss_args={"factor": factor, "teacher": state.params})
    assert_close((state.params, len(traces)), (2.5 * ONES, 1))
    assert dp.evaluate(state, [ONES], loss_args={"factor": 1.0, "teacher": 0.5}) == 8
    with pytest.raises(TypeError, match=r"loss_args\['factor'\] is 'high'"):
        dp.step(state, ONES, loss_args={"factor": "high"})


def test_tx_args_give_reduce_on_plateau_a_validation_loss():
    tx = gradtx.chain(gradtx.sgd(1.0), optax.contrib.reduce_on_plateau(0.5, patience=1))
    dp = gradtx.data_parallel(total_of, tx)
    with lenient():
        state = dp.init(0.0)
        for value in (3.0, 4.0, 1.0):
            state, _ = dp.step(state, ONES, tx_args={"value": value})
    assert state.params == -2


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"span_devices": False}], ids=str)
def test_flaxs_fp8_scales_are_overwritten(options):
    model, x = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp), np.ones((16, 4), "f")
    x[5, 2] = 100
    dp = gradtx.data_parallel(lambda v, x: model.apply(v, x).mean(), gradtx.adam(1e-3), **options)
    with lenient():
        state, _ = dp.step(dp.init(model.init(jax.random.key(0), x)), x)
    (scales,) = state.params["_overwrite_with_gradient"].values()
    assert scales["input_amax_history"].max() == 100
    assert_close(state.params["params"]["bias"], np.full(4, -1e-3))


def test_float8_parameters_in_sixteen_parts():
    dp = gradtx.data_parallel(total_of, gradtx.sgd(1.0), microbatches=2)
    _, metrics = dp.step(dp.init(jnp.ones((), jnp.float8_e4m3fn)), np.full(16, 2.0**-7, "f"))
    assert metrics["grad_norm"] == 2.0**-7


def inverse_root(step):
    return 1 / jnp.sqrt(jnp.float32(step))


def test_an_infinite_first_learning_rate():
    with pytest.raises(ValueError, match="the learning rate at step 0 must be"):
        gradtx.data_parallel(total_of, gradtx.sgd(inverse_root)).init(1.0)


@pytest.mark.parametrize("as_accelerator", [False, True])
@pytest.mark.parametrize(
    "tx", [optax.sgd(inverse_root, 0.9), gradtx.nesterov(lambda t: 1 / (1.0 - jnp.float32(t)) - 1)]
)
def test_an_update_that_is_not_finite_is_skipped_and_named(tx, as_accelerator, request):
    if as_accelerator:
        request.getfixturevalue("accelerator_branches")
    dp = gradtx.data_parallel(total_of, tx, max_skips=3)
    state = dp.init(ONES)
    assert ("stablehlo.case" in dp.lower(state, ONES).as_text()) != as_accelerator
    with pytest.raises(FloatingPointError, match="Check the learning rate"):
        for _ in range(6):
            state, _ = dp.step(state, ONES)
    assert_equal(state.params, ONES)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.sgd(0.1), optax.freeze({"a": True, "b": False})),
        optax.partition({0: optax.set_to_zero(), 1: optax.sgd(0.1)}, {"a": 0, "b": 1}),
    ],
)
def test_leaves_that_optax_freezes_have_no_noise_and_no_master_weights(tx):
    def loss_fn(params, x):
        return jnp.mean(100 * params["a"].astype(float) * x[:, 0] + params["b"] * x[:, 1])

    x = np.random.default_rng(0).normal(1, 1, (8, 2)).astype("f")
    dp = gradtx.data_parallel(loss_fn, tx, noise_scale=True)
    state, metrics = dp.step(dp.init({"a": jnp.zeros((), jnp.bfloat16), "b": 0.0}), x)
    variance = x[:, 1].var(ddof=1)
    assert_close(metrics["noise_scale"], variance / (x[:, 1].mean() ** 2 - variance / 8))
    assert state.master is None


def test_the_count_of_examples_is_a_place_to_resume_from():
    tx = gradtx.count_examples(lambda seen: gradtx.sgd(1.0))
    dp = gradtx.data_parallel(total_of, tx, mesh_of(1))
    state = dp.init(0.0)
    state = state._replace(
        opt_state=gradtx.adopt_state(state.opt_state, state.opt_state, examples=2**24)
    )
    for value in (1, np.nan, 1):
        state, _ = dp.step(state, np.full(3, value, "f"))
    assert (int(gradtx.metrics(state)["examples"]), state.params) == (2**24 + 9, -2)
    skipping = gradtx.skip_nonfinite(tx)
    assert gradtx.metrics(skipping.update(np.nan, skipping.init(0.0), weight=5)[1])["examples"] == 5
    with pytest.raises(ValueError, match=r"MultiSteps .* Use gradtx\.accumulate"):
        optax.MultiSteps(tx, 4).init(0.0)


def test_evaluate_lets_go_of_inline_functions():
    dp = gradtx.data_parallel(total_of, gradtx.sgd(1.0))
    state, functions = dp.init(1.0), []
    for _ in range(12):
        function = lambda params, x: total_of(params, x)  # noqa: E731
        assert dp.evaluate(state, [ONES], function) == 1
        functions.append(weakref.ref(function))
    gc.collect()
    assert sum(function() is not None for function in functions) <= 4


@pytest.mark.parametrize("mapped", ["pmap", "shard_map"])
def test_value_and_grad_needs_the_axis_of_a_mapped_function(mapped):
    def run(axis_name):
        function = gradtx.value_and_grad(total_of, axis_name)
        if mapped == "pmap":
            return jax.pmap(function, "data", in_axes=(None, 0))(1.0, ONES[:, None])
        return jax.shard_map(function, mesh=mesh_of(4), in_specs=jax.P(), out_specs=jax.P())(
            1.0, ONES
        )

    with pytest.raises(ValueError, match="pass the axis over which the batch is split"):
        run(None)
    assert np.all(run(())[1] == 1)


@pytest.mark.parametrize("slices", [1, 2])
def test_the_default_mesh_goes_round_a_tpus_ring(slices):
    chips = [
        SimpleNamespace(
            platform="tpu", device_kind="TPU v5 lite", id=8 * s + n, coords=(n % 4, n // 4, 0),
            core_on_chip=0, slice_index=s, process_index=s,
        )
        for n in range(8)
        for s in range(slices)
    ]  # fmt: skip
    for number, ring in enumerate(in_network_order(chips).reshape(slices, 8)):
        assert {chip.slice_index for chip in ring} == {number}
        places = np.array([chip.coords for chip in ring])
        assert np.abs(places - np.roll(places, 1, 0)).sum(1).tolist() == [1] * 8


def test_the_default_mesh_of_a_tpu_pod_has_the_hosts_in_order():
    chips = [
        SimpleNamespace(
            platform="tpu", device_kind="TPU v5 lite", id=n, coords=(n % 4, n // 4, 0),
            core_on_chip=0, slice_index=0, process_index=n % 4 // 2 + 2 * (n // 8),
        )
        for n in range(16)
    ]  # fmt: skip
    assert [x.process_index for x in in_network_order(chips)] == sorted([0, 1, 2, 3] * 4)


def test_curvature_is_probed_at_full_precision(monkeypatch):
    jit, programs = jax.jit, []

    def recording(function, **options):
        def call(*arguments):
            programs.append(jit(function).lower(*arguments).as_text())
            return jit(function, **options)(*arguments)

        return call

    monkeypatch.setattr(jax, "jit", recording)
    gradtx.sharpness(lambda w, x: jnp.mean(jnp.tanh(x @ w) ** 2), jnp.eye(2), np.ones((4, 2)))
    products = [line for text in programs for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_optimizer_is_traced_once_and_its_effects_happen_once():
    traces, calls = [], []

    def update(updates, state, params=None):
        traces.append(None)
        jax.debug.callback(lambda: calls.append(None))
        return updates, state

    # Optax's transforms are traced once more, to find the leaves that they freeze.
    tx = optax.GradientTransformation(lambda params: (), update)
    dp = gradtx.data_parallel(total_of, tx, mesh_of(1))
    jax.block_until_ready(dp.step(dp.init(ONES), ONES))
    jax.effects_barrier()
    assert (len(traces), len(calls)) == (2, 1)
