"""Changing the batch size: between runs, and during one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.tokens import mesh_of
from tests.trees import assert_close

SETTINGS = {
    "learning_rate": 0.001,
    "weight_decay": 0.1,
    "b1": 0.9,
    "b2": 0.999,
    "eps": 1e-8,
    "warmup_steps": 320,
    "total_steps": 8000,
    "momentum": 0.9,
}
FEWER_STEPS = SETTINGS | {"warmup_steps": 20, "total_steps": 500}
ROOTED = FEWER_STEPS | {"learning_rate": 0.004, "weight_decay": 0.4}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("linear", FEWER_STEPS | {"learning_rate": 0.016}),
        ("sqrt", ROOTED),
        ("sde", ROOTED | {"b1": 0.185302019, "b2": 0.984119442, "eps": 2.5e-9}),
    ],
)
def test_each_rule_there_and_back_and_for_any_subset(rule, expected):
    scaled = gradtx.rescale(SETTINGS, 64, 1024, rule)
    assert scaled == pytest.approx(expected, rel=1e-6, abs=0)
    assert gradtx.rescale(scaled, 1024, 64, rule) == pytest.approx(SETTINGS, rel=1e-6, abs=0)
    for key, value in SETTINGS.items():
        assert gradtx.rescale({key: value}, 64, 1024, rule) == {key: scaled[key]}


def test_a_capped_rate_keeps_the_decay_for_each_example():
    new = gradtx.rescale(SETTINGS, 64, 1024, "linear", max_learning_rate=0.002)
    assert new["learning_rate"] == 0.002
    assert new["learning_rate"] * new["weight_decay"] / 1024 == pytest.approx(0.001 * 0.1 / 64)


def test_layerwise_decay_and_warm_up_in_steps():
    new = gradtx.rescale(SETTINGS, 64, 1024, layerwise=True, keep_warmup_steps=True)
    assert new == pytest.approx(ROOTED | {"weight_decay": 0.1, "warmup_steps": 320})
    lars = {"weight_decay": 0.1, "trust_coefficient": 0.001}
    assert gradtx.rescale(lars | {"decay_steps": 640}, 1, 64) == lars | {"decay_steps": 10}
    others = {"exclude": gradtx.vectors, "stacked": "blocks/*", "adam_learning_rate": None}
    assert gradtx.rescale(others, 1, 64) == others
    assert gradtx.rescale({"warmup_steps": 1}, 1, 64) == {"warmup_steps": 1}


def test_adafactor_decays_as_much_over_the_same_examples():
    def weight_after(steps, settings):
        tx, w = gradtx.adafactor(**settings), 1.0
        state = tx.init(w)
        for _ in range(steps):
            updates, state = tx.update(0.0, state, w)
            w = gradtx.apply_updates(w, updates)
        return float(w)

    old = {"learning_rate": 0.01, "weight_decay_rate": 1e-3, "decay_offset": -400}
    new = gradtx.rescale(old, 64, 256)
    assert new["decay_offset"] == -100
    assert weight_after(2, new) == pytest.approx(weight_after(8, old), abs=2e-5)


def test_shampoo_keeps_its_blocks():
    old = {"learning_rate": 0.01, "block_size": 256, "stronger": True, "adam_eps": 1e-8}
    assert gradtx.rescale(old, 64, 256) == old | {"learning_rate": 0.02}


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"lr": 0.1}, {}, "'lr' is no optimizer's argument"),
        ({"learning_rate": "1e-3"}, {}, "is a string"),
        ({"learning_rate": optax.constant_schedule(1)}, {}, "is a schedule"),
        ({"total_steps": 63}, {}, "under one step"),
        ({"warmup_steps": 50, "total_steps": 640}, {"keep_warmup_steps": True}, "fill the run"),
        ({"learning_rate": 0.2, "weight_decay": 0.1}, {}, "erase the weights"),
        ({"weight_decay_rate": 0.1}, {}, "erase the weights"),
        ({"eps": 3e-4, "block_size": 64}, {"rule": "sde"}, "does not apply"),
        ({"b2": 0.999}, {"rule": "sde", "from_batch": 1e8}, "round to 1"),
        ({}, {"rule": "cubic"}, "rule must be"),
        ({}, {"from_batch": 0}, "from_batch must be"),
    ],
)
def test_unusable_settings_are_refused(settings, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^rescale: .*{message}"):
        gradtx.rescale(settings, **{"from_batch": 1, "to_batch": 64} | options)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_the_sde_rule_keeps_epsilon_in_step_with_the_noise(name):
    def first_step(settings, gradient):
        tx = getattr(gradtx, name)(1.0, **settings)
        return tx.update(gradient, tx.init(0.0))[0]

    settings = {"eps": 1e-4} if name == "adam" else {"eps": 1e-8, "decay": 0.0}
    scaled = gradtx.rescale(settings, 64, 1024, "sde")
    assert_close(first_step(scaled, 1e-4 / 4), first_step(settings, 1e-4))


def test_adopting_a_state_never_restarts_a_schedule():
    rate = gradtx.linear_schedule(1.0, 0.0, 10)
    plain = gradtx.sgd(rate, 0.9)
    old = jax.lax.fori_loop(0, 8, lambda _, state: plain.update(1.0, state)[1], plain.init(0.0))
    assert (
        gradtx.metrics(gradtx.adopt_state(gradtx.adascale(rate, 8, 0.9).init(0.0), old))[
            "base_steps"
        ]
        == 8
    )
    new = gradtx.count_examples(lambda seen: gradtx.sgd(rate(seen / 64), 0.9)).init(0.0)
    with pytest.raises(ValueError, match="examples="):
        gradtx.adopt_state(new, old, step=8)
    adopted = gradtx.adopt_state(new, old, examples=512)
    assert gradtx.metrics(gradtx.adopt_state(new, adopted))["examples"] == 512


def mean_loss(w, x):
    return jnp.mean((w - x) ** 2)


@pytest.mark.parametrize("library", [gradtx, optax])
def test_a_schedule_in_tokens_survives_a_change_of_batch(library):
    rate = gradtx.linear_schedule(1.0, 0.0, 1000)
    tx = gradtx.count_examples(lambda seen: library.sgd(rate(seen)))
    dp = gradtx.data_parallel(lambda w, x: w * x.mean(), tx, mesh_of(2), weight_fn=jnp.size)
    state, expected, seen = dp.init(0.0), 0.0, 0
    for rows in (10, 10, 40, 40):
        state, metrics = dp.step(state, np.ones((rows, 5)))
        expected, seen = expected - (1 - seen / 1000), seen + 5 * rows
        assert_close((state.params, metrics["examples"]), (expected, seen))


@pytest.mark.compiler
def test_trillions_of_tokens_still_add_up():
    rate = gradtx.warmup_cosine_decay_schedule(0.0, 1.0, 10**10, 2 * 10**13)
    tx = gradtx.count_examples(lambda seen: gradtx.sgd(rate(seen)))
    state = tx.init(0.0)._replace(examples=jnp.float32(2.0**43))
    state = jax.lax.fori_loop(0, 10_000, lambda _, s: tx.update(1.0, s, weight=300_000)[1], state)
    assert_close(state.examples - 2.0**43, 3e9, rtol=1e-3)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: gradtx.linear_schedule(1.0, 0.0, 3 * n, n),
        lambda n: gradtx.exponential_decay(1.0, n, 0.5, n, staircase=True),
        lambda n: gradtx.piecewise_constant_schedule(1.0, {n: 0.5, 3 * n: 0.5}),
        lambda n: gradtx.step_decay_schedule(1.0, n),
        lambda n: gradtx.inverse_power_schedule(1.0, 1, n),
        lambda n: gradtx.cyclic_schedule(0.0, 1.0, 3 * n),
        lambda n: gradtx.cosine_onecycle_schedule(10 * n, 1.0),
        lambda n: gradtx.sgdr_schedule(
            [{"init_value": 0, "peak_value": 1, "warmup_steps": n, "decay_steps": 2 * n}] * 3
        ),
    ],
)
def test_schedules_take_counts_beyond_int32(build):
    places = jnp.arange(6.0) + 0.5
    expected = jax.vmap(build(1024))(1024 * places)
    assert_close(jax.vmap(build(2**40))(2.0**40 * places), expected, atol=1e-3)


def test_examples_are_counted_over_a_window_and_never_guessed():
    tx = gradtx.accumulate(gradtx.count_examples(lambda seen: gradtx.sgd(0.1)), 2)
    _, state = tx.update(1.0, tx.init(0.0), weight=3)
    assert gradtx.metrics(tx.update(1.0, state, weight=4)[1])["examples"] == 7
    with pytest.raises(TypeError, match="weight=n"):
        tx.update(1.0, state)


@pytest.mark.parametrize(("rule", "power"), [("linear", 1), ("sqrt", 0.5)])
def test_a_growing_batch_keeps_the_schedules_noise_and_never_passes_its_peak(rule, power):
    schedule = gradtx.warmup_cosine_decay_schedule(0.0, 0.5, 1000, 10_000)
    plan = gradtx.grow_by_schedule(schedule, 10_000, 8, 100, rule)
    seen = np.arange(0, 10_000, 7)
    sizes = np.array([plan.batch_size(n) for n in seen])
    rates, original = (np.asarray(jax.vmap(f)(seen)) for f in (plan.learning_rate, schedule))
    assert_close(rates / (sizes / 8) ** power, original)
    assert set(sizes) == {8, 16, 32, 64} and (np.diff(sizes) >= 0).all()
    assert rates.max() <= 0.5001 and rates[(seen > 1000) & (sizes < 64)].min() > 0.499 / 2**power


def test_a_rate_that_never_falls_for_good_grows_nothing():
    for schedule in (gradtx.constant_schedule(1.0), gradtx.linear_schedule(0.0, 1.0, 100)):
        plan = gradtx.grow_by_schedule(schedule, 100, 8, 64)
        assert (plan.batch_size(100), plan.learning_rate(100)) == (8, 1)


def test_growing_from_the_noise_compiles_once_for_each_size():
    shapes = []

    def loss_fn(w, x):
        shapes.append(len(x))
        return mean_loss(w, x)

    data = np.random.default_rng(0).normal(size=(1000, 50)).astype(np.float32)
    dp = gradtx.data_parallel(
        lambda w, x: loss_fn(w[None], x), gradtx.sgd(1.0), mesh_of(2), noise_scale=True
    )
    state, size, compiled_at = dp.init(jnp.ones(50)), 4, []
    for batch in gradtx.growing_minibatches(data, lambda seen: size, 8000):  # noqa: B023
        shapes.clear()
        state, metrics = dp.step(state, batch)
        compiled_at += [size] * bool(shapes)
        size = gradtx.grow_by_noise(size, metrics["noise_scale"], 40)
    assert compiled_at == [4, 8, 16, 32]
    assert [gradtx.grow_by_noise(4, scale, 64) for scale in (np.inf, np.nan, 7.9)] == [4] * 3


def test_the_rows_of_a_growing_batch_are_those_of_the_epochs():
    def stream(**options):
        sizes = lambda seen: 4 if seen < 8 else 26  # noqa: E731
        return list(gradtx.growing_minibatches(np.arange(10), sizes, 60, seed=3, **options))

    epochs = np.concatenate(list(gradtx.minibatches(np.arange(10), 10, seed=3, epochs=6)))
    np.testing.assert_array_equal(np.concatenate(stream()), epochs)
    np.testing.assert_array_equal(np.concatenate(stream(start=8)), epochs[8:])
    halves = [stream(process_index=index, process_count=2) for index in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(sum(zip(*halves, strict=True), ())), epochs)
    with pytest.raises(ValueError, match=r"^growing_minibatches: batch_size must be"):
        next(gradtx.growing_minibatches(np.arange(10), lambda seen: 0, 60))
