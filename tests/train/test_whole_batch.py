"""Any loss is that of the whole batch, or is refused where the batch must be cut."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests import mixing, tokens
from tests.tokens import mesh_of, run
from tests.trees import assert_close, lenient

pytestmark = pytest.mark.usefixtures("quick_compiles")

ONES = np.ones(8, np.float32)


def stepped(loss_fn, params, batch, devices=4, loss_args=None, **options):
    """The gradient, and the metrics."""
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(devices), **options)
    state, metrics = dp.step(dp.init(params), batch, loss_args=loss_args)
    return jax.tree.map(
        lambda a, b: np.asarray(a, "f") - np.asarray(b, "f"), params, state.params
    ), metrics


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("shard", ["none", "state", "params"])
@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize(("name", "inner"), [("contrastive", "embed"), ("mixture", "route")])
def test_losses_that_mix_examples(name, inner, pieces, shard, devices):
    loss_fn = mixing.LOSSES[name]
    if pieces > 1:
        loss_fn = functools.partial(
            loss_fn, **{inner: gradtx.microbatched(getattr(mixing, inner), 2)}
        )
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(devices), shard=shard)
    state, _ = run(dp, mixing.PARAMS, mixing.BATCHES)
    assert_close(state.params, mixing.on_one_device(mixing.LOSSES[name]), 1e-4, 1e-5)


def test_a_balanced_router_has_a_loss_of_one_and_no_gradient():
    def balance(w, x):
        chances = jax.nn.softmax(w * x)
        return 4 * jnp.sum(chances.mean(0) * jax.nn.one_hot(chances.argmax(-1), 4).mean(0))

    grad, metrics = stepped(balance, 3.0, np.eye(4, dtype="f").repeat(2, 0))
    assert_close((metrics["loss"], grad), (1, 0))


def test_sixteen_tied_pairs():
    batch = dict.fromkeys("xy", np.ones((16, 6), "f"))
    assert_close(stepped(mixing.contrastive, mixing.PARAMS, batch)[1]["loss"], np.log(16))
    with pytest.raises(ValueError, match="compares examples with each other"):
        stepped(mixing.contrastive, mixing.PARAMS, batch, microbatches=4, span_devices=True)
    _, metrics = stepped(
        mixing.contrastive, mixing.PARAMS, batch, 2, microbatches=4, loss_per_microbatch=True
    )
    assert_close(metrics["loss"], np.log(4))


def two_means(w, batch):
    return {k: jnp.sum(w[i] * batch[k]) / batch[k].sum() for i, k in enumerate("ab")}


TWO_MASKS = {"a": ONES, "b": np.float32([0, 0, 1, 0, 0, 0, 0, 0])}


def test_two_means_over_different_tokens():
    assert_close(
        stepped(lambda w, b: sum(two_means(w, b).values()), np.ones(2), TWO_MASKS)[0], np.ones(2)
    )
    for options in ({}, {"microbatches": 2}, {"microbatches": 2, "shard": "params"}):
        weights = {"weight_fn": lambda batch: {k: mask.sum() for k, mask in batch.items()}}
        grad, metrics = stepped(two_means, np.float32([2, 3]), TWO_MASKS, 2, **weights, **options)
        assert_close((grad, metrics["loss"], metrics["loss/b"]), (np.ones(2), 5, 3))
    dp = gradtx.data_parallel(two_means, gradtx.sgd(1.0), **weights)
    batches = gradtx.minibatches(TWO_MASKS, 3, shuffle=False)
    assert dp.evaluate(dp.init(np.float32([2, 3])), batches) == {"a": 2, "b": 3}


def test_a_sum_and_an_unweighted_mean_over_tokens():
    batch = np.float32([42] * 7 + [43])
    assert stepped(lambda w, x: jnp.sum(w * x), 1.0, batch, 8)[1]["loss"] == 337
    grad, _ = stepped(tokens.loss_fn, tokens.PARAMS, tokens.BATCHES[0])
    assert_close(grad, jax.grad(tokens.loss_fn)(tokens.PARAMS, tokens.BATCHES[0]))


def weighted_classes(w, batch, table=None):
    return jnp.mean(w * (batch["table"] if table is None else table)[batch["labels"]])


CLASSES = {"table": np.arange(64, dtype="f"), "labels": np.full(64, 63)}


def test_class_weights_are_used_whole():
    assert stepped(weighted_classes, 0.0, CLASSES)[0] == 63
    with pytest.raises(ValueError, match="belongs in loss_args"):
        stepped(weighted_classes, 0.0, CLASSES, microbatches=2)
    given = {"table": CLASSES["table"]}
    assert stepped(weighted_classes, 0.0, CLASSES, 4, given, microbatches=2)[0] == 63


def test_weight_fn_gets_the_loss_args_that_it_names():
    def loss_fn(w, labels, table, factor):
        return factor * w * jnp.sum(table[labels] * labels.astype(float)) / table[labels].sum()

    options = {"microbatches": 2, "weight_fn": lambda labels, table: table[labels].sum()}
    given = {"table": np.float32([1, 3]), "factor": 2.0}
    assert_close(stepped(loss_fn, 0.0, np.arange(8) % 2, 4, given, **options)[0], 1.5)


def in_bfloat16(loss_fn):
    def loss(params, batch):
        low = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, batch))
        return loss_fn(*low).astype(jnp.float32)

    return loss


def scanned_balance(params, batch):
    def layer(total, _):
        return total + mixing.mixture(params, batch, coefficient=1e-6), None

    return jax.lax.scan(jax.checkpoint(layer), 0.0, length=2)[0]


def per_example(params, batch):
    return mixing.route(params, batch)[0]


def positive(batch):
    return (batch["y"][:, 0] > 0).astype(float)


def in_chunks(params, batch, remat=jax.checkpoint):
    """The masked sum, the mask's count and the plain sum, two examples at a time."""

    def add(totals, chunk):
        losses, mask = per_example(params, chunk), positive(chunk)
        return (totals[0] + losses @ mask, totals[1] + mask.sum(), totals[2] + losses.sum()), None

    chunks = jax.tree.map(lambda x: x.reshape(-1, 2, x.shape[1]), batch)
    return jax.lax.scan(remat(add), (0.0, 0.0, 0.0), chunks)[0]


