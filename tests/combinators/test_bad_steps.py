import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal, gradients, lenient, random_tree, train

P = jax.P
ADAM = gradtx.adamw(gradtx.linear_schedule(0.1, 0.0, 10), weight_decay=0.1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e21])
@pytest.mark.parametrize("inner", [ADAM, optax.adam(0.1)], ids=["gradtx", "optax"])
def test_bad_steps_are_as_if_they_never_came(inner, bad):
    params, grads = random_tree(0), gradients(8)
    clean = jax.tree.map(lambda g: g[np.array([0, 1, 6, 7])], grads)
    grads["dense"]["bias"] = grads["dense"]["bias"].at[2:6, 1].set(bad)
    with lenient():
        result, state = train(gradtx.skip_nonfinite(inner), params, grads)
        assert_close((result, state.inner_state), train(inner, params, clean), 1e-6, 1e-7)
    assert (gradtx.metrics(state)["skipped"], gradtx.metrics(state)["skipped_in_a_row"]) == (4, 0)


def test_an_accelerator_skips_with_no_branch(accelerator_branches):
    tx, params = gradtx.skip_nonfinite(ADAM), jnp.ones(3)
    update, first = jax.jit(tx.update), tx.init(params)
    assert "stablehlo.case" not in update.lower(params, first, params).as_text()
    updates, state = update(params.at[1].set(jnp.nan), first, params)
    assert_equal((updates, state.inner_state), (np.zeros(3), first.inner_state))
    updates, state = update(params, state, params)
    assert_close((updates, state.inner_state), ADAM.update(params, first.inner_state, params))


def test_a_derivative_through_a_skipped_step_is_finite_on_an_accelerator(accelerator_branches):
    def last_weight(rate):
        tx, w = gradtx.skip_nonfinite(gradtx.sgd(rate)), 0.0
        for grad in (1.0, jnp.nan, 5.0):
            w += jax.jit(tx.update)(grad, tx.init(w))[0]
        return w

    assert jax.grad(last_weight)(0.1) == -6


def test_none_ever_gets_through():
    params, tx = jnp.ones(2, jnp.bfloat16), gradtx.skip_nonfinite(ADAM)
    result, state = train(tx, params, jnp.full((5000, 2), jnp.nan))
    assert_equal((result, state.inner_state), (params, ADAM.init(params)))
    assert gradtx.metrics(state)["skipped_in_a_row"] == 5000


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.accumulate(gradtx.skip_nonfinite(gradtx.sgd(1.0)), 2),
        gradtx.skip_nonfinite(gradtx.accumulate(gradtx.sgd(1.0), 2)),
    ],
    ids=["inside", "outside"],
)
def test_later_windows_train(tx):
    w, state = train(tx, jnp.zeros(()), jnp.array([jnp.nan, 1, 1, 1, 1, 1]))
    assert (w, gradtx.metrics(state)["skipped"]) == (-2, 1)


def test_a_call_with_only_padding_is_not_a_bad_step():
    tx = gradtx.skip_nonfinite(gradtx.accumulate(gradtx.sgd(1.0), 2))
    _, state = tx.update(jnp.nan, tx.init(0.0), weight=0)
    updates, state = tx.update(3.0, state, weight=5)
    assert (updates, gradtx.metrics(state)["skipped"]) == (-3, 0)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.shard_optimizer(gradtx.skip_nonfinite(ADAM), "data", param_specs=P("data")),
        gradtx.skip_nonfinite(gradtx.shard_optimizer(ADAM, "data", param_specs=P("data"))),
        gradtx.skip_nonfinite(ADAM),
    ],
    ids=["inside", "outside", "alone"],
)
def test_every_shard_skips_a_nan_on_one(tx, check_vma):
    def step(grads, params):
        updates, state = tx.update(grads, tx.init(params), params)
        return updates, jnp.stack([state.skips.skipped, state.inner_state[0].count])[None]

    mapped = jax.shard_map(
        step, mesh=mesh_of(4), in_specs=P("data"), out_specs=P("data"), check_vma=check_vma
    )
    updates, counts = jax.jit(mapped)(jnp.ones(8).at[5].set(jnp.nan), jnp.ones(8))
    assert_equal((updates, counts), (np.zeros(8), np.array([[1, 0]] * 4)))


def test_a_spike_is_skipped_but_a_lasting_rise_is_not():
    tx = gradtx.skip_nonfinite(gradtx.sgd(1.0), spike_factor=5)
    w, state = train(tx, jnp.zeros(()), jnp.ones(40).at[20].set(1000).at[30].set(4))
    assert (w, gradtx.metrics(state)["skipped"]) == (-42, 1)
    _, state = train(tx, w, jnp.full(30, 100.0), state)
    assert 5 < gradtx.metrics(state)["skipped"] < 15
    assert gradtx.metrics(state)["skipped_in_a_row"] == 0


