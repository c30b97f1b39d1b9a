"""The noise estimators against their formula in float64, and against a known distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import gradtx
from gradtx.sharding.programs import collectives
from tests import tokens
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal

P = jax.P
RNG = np.random.default_rng(0)
# A row's gradient is the row itself. The first 12 rows are padding, and so are some of the rest.
ROWS = {
    "x": (1 + RNG.normal(size=(48, 6)) * 3).astype(np.float32),
    "mask": ((np.arange(48) >= 12) & (RNG.random(48) < 0.7)).astype(np.float32),
}
PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(4)}


def count(batch):
    return batch["mask"].sum()


def loss_fn(params, batch):
    return (batch["x"] @ jnp.concatenate([params["a"], params["b"]])) @ batch["mask"] / count(batch)


def by_formula(devices, microbatches, columns=slice(None), batch=ROWS, spans=False):
    x, kept = batch["x"][:, columns].astype(np.float64), batch["mask"] > 0
    parts = np.arange(48).reshape(devices, microbatches, -1).swapaxes(0, 1)
    parts = parts.reshape(microbatches * (1 if spans else devices), -1)
    groups = [x[part][kept[part]] for part in parts]
    groups = [group for group in groups if len(group)]
    rows, square = kept.sum(), np.sum(x[kept].mean(0) ** 2)
    total = sum(len(group) * np.sum(group.mean(0) ** 2) for group in groups)
    variance = (total - rows * square) / (len(groups) - 1)
    return gradtx.GradientNoise(variance, square - variance / rows, rows)


@pytest.mark.parametrize("devices", [None, 4])
def test_gradient_noise_is_the_sample_variance_of_the_rows(devices):
    mesh = devices and mesh_of(devices)
    noise = gradtx.gradient_noise(loss_fn, PARAMS, ROWS, weight_fn=count, mesh=mesh)
    x = ROWS["x"][ROWS["mask"] > 0].astype(np.float64)
    variance = x.var(0, ddof=1).sum()
    signal = np.sum(x.mean(0) ** 2) - variance / len(x)
    assert_close((*noise, noise.noise_scale), (variance, signal, len(x), variance / signal))


def test_unequal_parts_are_unbiased_for_a_known_distribution():
    draws = 1 + 3 * np.random.default_rng(1).normal(size=(4000, 48, 6)).astype(np.float32)
    mask = (np.arange(48) < 12) | (np.arange(48) % 12 < 2)  # parts of 12, 2, 2 and 2 rows
    measure = gradtx.value_and_grad(loss_fn, microbatches=4, weight_fn=count, noise=True)
    noise = jax.vmap(lambda x: measure(PARAMS, {"x": x, "mask": mask * 1.0})[2])(draws)
    assert_close((noise.variance.mean(), noise.signal.mean()), (6 * 9, 6), rtol=0.03)


def test_rows_are_counted_and_not_tokens():
    def as_tokens(batch):
        return 7 * count(batch)

    noise = gradtx.gradient_noise(loss_fn, PARAMS, ROWS, microbatches=4, weight_fn=as_tokens)
    assert_close(noise, by_formula(1, 4))


@pytest.mark.compiler
def test_memory_does_not_grow_with_the_batch():
    def scratch(rows):
        probe = jax.jit(
            lambda w, x: gradtx.gradient_noise(lambda w, x: jnp.sin(x @ w).mean(), w, x)
        )
        program = probe.lower(jnp.ones((4, 4096)), jnp.ones((rows, 4))).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(512) < 1.1 * scratch(8)


@pytest.mark.parametrize("mode", ["pmap", "checked", "unchecked", "Auto", "Explicit"])
def test_in_ones_own_loop(mode):
    measure = gradtx.value_and_grad(loss_fn, "data", 3, count, noise=True)
    if mode == "pmap":
        on = {"devices": jax.devices()[:4]}
        arguments = gradtx.replicate(PARAMS, **on), gradtx.split_batch(ROWS, **on)
        noise = gradtx.unreplicate(jax.pmap(measure, "data", **on)(*arguments)[2])
    elif mode.endswith("checked"):
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": mode == "checked"}
        noise = jax.jit(jax.shard_map(measure, mesh=mesh_of(4), **specs))(PARAMS, ROWS)[2]
    else:
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (getattr(AxisType, mode),))):
            noise = jax.jit(measure)(PARAMS, jax.device_put(ROWS, P("data")))[2]
    assert_close(noise, by_formula(4, 3))


def test_parameters_that_shard_map_splits_are_measured_whole():
    def split_loss(w, batch):
        return jax.lax.psum(batch["x"] @ w, "model") @ batch["mask"] / count(batch)

    measure = gradtx.value_and_grad(split_loss, "data", 2, count, noise=True)
    mapped = jax.shard_map(
        lambda w, batch: measure(w, batch)[2],
        mesh=jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2),
        in_specs=(P("model"), {"x": P("data", "model"), "mask": P("data")}),
        out_specs=P(),
    )
    assert_close(jax.jit(mapped)(jnp.zeros(6), ROWS), by_formula(4, 2))


@pytest.mark.parametrize(
    ("devices", "microbatches", "options", "spans"),
    [
        (8, 1, {"shard": "none"}, False),
        (2, 3, {"shard": "state"}, False),
        (2, 3, {"shard": "params"}, True),
        (1, 4, {}, False),
        (4, 3, {"span_devices": True}, True),
    ],
)
def test_data_parallel_reports_it_before_clipping(devices, microbatches, options, spans):
    tx = gradtx.chain(gradtx.clip_by_global_norm(0.01), gradtx.sgd(0.1))
    dp = gradtx.data_parallel(
        loss_fn, tx, mesh_of(devices), microbatches, count, noise_scale=True, **options
    )
    _, metrics = dp.step(dp.init(PARAMS), ROWS)
    assert_close(metrics["noise_scale"], by_formula(devices, microbatches, spans=spans).noise_scale)


def test_smoothing_is_of_variance_and_signal_and_leaves_out_frozen_leaves_and_bad_steps():
    tx = gradtx.chain(gradtx.track_noise(0.6), gradtx.freeze("a"), gradtx.sgd(0.1))
    dp = gradtx.data_parallel(loss_fn, tx, mesh_of(4), weight_fn=count, noise_scale=True)
    batches = [ROWS | {"x": ROWS["x"] * factor + factor**2} for factor in (1, np.nan, 2, 3)]
    one_part = ROWS | {"mask": (np.arange(48) < 12).astype(np.float32)}
    state = dp.init(PARAMS)
    for batch in [*batches, one_part]:
        state, metrics = dp.step(state, batch)
    first, second, third = (np.array(by_formula(4, 1, slice(2, 6), batches[i])) for i in (0, 2, 3))
    variance, signal, _ = 0.6 * (first + second) / 2 + 0.4 * third
    reported = [metrics[key] for key in ("grad_variance", "grad_signal", "noise_scale")]
    assert_close(reported, [variance, signal, variance / signal])
    assert "noise_scale/2" not in metrics


@pytest.mark.compiler
def test_it_changes_no_update_and_sends_only_scalars():
    def run(noise_scale):
        tx = optax.sgd(0.5, 0.9)
        dp = gradtx.data_parallel(
            tokens.loss_fn, tx, mesh_of(3), 4, tokens.count, "state", noise_scale
        )
        found = collectives(dp.lower(dp.init(tokens.PARAMS), tokens.BATCHES[0]).compile().as_text())
        assert not any(each.in_loop for each in found)
        return tokens.run(dp)[0].params, sum(each.result_bytes for each in found)

    (plain, plain_bytes), (measured, measured_bytes) = run(False), run(True)
    assert_close(measured, plain)
    assert 0 < measured_bytes - plain_bytes <= 4 * 4


def test_it_can_be_switched_on_and_off_during_a_run():
    plain, measuring = (
        gradtx.data_parallel(loss_fn, gradtx.adam(0.1), mesh_of(2), 1, count, noise_scale=on)
        for on in (False, True)
    )
    old, _ = plain.step(plain.init(PARAMS), ROWS)
    adopted = gradtx.adopt_state(measuring.init(PARAMS).opt_state, old.opt_state)
    assert_equal(adopted[1], old.opt_state)
    new, _ = measuring.step(old._replace(opt_state=adopted), ROWS)
    assert_equal(gradtx.adopt_state(plain.init(PARAMS).opt_state, new.opt_state), new.opt_state[1])


def test_one_part_is_refused_with_what_to_change():
    for mesh, options in [(mesh_of(1), {}), (mesh_of(4), {"span_devices": True})]:
        dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh, noise_scale=True, **options)
        with pytest.raises(ValueError, match=r"^data_parallel: .*microbatches=2 or more"):
            dp.step(dp.init(PARAMS), ROWS)
    with pytest.raises(ValueError, match=r"^gradient_noise: .*microbatches=2 or more"):
        gradtx.gradient_noise(loss_fn, PARAMS, ROWS, microbatches=1)
    with pytest.raises(ValueError, match="at least two"):
        gradtx.gradient_noise(loss_fn, PARAMS, jax.tree.map(lambda x: x[:1], ROWS))


def test_a_hidden_signal_gives_an_infinite_scale():
    noise = gradtx.gradient_noise(lambda w, x: jnp.mean(w * x), 0.0, np.array([1.0, -1.0]))
    assert noise.signal < 0 and noise.noise_scale == np.inf


def test_adascale_follows_its_formula():
    schedule = gradtx.linear_schedule(1.0, 0.0, 40)
    tx = gradtx.adascale(schedule, base_batch=4, momentum=0.5, noise_decay=0.0)
    state, progress, buffer = tx.init(0.0), 0.0, 0.0
    for variance, signal, gain in [(0, 1, 1), (64, 1, 8.5), (3, -1, 16), (-1, 1, 1), (0, 0, 1)]:
        update, state = tx.update(1.0, state, noise=gradtx.GradientNoise(variance, signal, 64))
        buffer = 0.5 * buffer + 1
        assert_close(update, -gain * (1 - progress / 40) * buffer)
        progress += gain
        assert_close([gradtx.metrics(state)[k] for k in ("gain", "base_steps")], [gain, progress])


def test_adascale_at_its_base_batch_is_sgd():
    rate = gradtx.linear_schedule(0.5, 0.0, 4)
    ends = []
    for tx in (gradtx.adascale(rate, int(count(ROWS)), 0.9), gradtx.sgd(rate, 0.9)):
        dp = gradtx.data_parallel(loss_fn, tx, mesh_of(2), 1, count, noise_scale=True)
        ends.append(tokens.run(dp, PARAMS, [ROWS] * 3)[0].params)
    assert_close(*ends)


def test_missing_noise_is_an_error():
    tx = gradtx.adascale(0.1, 8)
    with pytest.raises(TypeError, match=r"^adascale: .*noise_scale=True"):
        tx.update(1.0, tx.init(0.0))
    tx = gradtx.accumulate(tx, 1)
    with pytest.raises(TypeError, match="Inside accumulate"):
        tx.update(1.0, tx.init(0.0), noise=gradtx.GradientNoise(1.0, 1.0, 8.0))


def test_layers_that_mix_rows_are_measured_only_on_microbatches_of_their_own():
    def normalised(w, x):
        return jnp.mean((jax.nn.standardize(x @ w, 0) @ w - x) ** 2)

    with pytest.raises(ValueError, match=r"^gradient_noise: .*loss_per_microbatch=True"):
        gradtx.gradient_noise(normalised, jnp.eye(6), ROWS["x"])
    options = {"microbatches": 4, "loss_per_microbatch": True}
    assert gradtx.gradient_noise(normalised, jnp.eye(6), ROWS["x"], **options).signal > 0


def test_a_loss_that_gives_no_example_a_gradient_of_its_own_is_refused():
    with pytest.raises(ValueError, match="no noise between them"):
        gradtx.gradient_noise(lambda w, x: w * x.mean(), 1.0, np.arange(4.0))


def test_adascale_refuses_a_schedule_that_would_ascend():
    with pytest.raises(ValueError, match=r"^adascale: learning_rate gives"):
        gradtx.adascale(lambda step: -0.1, 8).init(0.0)