def looped_sum(params, batch):
    losses = per_example(params, batch)
    return jax.lax.fori_loop(0, len(losses), lambda i, total: total + losses[i], 0.0)


def against_a_baseline(params, batch):
    def step(baseline, loss):
        return 0.9 * baseline + 0.1 * loss, (loss - baseline) ** 2

    return jax.lax.scan(step, 0.0, per_example(params, batch))[1].mean()


def cox(params, batch):
    risks = per_example(params, batch)
    return jnp.mean(jax.lax.cumlogsumexp(risks) - risks)


def against_others(move):
    return lambda p, b: jnp.mean(move(b["x"] @ p["left"]) * (b["y"] @ p["left"]))


def in_groups(params, batch):
    """GRPO: each reward against those of the other answers to its prompt."""
    rewards = batch["y"][:, 0].reshape(-1, 2)
    return jnp.mean((rewards - rewards.mean(1, keepdims=True)).ravel() * per_example(params, batch))


def preferring(cut):
    return lambda p, b: jnp.mean(jax.nn.softplus(jnp.subtract(*cut(per_example(p, b)))))


def sum_where_positive(params, batch):
    def add(total, loss):
        return jnp.where(loss > 0, total + loss, total), None

    return jax.lax.scan(add, 0.0, per_example(params, batch))[0]


def in_halves(params, batch):
    losses, half = per_example(params, batch), len(batch["x"]) // 2
    part = functools.partial(jax.lax.dynamic_slice_in_dim, losses, slice_size=half)
    return jax.lax.fori_loop(0, 2, lambda i, total: total + part(i * half).sum(), 0.0)


def unrolled_sum(params, batch):
    losses = per_example(params, batch)
    return sum(losses[start : start + 2].sum() for start in range(0, len(losses), 2))


def mapped(params, batch, size):
    return jax.lax.map(jnp.sin, per_example(params, batch), batch_size=size)


def products_in_groups(params, batch):
    z = (batch["x"] @ params["left"]).reshape(-1, 2, 24)
    return jnp.mean(jnp.einsum("gid,gjd->gij", z, z) ** 2)