def with_statistics(w, x, model_state):
    return jnp.mean(x[:, :8] @ w), {"total": model_state["total"] + x[:, 8].mean()}


@pytest.mark.parametrize("shard", ["none", "state", "params"])
@pytest.mark.parametrize(("column", "bad"), [(3, np.nan), (3, 1e22), (8, np.inf)])
def test_data_parallel_skips_by_default(shard, column, bad):
    dp = gradtx.data_parallel(with_statistics, ADAM, shard=shard)
    rows = np.ones((8, 9), np.float32)
    state, _ = dp.step(dp.init(jnp.ones(8), model_state={"total": 0.0}), rows)
    before = jax.tree.map(np.array, state)
    rows[5, column] = bad
    state, metrics = dp.step(state, rows)
    assert_equal(state._replace(step=1, skips=before.skips), before)
    assert (state.step, metrics["skipped"]) == (2, 1)


def mean_product(w, x):
    return jnp.mean(w * x)


GOOD, BAD = np.ones(8, np.float32), np.full(8, np.nan, np.float32)


def test_data_parallel_raises_after_exactly_max_skips_in_a_row():
    dp = gradtx.data_parallel(mean_product, gradtx.sgd(1.0), max_skips=4)
    state = dp.init(0.0)
    for rows in [GOOD, BAD, BAD, BAD, GOOD, GOOD, BAD, BAD, BAD, BAD]:
        state, _ = dp.step(state, rows)
    with pytest.raises(FloatingPointError, match=r"data_parallel: the last 4 steps, up to step 10"):
        dp.step(state, GOOD)
    assert state.params == -3


def test_data_parallel_rarely_waits_for_the_device(monkeypatch):
    dp = gradtx.data_parallel(mean_product, gradtx.sgd(1.0), mesh_of(1))
    state, reads = dp.init(0.0), []
    array_type = type(state.step)
    for name in ("__int__", "__bool__", "__float__", "__array__", "item", "block_until_ready"):
        original = getattr(array_type, name)
        monkeypatch.setattr(
            array_type, name, lambda *args, read=original: reads.append(1) or read(*args)
        )
    for _ in range(100):
        state, _ = dp.step(state, GOOD)
    assert len(reads) == 5  # two counts before steps 2 and 52, and one before the first


def test_data_parallel_can_skip_spikes_or_nothing():
    def final(rows, **options):
        dp = gradtx.data_parallel(mean_product, gradtx.sgd(1.0), **options)
        return jax.lax.scan(dp.step, dp.init(0.0), np.array(rows))[0].params

    assert final([GOOD] * 12 + [100 * GOOD], spike_factor=10) == -12
    assert np.isnan(final([BAD], skip_nonfinite=False))


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("width", "bits"), [(16, 32), (512, 8)])
def test_100_000_steps_in_bfloat16_with_bad_steps_end_like_float32(width, bits):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4096, 8)).astype(np.float32)
    targets = np.sin(inputs @ rng.normal(size=8) / 3) + 0.1 * rng.normal(size=4096)
    inputs, targets = jnp.asarray(inputs), jnp.asarray(targets, jnp.float32)
    start = random_tree(1, {"hidden": (8, width), "out": (width,)}, scale=0.3)
    start["out"] *= (16 / width) ** 0.5
    rows = rng.integers(0, 4096, (100_000, 16))
    poison = rng.choice([1, np.nan, np.inf], (100_000, 1), p=[0.998, 0.001, 0.001]).repeat(16, 1)

    def loss_fn(params, batch):
        x = (inputs[batch["rows"]] * batch["factor"][:, None]).astype(params["out"].dtype)
        guesses = (jnp.tanh(x @ params["hidden"]) @ params["out"]).astype(jnp.float32)
        return jnp.mean((guesses - targets[batch["rows"]]) ** 2)

    def final_loss(params):
        return loss_fn(params, {"rows": np.arange(4096), "factor": np.ones(4096, np.float32)})

    def run(dtype, factors):
        rate = gradtx.warmup_cosine_decay_schedule(0.0, 3e-4, 1000, 100_000)
        tx = gradtx.adamw(rate)
        tx = gradtx.narrow_moments(tx, 8) if bits == 8 and dtype == jnp.bfloat16 else tx
        dp = gradtx.data_parallel(loss_fn, tx, mesh_of(1))
        state = dp.init(jax.tree.map(lambda w: w.astype(dtype), start))
        batches = {"rows": rows, "factor": factors.astype(np.float32)}
        return jax.lax.scan(lambda s, b: (dp.step(s, b)[0], None), state, batches)[0]

    clean, rough = run(jnp.float32, np.ones_like(poison)), run(jnp.bfloat16, poison)
    assert rough.master["hidden"].dtype.itemsize == bits // 8
    assert rough.skips.skipped == (poison[:, 0] != 1).sum() > 150
    assert final_loss(clean.params) < 0.05 * final_loss(start)
    assert_close(final_loss(rough.params), final_loss(clean.params), rtol=0.01, atol=0)
