import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gradtx
from tests.tokens import BATCHES, OPTIMIZERS, PARAMS, batch, count, loss_fn, mesh_of, run
from tests.trees import assert_close, assert_equal, lenient

ROWS = [
    np.random.default_rng(seed).normal(seed, 2, (32, 4)).astype(np.float32) for seed in range(3)
]


@pytest.mark.parametrize("shard", ["none", "state", "params"])
def test_placement_donation_and_one_trace(shard):
    traces = []

    def counted(params, batch):
        traces.append(1)
        return loss_fn(params, batch)

    init, step = gradtx.data_parallel(counted, gradtx.adam(0.1), weight_fn=count, shard=shard)
    given = jax.device_put(PARAMS, jax.NamedSharding(mesh_of(8), jax.P()))
    first = init(given)
    state, _ = step(first, BATCHES[0])
    state, _ = step(state, jax.tree.map(jnp.asarray, BATCHES[1]))
    step(init(given), BATCHES[0])
    assert len(traces) == 1
    assert first.params["mix"].is_deleted()
    assert_equal(given, PARAMS)
    assert state.params["mix"].is_fully_replicated == (shard != "params")
    assert state.opt_state[0].mu["mix"].is_fully_replicated == (shard == "none")
    assert state.opt_state[0].mu["head"].is_fully_replicated  # (6, 7) does not divide by 8


def test_metrics():
    def with_aux(params, batch):
        return loss_fn(params, batch), {
            "tokens": (batch["mask"] > 0).sum(),
            "rows": batch["tokens"],
        }

    dp = gradtx.data_parallel(with_aux, gradtx.sgd(0.5), None, 2, count, has_aux=True)
    _, metrics = dp.step(dp.init(PARAMS), BATCHES[0])
    loss, grads = jax.value_and_grad(loss_fn)(PARAMS, BATCHES[0])
    norm = np.sqrt(sum(np.sum(np.square(leaf)) for leaf in jax.tree.leaves(grads)))
    expected = {"loss": loss, "grad_norm": norm, "learning_rate": 0.5}
    expected |= {"tokens": count(BATCHES[0]), "rows": BATCHES[0]["tokens"]}
    assert_close({name: metrics[name] for name in expected}, expected)


def test_a_state_continues_under_other_settings_and_inside_scan():
    def trainer(microbatches):
        return gradtx.data_parallel(loss_fn, OPTIMIZERS["lamb"], None, microbatches, count)

    expected, _ = run(trainer(1))
    state, _ = run(trainer(1), batches=BATCHES[:1])
    rest = jax.tree.map(lambda *leaves: np.stack(leaves), *BATCHES[1:])
    assert_close(jax.lax.scan(trainer(3).step, state, rest)[0], expected, 1e-4, 1e-5)


def test_a_recurrent_loss_and_an_integer_leaf():
    def recurrent(params, x):
        def cell(hidden, column):
            return jnp.tanh(params["w"] * hidden + column), None

        return jax.lax.scan(cell, jnp.zeros(len(x)), x.T)[0].mean()

    dp = gradtx.data_parallel(recurrent, gradtx.sgd(1.0))
    state, _ = dp.step(dp.init({"w": 0.5, "calls": 5}), ROWS[0])
    assert_close(
        state.params, {"w": 0.5 - jax.grad(recurrent)({"w": 0.5}, ROWS[0])["w"], "calls": 5}
    )


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_each_step_has_its_own_key(key):
    def draws(w, x, key):
        return w * x.mean(), jax.random.uniform(key, x.shape)

    dp = gradtx.data_parallel(draws, gradtx.sgd(0.1), microbatches=2, has_aux=True)
    state, seen = dp.init(0.0, key=key), set()
    for _ in range(2):
        state, metrics = dp.step(state, np.ones(16))
        seen |= set(metrics["aux"].tolist())
    assert len(seen) == 32


class Linen(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, training=True):
        x = nn.BatchNorm(not training, momentum=0.5, axis_name=self.axis_name)(nn.Dense(8)(x))
        return jnp.mean(jnp.sin(nn.Dense(1)(jnp.tanh(x))))