# What only the first batch's numbers show.
UNSEEN = {"unrolled sum", "shuffled groups", "shuffled", "faint variance", "standardised"}
REFUSED = {
    "groups": (in_groups, "groups of adjacent examples"),
    "products in groups": (products_in_groups, "groups of adjacent examples"),
    "shuffled groups": (against_others(lambda z: z[jnp.arange(len(z)) ^ 1]), "trade places"),
    "smoothed": (lambda p, b: jnp.convolve(per_example(p, b), ONES[:2], "same").mean(), "place"),
    "pooled": (against_others(lambda z: nn.max_pool(z, (2,), padding="SAME")), "by their place"),
    "interleaved pairs": (preferring(lambda z: (z[::2], z[1::2])), "by their place"),
    "pairs as groups": (preferring(lambda z: [z.reshape(-1, 2)[:, i] for i in (0, 1)]), "place"),
    "halves": (preferring(lambda z: jnp.split(z, 2)), "by their place"),
    "mixup": (lambda p, b: jnp.mean(((b["x"] + b["x"][::-1]) @ p["left"]) ** 2), "by their place"),
    "guarded sum": (sum_where_positive, "is a sum"),
    "sum in halves": (in_halves, "is a sum"),
    "unrolled sum": (unrolled_sum, "is a sum"),
    "sum with a remainder": (lambda p, b: mapped(p, b, 8).sum(), "is a sum"),
    "sum in chunks": (lambda p, b: in_chunks(p, b)[2], "is a sum"),
    "tokens in chunks": (lambda p, b: jnp.divide(*in_chunks(p, b)[:2]), "depends on the data"),
    "looped sum": (looped_sum, "is a sum"),
    "baseline": (against_a_baseline, "from one example to the next"),
    "Cox": (cox, "running sum"),
    "rolled": (against_others(lambda z: jnp.roll(z, 1, 0)), "by their place"),
    "reversed": (against_others(lambda z: z[::-1]), "by their place"),
    "sum": (lambda p, b: per_example(p, b).sum(), "is a sum"),
    "sum and mean": (
        lambda p, b: per_example(p, b).mean() + 1e-6 * per_example(p, b).sum(),
        "is a sum",
    ),
    "faint balance": (
        in_bfloat16(functools.partial(mixing.mixture, coefficient=0.01)),
        "multiplies",
    ),
    "balance in a scan": (scanned_balance, "multiplies"),
    "penalty over the size": (
        lambda p, b: per_example(p, b).mean() + jnp.sum(p["left"] ** 2) / len(b["x"]),
        "changes with the batch size",
    ),
    "penalty in the sum": (
        lambda p, b: (per_example(p, b).sum() + jnp.sum(p["left"] ** 2)) / len(b["x"]),
        "adds a penalty",
    ),
    "mapped sum": (
        lambda p, b: jax.lax.map(lambda x: jnp.sum(x @ p["left"]), b["x"]).sum(),
        "is a sum",
    ),
    "scattered sum": (
        lambda p, b: jax.ops.segment_sum(per_example(p, b), b["y"].argmax(-1), 6).sum(),
        "is a sum",
    ),
    "sum of a branch": (
        lambda p, b: jax.lax.cond(p["left"][0, 0] > 0, jnp.sin, jnp.cos, per_example(p, b)).sum(),
        "is a sum",
    ),
    "faint variance": (
        lambda p, b: per_example(p, b).mean() + 1e-6 * (b["x"] @ p["left"]).var(0).mean(),
        "normalises",
    ),
    "root": (lambda p, b: jnp.sqrt(per_example(p, b).mean()), "takes the sqrt"),
    "worst case": (lambda p, b: per_example(p, b).max(), "takes a maximum"),
    "no weight_fn": (
        lambda p, b: jnp.mean(per_example(p, b), where=positive(b) > 0),
        "depends on the data",
    ),
    "two counts": (
        lambda p, b: per_example(p, b) @ positive(b) / positive(b).sum() + per_example(p, b).mean(),
        "different counts",
    ),
    "sorted": (lambda p, b: jnp.mean(jnp.sort(per_example(p, b)) * positive(b)), "ranks the"),
    "hardest": (lambda p, b: jax.lax.top_k(per_example(p, b), 2)[0].mean(), "ranks the"),
    "running": (lambda p, b: jnp.mean(jax.lax.cummax(per_example(p, b))), "running sum"),
    "shuffled": (against_others(lambda z: z[jnp.arange(len(z)) - 1]), "trade places"),
    "standardised": (
        lambda p, b: jnp.mean(jax.nn.standardize(per_example(p, b)) ** 4),
        "normalises",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("options", [{"microbatches": 2}, {"noise_scale": True}], ids=str)
def test_a_cut_batch_refuses_what_is_no_weighted_mean(name, options):
    loss_fn, cause = REFUSED[name]
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(4), **options)
    state = dp.init(mixing.PARAMS)
    with pytest.raises(ValueError, match=f"^data_parallel: .*{cause}.*gradtx.microbatched"):
        dp.step(state, mixing.BATCHES[0])
    assert not state.step.is_deleted()


@pytest.mark.parametrize("name", sorted(REFUSED.keys() - UNSEEN))
def test_the_trace_alone_refuses_it(name):
    loss_fn, cause = REFUSED[name]
    with pytest.raises(ValueError, match=f"^value_and_grad: .*{cause}"):
        ours = gradtx.value_and_grad(loss_fn, microbatches=2)
        jax.eval_shape(ours, mixing.PARAMS, mixing.BATCHES[0])


def test_a_wrong_weight_fn_is_seen_through_bfloat16():
    def loss_fn(params, batch):
        low = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, batch))
        return jnp.mean(per_example(*low).astype(float), where=positive(batch) > 0)

    with pytest.raises(ValueError, match="trade places"):
        stepped(
            loss_fn,
            mixing.PARAMS,
            mixing.BATCHES[0],
            microbatches=2,
            weight_fn=lambda b: len(b["x"]),
        )


