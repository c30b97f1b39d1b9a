"""`microbatches="auto"`, and a plan's advice. The tests give the CPU a memory limit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.train import fitting, plan
from tests.tokens import mesh_of
from tests.trees import assert_close

W = (0.1 * np.random.default_rng(0).normal(size=(4, 64, 64))).astype("f")
X = np.random.default_rng(1).normal(size=(24, 256, 64)).astype("f")


def loss_fn(w, x):
    return jax.lax.scan(lambda x, own: (jnp.tanh(x @ own), None), x, w)[0].mean()


def trainer(microbatches, loss=loss_fn, **options):
    return gradtx.data_parallel(loss, gradtx.sgd(1.0), mesh_of(2), microbatches, **options)


@pytest.fixture
def limit(monkeypatch):
    return lambda capacity: monkeypatch.setattr(plan, "capacity_of", lambda mesh: round(capacity))


@pytest.mark.compiler
def test_auto_takes_the_fewest_that_fit_and_compiles_at_most_four_times(limit):
    peaks = [trainer(count).plan(W, X).peak for count in (2, 3)]
    limit(np.mean(peaks))
    dp, events = trainer("auto"), []
    state = dp.init(W)

    def record(event, duration, fun_name="", **_):
        events.extend([event] * (event.endswith("backend_compile_duration") and "step" in fun_name))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        state, _ = dp.step(state, X)
        assert_close(state.params, W - jax.grad(loss_fn)(W, X))
        dp.step(state, X)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert 2 <= len(events) <= 4
    assert (dp.plan(W, X).microbatches, dp.plan(W, X[:8]).microbatches) == (3, 1)
    assert_close(jax.jit(dp.step)(dp.init(W), X)[1]["loss"], loss_fn(W, X))


@pytest.mark.parametrize("seed", range(20))
def test_the_search_is_exact_for_a_peak_that_grows_with_the_microbatch(seed):
    rng, tried = np.random.default_rng(seed), []
    examples, held, fixed, each = rng.choice([1, 7, 48, 64, 360]), *rng.uniform(0, 10, 3)
    room = held + fixed + each * rng.uniform(1, 1.2 * examples)

    def peak_at(size):
        return held + fixed + each * size

    sizes = [n for n in range(1, examples + 1) if not examples % n]
    size = fitting.largest_size(
        dict.fromkeys(sizes, held), lambda n: tried.append(n) or peak_at(n), room
    )
    assert size == max(n for n in sizes if peak_at(n) <= room)
    assert len(tried) <= 4 and max(tried) <= max(size, *sizes[:2])


@pytest.mark.parametrize(
    ("gradient", "best"),
    [(lambda n: 34 if n < 4 else 17, 8), (lambda n: 43 if n < 32 else 0, 32)],
    ids=["float32 above a count", "none with one microbatch"],
)
def test_the_search_knows_that_fewer_microbatches_may_need_smaller_accumulators(gradient, best):
    fixed = {n: 45 + gradient(n) for n in (1, 2, 4, 8, 16, 32)}
    assert fitting.largest_size(fixed, lambda n: fixed[n] + 5 + 0.7 * n, 75) == best


def test_auto_keeps_the_groups_that_a_loss_needs(limit):
    def grouped(w, x):
        return loss_fn(w, x.reshape(-1, 4, *x.shape[1:]).mean(1))

    limit(1.06 * trainer(3, grouped).plan(W, X).peak)
    assert trainer("auto", grouped).plan(W, X).microbatches == 3


def test_with_no_limit_there_is_one_microbatch():
    assert trainer("auto").plan(W, X).microbatches == 1


def normalised(w, x, model_state):
    mean = (x @ w[0]).mean(0, keepdims=True)
    return ((x @ w[0] - mean) @ w[1]).sum(), mean


def marked_dropout(w, x):
    drop = gradtx.per_example(lambda x: x * jax.random.uniform(jax.random.key(0), x.shape))
    return loss_fn(w, drop(x @ w[0]))


@pytest.mark.parametrize(
    ("loss", "given", "cause"),
    [
        (normalised, {"model_state": X[:1]}, r"test_fitting.py:\d+ takes batch statistics"),
        (marked_dropout, {}, "draws under per_example"),
    ],
)
def test_a_loss_that_depends_on_the_choice_is_refused(loss, given, cause):
    dp = trainer("auto", loss)
    with pytest.raises(ValueError, match=cause):
        dp.step(dp.init(W, **given), X)


@pytest.mark.parametrize(
    "option", [{"loss_per_microbatch": True}, {"span_devices": False}, {"noise_scale": True}]
)
def test_an_option_that_depends_on_the_choice_is_refused(option):
    with pytest.raises(ValueError, match='cannot be "auto"'):
        trainer("auto", **option)


def test_a_plan_splits_the_peak():
    found = trainer(4, shard="params").plan(W, X)
    assert (found.microbatches, found.accumulators, found.advice) == (4, W.nbytes / 2, None)
    assert found.held + found.accumulators < found.peak
    assert found.sent > found.sent_between_hosts == 0


WIDE = jax.ShapeDtypeStruct((4, 512, 512), jnp.float32)
FEW = jax.ShapeDtypeStruct((2, 1, 512), jnp.float32)


def recomputed(w, x):
    layer = jax.checkpoint(lambda x, own: (jnp.tanh(x @ own.astype(x.dtype)), None))
    return jax.lax.scan(layer, x, w)[0].mean()


@pytest.mark.parametrize(
    ("advice", "params", "batch", "before", "change"),
    [
        ("more microbatches", W, X, {}, {"microbatches": 12}),
        ("jax.checkpoint", W, X, {"microbatches": 12}, {"loss_fn": recomputed}),
        ('shard="params"', WIDE, FEW, {"shard": "none"}, {"shard": "params"}),
        ("8-bit state", WIDE, FEW, {}, {"tx": gradtx.narrow_moments(gradtx.adam(0.1), 8)}),
    ],
)
def test_following_the_advice_lowers_the_peak(limit, advice, params, batch, before, change):
    def plan_with(**options):
        given = {"loss_fn": loss_fn, "tx": gradtx.adam(0.1), "shard": "params"} | before | options
        return gradtx.data_parallel(mesh=mesh_of(2), **given).plan(params, batch)

    limit(0.8 * plan_with().peak)
    assert advice in str(first := plan_with()).splitlines()[-1]
    assert plan_with(**change).peak < 0.95 * first.peak


def test_auto_leaves_room_for_whitened_muons_refresh(limit):
    def plan(microbatches):
        tx = gradtx.scale_by_whitened_muon()
        return gradtx.data_parallel(loss_fn, tx, mesh_of(1), microbatches).plan(W, X)

    limit((plan(2).peak - 1) / 0.95)
    assert plan("auto").microbatches > 2