def linen_loss(axis_name):
    def loss(params, x, model_state):
        variables = {"params": params, **model_state}
        return Linen(axis_name).apply(variables, x, mutable=["batch_stats"])

    return loss


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    ("axis_name", "span_devices"), [(None, None), ("data", None), ("data", False)], ids=str
)
def test_linen_batch_norm_equals_one_device(axis_name, span_devices, microbatches):
    statistics = Linen().init(jax.random.key(0), ROWS[0])
    start = params = statistics.pop("params")
    dp = gradtx.data_parallel(
        linen_loss(axis_name), gradtx.sgd(0.5), None, microbatches, span_devices=span_devices
    )
    state, _ = run(dp, start, ROWS, model_state=statistics)
    gradient = jax.jit(jax.grad(linen_loss(None), has_aux=True))
    for rows in ROWS:
        before = params
        for first in range(microbatches):
            grads, statistics = gradient(before, rows[first::microbatches], statistics)
            params = jax.tree.map(lambda w, g: w - 0.5 * g / microbatches, params, grads)
    assert_close((state.params, state.model_state), (params, statistics), 1e-4, 1e-5)

    def held_out(params, x, model_state):
        return Linen(axis_name).apply({"params": params, **model_state}, x, training=False)

    result = dp.evaluate(state, [ROWS[0][:21]], held_out)
    assert_close(result, held_out(params, ROWS[0][:21], statistics), 1e-4, 1e-5)


def test_statistics_of_single_devices_are_averaged():
    def running_mean(w, x, model_state):
        return w * x.mean(), {"mean": 0.5 * model_state["mean"] + 0.5 * x.mean(0)}

    dp = gradtx.data_parallel(running_mean, gradtx.sgd(0.1), span_devices=False)
    state, _ = dp.step(dp.init(0.0, model_state={"mean": np.ones(4)}), ROWS[1])
    assert_close(state.model_state["mean"], 0.5 + 0.5 * ROWS[1].mean(0))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(4, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def nnx_run(devices, **options):
    graph, params, rest = nnx.split(Nnx(), nnx.Param, ...)

    def loss(params, x, model_state):
        model = nnx.merge(graph, params, model_state)
        hidden = model.dropout(model.norm(model.linear(x)))
        return jnp.mean(jnp.sin(hidden)), nnx.split(model, nnx.Param, ...)[2], hidden != 0

    dp = gradtx.data_parallel(loss, gradtx.sgd(0.5), mesh_of(devices), has_aux=True, **options)
    state, masks = dp.init(params, model_state=rest), []
    for rows in ROWS:
        state, metrics = dp.step(state, rows)
        masks.append(metrics["aux"])
    return nnx.merge(graph, state.params, state.model_state), np.concatenate(masks)


def test_nnx_batch_norm_and_dropout_equal_one_device():
    with lenient():
        (one, one_masks), (eight, eight_masks) = (
            nnx_run(1, microbatches=2),
            nnx_run(8, microbatches=2),
        )
    assert_equal(eight_masks, one_masks)
    kinds = (nnx.Param, nnx.BatchStat)
    assert_close(nnx.state(eight, kinds), nnx.state(one, kinds), 1e-4, 1e-5)
    assert np.abs(eight.norm.mean[...]).max() > 0.5


@pytest.mark.parametrize("span_devices", [True, False])
def test_nnx_dropout_never_repeats_a_mask(span_devices):
    with lenient():
        _, masks = nnx_run(8, microbatches=2, span_devices=span_devices)
    assert len(np.unique(masks, axis=0)) == len(masks) == 96


@pytest.mark.parametrize("size", [5, 16, 53])
def test_evaluation_counts_every_row_once(size):
    def scores(params, batch):
        return {"loss": loss_fn(params, batch), "tokens": (batch["mask"] > 0).sum()}

    data = batch(0, rows=53)
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), weight_fn=count, shard="params")
    result = dp.evaluate(dp.init(PARAMS), gradtx.minibatches(data, size, shuffle=False), scores)
    assert_close(result, scores(PARAMS, data))


def test_accumulate_gets_each_batchs_weight_and_an_empty_batch_is_no_step():
    def masked_mean(w, batch):
        return jnp.sum(w * batch["x"] * batch["mask"]) / count(batch)

    tx = gradtx.accumulate(gradtx.sgd(1.0, weight_decay=0.5), 2)
    dp = gradtx.data_parallel(masked_mean, tx, weight_fn=count)
    state = dp.init(2.0)
    for x, tokens in [(4.0, 1), (9.0, 0), (0.0, 3)]:
        state, metrics = dp.step(state, {"x": np.full(8, x), "mask": 1.0 * (np.arange(8) < tokens)})
    assert (state.params, metrics["skipped"]) == (0, 1)