def averaged_in_shard_map(params, batch):
    def own(params, batch):
        return jax.lax.pmean(per_example(params, batch).mean(), "data")

    return jax.shard_map(own, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())(params, batch)


def gathered_by_name(params, batch):
    losses = jax.lax.all_gather(per_example(params, batch), "data", tiled=True)
    return jax.jit(lambda x: x + jax.lax.axis_index("data").astype(float))(losses).mean()


def dropless(params, batch):
    choice = (batch["x"] @ params["router"]).argmax(-1)
    sizes, x = jnp.bincount(choice, length=4), batch["x"][jnp.argsort(choice)]
    return jnp.mean(jax.lax.ragged_dot(x, params["experts"], sizes) ** 2)


@pytest.mark.parametrize("options", [{}, {"shard": "params"}, {"microbatches": 2}], ids=str)
@pytest.mark.parametrize("loss_fn", [averaged_in_shard_map, dropless, gathered_by_name])
def test_collectives_and_ragged_products_in_the_loss(loss_fn, options):
    plain = dropless if loss_fn is dropless else lambda p, b: per_example(p, b).mean()
    with lenient():
        grad, _ = stepped(loss_fn, mixing.PARAMS, mixing.BATCHES[0], **options)
        assert_close(grad, jax.grad(plain)(mixing.PARAMS, mixing.BATCHES[0]), 1e-4, 1e-5)


def test_evaluation_sees_each_batch_whole_and_keeps_sums_and_maxima():
    def scores(params, batch):
        losses = per_example(params, batch)
        return {"max": losses.max(), "sum": losses.sum(), "mean": losses.mean()}

    dp = gradtx.data_parallel(mixing.contrastive, gradtx.sgd(0.1), mesh_of(4))
    state, data = dp.init(mixing.PARAMS), mixing.BATCHES[0]
    seven = jax.tree.map(lambda x: x[:7], data)
    assert_close(dp.evaluate(state, [seven]), mixing.contrastive(mixing.PARAMS, seven))
    assert_close(
        dp.evaluate(state, gradtx.minibatches(data, 20), scores), scores(mixing.PARAMS, data)
    )


def test_a_wrong_weight_fn_and_a_loss_inside_jit_are_refused_too():
    with pytest.raises(ValueError, match="trade places"):
        options = {"microbatches": 2, "weight_fn": lambda batch: positive(batch).sum()}
        stepped(lambda p, b: per_example(p, b).mean(), mixing.PARAMS, mixing.BATCHES[0], **options)
    with pytest.raises(ValueError, match=r"^value_and_grad: .*multiplies"):
        jax.jit(gradtx.value_and_grad(mixing.mixture, microbatches=2))(
            mixing.PARAMS, mixing.BATCHES[0]
        )


