"""Any loss is that of the whole batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests import mixing, tokens
from tests.pairs import all_pairs
from tests.tokens import mesh_of, run
from tests.train.losses import ONES, per_example, stepped
from tests.trees import assert_close, lenient


@all_pairs(
    name=mixing.LOSSES,
    pieces=[1, 2],
    microbatches=[1, 2],
    shard=["none", "state", "params"],
    devices=[1, 3, 8],
)
def test_losses_that_mix_examples(name, pieces, microbatches, shard, devices):
    inner = {"contrastive": "embed", "mixture": "route"}[name]
    loss_fn = mixing.LOSSES[name]
    if pieces > 1:
        loss_fn = functools.partial(
            loss_fn, **{inner: gradtx.microbatched(getattr(mixing, inner), 2)}
        )
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(devices), microbatches, shard=shard)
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
    _, metrics = stepped(mixing.contrastive, mixing.PARAMS, batch, microbatches=4)
    assert_close(metrics["loss"], np.log(16))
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
    assert stepped(weighted_classes, 0.0, CLASSES, microbatches=2)[0] == 63
    given = {"table": CLASSES["table"]}
    assert stepped(weighted_classes, 0.0, CLASSES, 4, given, microbatches=2)[0] == 63


def test_weight_fn_gets_the_loss_args_that_it_names():
    def loss_fn(w, labels, table, factor):
        return factor * w * jnp.sum(table[labels] * labels.astype(float)) / table[labels].sum()

    options = {"microbatches": 2, "weight_fn": lambda labels, table: table[labels].sum()}
    given = {"table": np.float32([1, 3]), "factor": 2.0}
    assert_close(stepped(loss_fn, 0.0, np.arange(8) % 2, 4, given, **options)[0], 1.5)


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
    if loss_fn is not gathered_by_name:  # these two take a mean where the layers are
        options = options | {"loss_per_microbatch": True}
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


@pytest.mark.compiler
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
    noisy = gradtx.microbatched(
        lambda _, x, key: x * jax.random.uniform(key), 8, per_microbatch=True
    )
    draws = noisy(None, ONES, key=jax.random.key(0))
    assert len(set(draws.tolist())) == 8
    thirds = gradtx.microbatched(jnp.multiply, 3)
    assert jax.value_and_grad(lambda w: thirds(w, jnp.arange(1.0, 5)).sum())(2.0) == (20, 10)
    with pytest.raises(ValueError, match=r"^microbatched: .*take means and sums outside"):
        gradtx.microbatched(lambda w, x: x.mean(), 2, per_microbatch=True)(0.0, ONES)


def test_microbatched_gives_the_whole_batchs_result_unless_each_microbatchs_is_meant():
    def centred(w, x):
        return w * (x - x.mean()) / len(x)

    x = np.array([0, 1, 4, 3], "f")
    assert gradtx.microbatched(centred, 2)(4.0, x).tolist() == [-2, -1, 2, 1]
    assert gradtx.microbatched(centred, 2, per_microbatch=True)(2.0, x[::-1]).tolist() == [
        1,
        2,
        -1,
        -2,
    ]
    with pytest.raises(ValueError, match=r"^microbatched: .*statistic.*per_microbatch=True"):
        gradtx.microbatched(lambda w, x: centred(1, x @ w) @ w, 2)(jnp.eye(2), np.ones((4, 2)))