@pytest.mark.parametrize(
    "tx",
    [
        gradtx.skip_nonfinite(gradtx.chain(gradtx.sgd(1.0), gradtx.freeze("frozen"))),
        gradtx.partition(
            {"w": gradtx.sgd(1.0), "frozen": gradtx.freeze(True)}, {"frozen": "frozen", "w": "w"}
        ),
    ],
)
def test_a_frozen_leafs_gradient_counts_for_nothing(tx):
    dp = gradtx.data_parallel(lambda p, x: jnp.sqrt(p["frozen"]) + p["w"] * x.mean(), tx)
    state, metrics = dp.step(dp.init({"frozen": 0.0, "w": 0.0}), np.ones(8))
    assert (state.params, metrics["grad_norm"]) == ({"frozen": 0, "w": -1}, 1)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_loss_may_constrain_its_rows_to_the_data_axis(axis_type):
    place = jax.lax.with_sharding_constraint if axis_type == "Auto" else jax.sharding.reshard
    mesh = jax.make_mesh((8,), ("data",), (getattr(jax.sharding.AxisType, axis_type),))
    dp = gradtx.data_parallel(
        lambda w, x: place(w * x, jax.P("data")).mean(),
        gradtx.sgd(1.0),
        mesh,
        2,
        explicit_sharding=axis_type == "Explicit",
    )
    assert_close(dp.step(dp.init(0.0), ROWS[1])[0].params, -ROWS[1].mean())


def trainer(loss=loss_fn, **options):
    return gradtx.data_parallel(loss, gradtx.sgd(0.1), **options)


def stepped(dp, rows):
    return dp.step(dp.init(PARAMS), rows)


def stepped_twice():
    dp = trainer()
    state = dp.init(PARAMS)
    dp.step(state, BATCHES[0])
    dp.step(state, BATCHES[0])


def evaluated(batches, eval_fn=None, **given):
    dp = trainer()
    return dp.evaluate(dp.init(PARAMS, **given), batches, eval_fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: stepped(trainer(microbatches=4), batch(0, 100)),
            "100 examples do not split into 8 devices x 4 microbatches. Use 96 or 128, or pad",
        ),
        (lambda: stepped(trainer(), BATCHES[0] | {"mask": np.ones(8)}), '"mask" has 8 but'),
        (lambda: stepped(trainer(lambda p, b: b["mask"]), BATCHES[0]), "real scalar.*the mean"),
        (lambda: trainer(mesh=jax.make_mesh((8,), ("x",))), r"\('x',\), and not 'data'.*axis_name"),
        (lambda: trainer(shard="all"), "shard must be 'none' or"),
        (lambda: trainer(microbatches=0), "microbatches must be a whole number"),
        (lambda: gradtx.data_parallel(loss_fn, gradtx.adam), "tx must be a transform.*Call it"),
        (lambda: trainer().step(PARAMS, BATCHES[0]), "the state that init returned"),
        (lambda: trainer().init({"f": jnp.tanh}), '"params/f" is a .*not an array'),
        (lambda: trainer().init(nnx.state(Nnx())), "is model state, not a parameter"),
        (lambda: trainer().init(Linen().init(jax.random.key(0), ROWS[0])), "is model state"),
        (lambda: trainer().init(eqx.nn.MultiheadAttention(1, 2, key=jax.random.key(0))), "setting"),
        (stepped_twice, "already given to a step"),
        (lambda: evaluated(BATCHES[0]), r"Pass \[batch\]"),
        (lambda: evaluated([]), "no examples"),
        (lambda: evaluated(BATCHES, key=jax.random.key(0)), "needs an eval_fn"),
    ],
)
def test_errors_name_the_cause_and_the_way_out(call, message):
    with pytest.raises((TypeError, ValueError), match=f"data_parallel: .*{message}"):
        call()


def test_a_loss_that_misses_its_key_is_told_where_keys_come_from():
    dp = gradtx.data_parallel(lambda w, x, key: w * x.mean(), gradtx.sgd(0.1), microbatches=2)
    with pytest.raises(TypeError, match=r"only if you gave them to dp\.init") as raised:
        dp.step(dp.init(1.0), np.ones(2 * jax.device_count(), "f"))
    assert not any("whole batch" in note for note in raised.value.__notes__)