class Block(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.5, deterministic=False)(self.norm()(nn.Dense(16, dtype=jnp.bfloat16)(x)))
        return jnp.mean(
            jnp.square(nn.MultiHeadAttention(2, dtype=jnp.bfloat16)(x.reshape(-1, 2, 8)))
        )


@pytest.mark.parametrize("norm", [nn.LayerNorm, functools.partial(nn.BatchNorm, False)])
def test_dropout_bfloat16_and_batch_norm_are_not_refused(norm):
    def loss_fn(params, x, model_state, key):
        return Block(norm).apply(
            {"params": params, **model_state}, x, rngs=key, mutable="batch_stats"
        )

    x, key = mixing.BATCHES[0]["x"], jax.random.key(0)
    with lenient():
        variables = Block(norm).init(key, x)
        dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(4), 3)
        _, metrics = dp.step(dp.init(variables.pop("params"), model_state=variables, key=key), x)
    assert metrics["grad_norm"] > 0


def running_mean(params, batch):
    def step(carry, loss):
        mean, count = carry
        return (mean + (loss - mean) / count, count + 1), None

    return jax.lax.scan(step, (0.0, 1.0), per_example(params, batch))[0][0]


def joined_pairs(params, batch):
    chosen, rejected = jnp.split(z := jnp.concatenate([batch["x"], batch["y"]]) @ params["left"], 2)
    return jnp.mean(jax.nn.softplus(chosen - rejected) + z[: len(chosen)])


def into_slots(params, batch):
    """Each example goes to the next free slot of its expert, and none is dropped."""
    chosen = jax.nn.one_hot((batch["x"] @ params["router"]).argmax(-1), 4)
    slots = (jnp.cumsum(chosen, 0) * chosen).sum(-1).astype(int) - 1
    placed = jnp.zeros((len(slots), 4)).at[slots, chosen.argmax(-1)].add(per_example(params, batch))
    return placed.sum() / len(slots)


def test_a_mean_over_tokens_in_chunks_needs_only_its_weight_fn():
    def loss_fn(params, batch):
        return jnp.divide(*in_chunks(params, batch)[:2])

    given = mixing.PARAMS, mixing.BATCHES[0]
    ours = gradtx.value_and_grad(loss_fn, (), 2, lambda batch: positive(batch).sum())
    assert_close(jax.jit(ours)(*given), jax.value_and_grad(loss_fn)(*given), 1e-4, 1e-5)
    with pytest.raises(ValueError, match="depends on the data"):
        jax.jit(gradtx.value_and_grad(loss_fn, microbatches=2))(*given)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, b: in_chunks(p, b)[2] / len(b["x"]),
        lambda p, b: in_chunks(p, b, lambda add: add)[2] / len(b["x"]),
        lambda p, b: looped_sum(p, b) / len(b["x"]),
        lambda p, b: jnp.mean(jnp.cumsum(b["x"] @ p["left"], 1)[:, ::-1][:, 1:] ** 2),
        lambda p, b: mapped(p, b, 5).mean(),
        lambda p, b: per_example(p, b).reshape(-1, 2).mean(1).mean(),
        lambda p, b: sum_where_positive(p, b) / len(b["x"]),
        lambda p, b: unrolled_sum(p, b) / len(b["x"]),
        running_mean,
        joined_pairs,
        into_slots,
        lambda p, b: jnp.sum(per_example(p, b) / len(b["x"])) + gradtx.global_norm(p) ** 2,
        lambda p, b: jax.lax.map(lambda one: jnp.sum(one @ p["left"]) ** 2, b["x"]).mean(),
        lambda p, b: jnp.exp(p["router"][0, 0]) * per_example(p, b).mean(),
        lambda p, b: jnp.mean(jnp.var(b["x"] @ p["left"], -1)),
        lambda p, b: jnp.mean(b["x"] @ p["left"], 0).sum(),
    ],
)
def test_other_forms_of_a_mean_are_not_refused(loss_fn):
    grad, _ = stepped(loss_fn, mixing.PARAMS, mixing.BATCHES[0], microbatches=2)
    assert_close(grad, jax.grad(loss_fn)(mixing.PARAMS, mixing.BATCHES[0]), 1e-4, 1e-5)


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"span_devices": False}], ids=str)
def test_auxiliary_maxima_and_sums(options):
    def loss_fn(w, x):
        y = w * x
        aux = {"max": jnp.abs(y).max(), "min": y.min(), "sum": y.sum(), "mean": y.mean(), "each": y}
        return y.mean(), aux | {
            "longest": y.astype(int).max(),
            "count": (y > 2).sum(),
            "load": jnp.zeros(2).at[(y > 2).astype(int)].add(1.0),
            "peaks": jnp.stack([y.max(), (-y).max()]) / 2,
            "all": jnp.all(y < 9),
        }

    x = np.arange(8, dtype="f")
    _, metrics = stepped(loss_fn, 2.0, x, has_aux=True, **options)
    expected = loss_fn(2.0, jnp.asarray(x))[1]
    assert_close({name: metrics[name] for name in expected}, expected)


