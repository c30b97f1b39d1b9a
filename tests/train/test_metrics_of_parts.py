"""A metric over microbatches, or over several batches, is that of all their examples."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.trees import assert_close

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(8, 3)).astype("f")}
BATCH = {
    "x": RNG.normal(size=(16, 5, 8)).astype("f"),
    "y": np.where(
        RNG.random((16, 5)) < np.linspace(0, 1, 16)[:, None], RNG.integers(0, 3, (16, 5)), -1
    ),
}


def tokens(batch):
    return jnp.sum(batch["y"] >= 0)


def with_metrics(metrics):
    def loss_fn(params, batch):
        logits, y = batch["x"] @ params["w"], batch["y"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y.clip(0))
        loss = jnp.mean(losses, where=y >= 0)
        return loss, metrics(params, logits, y, loss)

    return loss_fn


def usual(params, logits, y, loss):
    chosen, mask = logits.argmax(-1), y >= 0
    confusion = jnp.zeros((3, 3), int).at[y.clip(0), chosen].add(mask.astype(int))
    hits, mean, target = jnp.diag(confusion), logits.mean(), y.astype(float)
    return {
        "perplexity": jnp.exp(loss),
        "penalised": jnp.exp(loss + 0.1 * jnp.sum(params["w"] ** 2)),
        "accuracy": jnp.sum((chosen == y) & mask) / jnp.maximum(mask.sum(), 1),
        "recall of one class": jnp.mean(chosen == 1, where=y == 1),
        "f1": jnp.mean(2 * hits / (confusion.sum(0) + confusion.sum(1))),
        "smoothed": confusion + 1,
        "length": mask.sum(1).mean(),
        "distinct": jnp.sum(jnp.bincount(y.ravel() + 1, length=8) > 0),
        "rms": jnp.sqrt(jnp.mean(logits**2)),
        "norm": jnp.linalg.norm(logits.ravel()),
        "std": jnp.std(logits + 1000),
        "sample variance": jnp.var(logits[:, 0], 0, ddof=1),
        "covariance": jnp.mean((logits[..., 0] - logits[..., 0].mean()) * (target - target.mean())),
        "r2": 1 - jnp.sum(logits**2) / jnp.sum((logits - mean) ** 2),
        "r2 of several": jnp.sum((logits - logits.mean((0, 1), keepdims=True)) ** 2),
        "marked": jnp.zeros(8, bool).at[chosen].set(True).sum(),
        "reciprocal": 1 / logits[:, 0, 0].max(),
        "range": jnp.ptp(logits),
        "entropy": jax.scipy.special.entr(jax.nn.softmax(logits).mean((0, 1))).sum(),
        "stacked": jnp.stack([logits.max(), mean, logits.sum()]),
        "guarded": jax.lax.cond(mask.any(), jax.nn.softplus, jnp.zeros_like, mean),
        "counted in a loop": jax.lax.scan(lambda n, x: (n + x.size, None), 0, y.T)[0],
        "finite": jnp.isfinite(loss),
        "log of the size": jnp.log(len(y)),
        "in a remat": jax.checkpoint(lambda x: jnp.mean(x[..., 0], where=mask))(logits),
    }


@pytest.mark.parametrize(
    "options",
    [{"microbatches": 2}, {"microbatches": 2, "shard": "params"}, {"noise_scale": True}],
    ids=str,
)
def test_a_step_gives_the_whole_batchs_metrics(options):
    loss_fn = with_metrics(usual)
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), weight_fn=tokens, has_aux=True, **options)
    state, metrics = dp.step(dp.init(PARAMS), BATCH)
    (_, expected), grads = jax.value_and_grad(loss_fn, has_aux=True)(PARAMS, BATCH)
    assert_close({name: metrics[name] for name in expected}, expected)
    assert_close(state.params["w"], PARAMS["w"] - grads["w"])


@pytest.mark.parametrize("check_vma", [True, False])
def test_value_and_grad_gives_the_whole_batchs_metrics(check_vma):
    loss_fn = with_metrics(lambda *given: usual(*given) | {"logits": given[1]})
    mesh, data = jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data")
    expected = loss_fn(PARAMS, BATCH)[1]
    specs = dict.fromkeys(expected, jax.P()) | {"logits": data}

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), data), out_specs=specs, check_vma=check_vma)
    def metrics(params, batch):
        return gradtx.value_and_grad(loss_fn, "data", 2, tokens, has_aux=True)(params, batch)[0][1]

    with jax.set_mesh(mesh):
        assert_close(jax.jit(metrics)(PARAMS, jax.device_put(BATCH, data)), expected)


def in_batches(*ends):
    return [
        jax.tree.map(lambda x, a=a, b=b: x[a:b], BATCH)
        for a, b in zip((0, *ends), (*ends, None), strict=True)
    ]


def test_evaluate_gives_the_metrics_of_all_batches():
    loss_fn = with_metrics(usual)
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), weight_fn=tokens, has_aux=True)
    assert_close(dp.evaluate(dp.init(PARAMS), in_batches(1, 9)), loss_fn(PARAMS, BATCH))


def test_evaluate_takes_batches_that_are_padded_to_different_lengths():
    loss_fn = with_metrics(lambda _, __, y, loss: (jnp.exp(loss), jnp.sum(y >= 0, 1).mean()))
    first, second = in_batches(8)
    longer = {
        "x": np.pad(second["x"], [(0, 0), (0, 3), (0, 0)]),
        "y": np.pad(second["y"], [(0, 0), (0, 3)], constant_values=-1),
    }
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), weight_fn=tokens, has_aux=True)
    assert_close(dp.evaluate(dp.init(PARAMS), [first, longer]), loss_fn(PARAMS, BATCH))


def test_evaluate_weighs_a_mean_by_what_it_divides_by():
    def measure(_, x):
        return x.mean(), x.mean(1).mean(), x[:, 0].mean(), x.mean() + x[:, 0].mean()

    dp, batches = (
        gradtx.data_parallel(measure, gradtx.sgd(1.0)),
        [np.full((4, 2), 4.0), np.ones((4, 18))],
    )
    assert_close(dp.evaluate(dp.init(1.0), batches), (1.3, 2.5, 2.5, 3.8))
    with pytest.raises(ValueError, match="Pad them to one length"):
        dp.evaluate(dp.init(1.0), batches, lambda _, x: x.sum(0))
    with pytest.raises(ValueError, match="Pad them to one length"):
        dp.evaluate(dp.init(1.0), batches, lambda _, x: x.shape[1])
    dp = gradtx.data_parallel(lambda _, x: x.mean(1).mean(), gradtx.sgd(1.0), weight_fn=jnp.size)
    assert_close(dp.evaluate(dp.init(1.0), batches, per_batch=True), 1.3)


def test_the_largest_of_chunks_that_straddle_examples():
    def loss_fn(w, x):
        chunks = (w * x).reshape(-1, 2)
        carried = jax.lax.scan(lambda a, b: (jnp.maximum(a, b.max()), None), -9.0, chunks)[0]
        return jnp.mean(w * x), (chunks.max(1).max(), jax.lax.map(jnp.max, chunks).max(), carried)

    x = BATCH["x"][..., 0]
    assert gradtx.value_and_grad(loss_fn, None, 2, has_aux=True)(1.0, x)[0][1] == (x.max(),) * 3


def test_a_batch_size_in_an_array_is_no_constant():
    def loss_fn(w, x):
        return w, jnp.stack([x.sum(), x[:, 0].sum()]) / np.array([x.size, len(x)], "f")

    x = BATCH["x"][..., 0]
    function = gradtx.value_and_grad(loss_fn, None, 2, has_aux=True)
    assert_close(function(1.0, x)[0][1], np.array([x.mean(), x[:, 0].mean()]))


@pytest.mark.parametrize(
    "count",
    [
        lambda x: jnp.ones(2).at[(x > 0).astype(int)].add(1.0),
        lambda x: jax.lax.scan(lambda total, each: (total + each, None), 1.0, x)[0],
    ],
    ids=["scatter", "scan"],
)
def test_a_start_is_not_counted_once_for_each_part(count):
    function = gradtx.value_and_grad(lambda w, x: (w, count(x)), None, 2, has_aux=True)
    assert_close(function(1.0, x := jnp.arange(4.0))[0][1], count(x))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_sum_of_gathered_examples_counts_each_once(microbatches):
    def loss_fn(w, x):
        return jnp.mean(w * x), jnp.sum(jax.lax.all_gather(x > 2, "data"))

    options = {"has_aux": True, "loss_per_microbatch": microbatches > 1}
    function = gradtx.value_and_grad(loss_fn, "data", microbatches, **options)
    x = np.arange(16, dtype="f").reshape(4, 4)
    assert jax.pmap(function, "data", in_axes=(None, 0))(1.0, x)[0][1].tolist() == [13] * 4


def test_a_formula_with_explicit_sharding():
    def loss_fn(w, x):
        return jnp.mean(w.sum() * x), (jnp.exp(jnp.mean(w.sum() * x)), x.var())

    mesh, x = jax.make_mesh((2, 2), ("data", "model")), BATCH["x"][:, 0, 0]
    options = {"has_aux": True, "explicit_sharding": True}
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh, 2, **options)
    halves = jax.device_put(np.full(2, 0.5, "f"), jax.NamedSharding(mesh, jax.P("model")))
    assert_close(dp.step(dp.init(halves), x)[1]["aux"], (np.exp(x.mean()), x.var()))


def test_sums_over_all_batches_do_not_wrap_round():
    dp = gradtx.data_parallel(lambda w, x: w, gradtx.sgd(1.0))
    state = dp.init(1.0)
    assert dp.evaluate(state, [np.full(8, 2**27, np.int32)] * 4, lambda _, x: x.sum()) == 2**32
    with pytest.raises(OverflowError, match="Count in floats"):
        dp.evaluate(state, [np.full(8, 2**27, np.int32)] * 4, lambda _, x: x.sum() // 2)


METRICS = {
    "deviation": lambda x: jnp.abs(x - x.mean()).mean(),
    "fixed divisor": lambda x: jnp.mean((x - x.sum() / 20) ** 2),
    "mean of maxima": lambda x: x.reshape(-1, 2).max(1).mean(),
    "relative": lambda x: jnp.mean(x / x.max()),
    "median": jnp.median,
    "percentile": lambda x: jnp.percentile(x, 90),
    "first": lambda x: x[0],
    "in a loop": lambda x: jax.lax.map(lambda y: jnp.sqrt(jnp.mean(y**2)), x.T),
    "another count": jax.checkpoint(lambda x: jnp.mean(x, where=x > 0)),
}


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_a_metric_is_that_of_all_examples_unless_it_is_meant_for_each_part(metric):
    def loss_fn(w, x):
        return jnp.mean(w * x), {"m": metric(w * x)}

    x = RNG.normal(size=(32, 5)).astype("f") + 1
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), None, 2, has_aux=True)
    assert_close(dp.step(dp.init(2.0), x)[1]["m"], metric(2 * x))
    state, parts = dp.init(2.0), [x[::2], x[1::2]]
    assert_close(dp.evaluate(state, [x[:10], x[10:]])[1]["m"], metric(2 * x))
    assert_close(dp.evaluate(state, [x])[1]["m"], metric(2 * x))

    mean = (metric(2 * parts[0]) + metric(2 * parts[1])) / 2
    assert_close(dp.evaluate(state, parts, per_batch=True)[1]["m"], mean)
    each = gradtx.value_and_grad(loss_fn, None, 2, has_aux=True, loss_per_microbatch=True)
    assert_close(each(2.0, x)[0][1]["m"], mean)


def test_evaluate_draws_as_one_batch_would():
    def noisy(_, x, rng):
        return jnp.mean(x * jax.random.normal(rng, x.shape))

    dp, x, rng = gradtx.data_parallel(noisy, gradtx.sgd(1.0)), BATCH["x"], jax.random.key(0)
    result = dp.evaluate(dp.init(1.0), [x[:5], x[5:]], loss_args={"rng": rng})
    assert_close(result, noisy(None, x, rng))


def test_a_contrastive_loss_is_evaluated_on_each_batch():
    def loss_fn(params, batch):
        z = batch["x"][:, 0] @ params["w"]
        return -jnp.mean(jnp.diag(jax.nn.log_softmax(z @ z.T))), z.std()

    dp, batches = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), has_aux=True), in_batches(8)
    assert_close(
        [*dp.evaluate(dp.init(PARAMS), batches)],
        np.mean([loss_fn(PARAMS, batch) for batch in batches], 0).tolist(),
    )


@pytest.mark.parametrize("fast", [True, False])
def test_batch_norm_with_no_model_state_needs_loss_per_microbatch(fast):
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(False, use_fast_variance=fast), nn.Dense(2)])
    x = BATCH["x"][:, 0]
    variables = model.init(jax.random.key(0), x)

    def loss_fn(params, x):
        y, new = model.apply(variables | {"params": params}, x, mutable=["batch_stats"])
        return jnp.mean(y**4), new

    with pytest.raises(ValueError, match=r"test_metrics_of_parts.py:\d+ computes a statistic"):
        gradtx.value_and_grad(loss_fn, None, 2, has_aux=True)(variables["params"], x)
    function = gradtx.value_and_grad(loss_fn, None, 2, has_aux=True, loss_per_microbatch=True)
    each = [loss_fn(variables["params"], part) for part in (x[::2], x[1::2])]
    assert_close(function(variables["params"], x)[0], jax.tree.map(lambda a, b: (a + b) / 2, *each))