def test_auxiliary_outputs_that_a_loop_carries():
    def loss_fn(w, x):
        def add(carry, value):
            highest, counts, steps = carry
            new = jnp.maximum(highest, value), counts.at[value.astype(int) % 2].add(1.0), steps + 1
            return new, None

        return jnp.mean(w * x), jax.lax.scan(add, (0.0, jnp.zeros(2), 0.0), x)[0]

    x = np.arange(16, dtype="f")
    assert_close(
        stepped(loss_fn, 2.0, x, has_aux=True, microbatches=2)[1]["aux"], (15, np.full(2, 8), 16)
    )


def test_an_integer_count_that_overflows_over_the_parts():
    dp = gradtx.data_parallel(lambda w, n: (w, n.sum()), gradtx.sgd(1.0), None, 2, has_aux=True)
    batch = np.full(16, 203_750_000, np.int32)
    state, metrics = dp.step(dp.init(0.0), batch)
    assert metrics["aux"] == 2**31 - 1
    with pytest.raises(OverflowError, match="Return it as a float"):
        dp.step(state, batch)


def test_the_brightest_pixel_is_no_overflow():
    dp = gradtx.data_parallel(lambda w, x: (w, x.max()), gradtx.sgd(1.0), None, 2, has_aux=True)
    state = dp.init(0.0)
    for _ in range(2):
        state, metrics = dp.step(state, np.full(16, 255, np.uint8))
    assert metrics["aux"] == 255


def test_microbatched_holds_one_microbatchs_activations_and_sums_in_float32():
    def deep(w, x):
        for _ in range(12):
            x = jnp.tanh(x @ w)
        return x.mean((1, 2))

    def scratch(function):
        gradient = jax.jit(jax.grad(lambda w, x: jnp.var(function(w, x))))
        return (
            gradient.lower(jnp.ones((16, 16)), jnp.ones((4096, 8, 16)))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch(gradtx.microbatched(deep, 16)) < scratch(deep) / 4
    ones = jnp.ones(1024, jnp.bfloat16)
    assert (
        jax.grad(lambda w: gradtx.microbatched(jnp.multiply, 1024)(w, ones).sum())(ones[0]) == 1024
    )
    draws = gradtx.microbatched(lambda _, x, key: x * jax.random.uniform(key), 8)(
        None, ONES, key=jax.random.key(0)
    )
    assert len(set(draws.tolist())) == 8
    thirds = gradtx.microbatched(jnp.multiply, 3)
    assert jax.value_and_grad(lambda w: thirds(w, jnp.arange(1.0, 5)).sum())(2.0) == (20, 10)
    with pytest.raises(ValueError, match=r"^microbatched: .*Take means and sums outside"):
        gradtx.microbatched(lambda w, x: x.mean(), 2)(0.0, ONES)


def test_microbatched_refuses_a_function_that_mixes_examples():
    def similarities(w, x):
        return jax.nn.logsumexp((w * x) @ x.T, 1)

    with pytest.raises(ValueError, match=r"^microbatched: fn compares examples"):
        gradtx.microbatched(similarities, 2)(1.0, np.ones((8, 3), "f"))
