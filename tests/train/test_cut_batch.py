"""Where the batch must be cut, a weighted mean is exact and any other loss is refused."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas

import gradtx
from tests import mixing
from tests.tokens import mesh_of
from tests.train.cut_losses import (
    DOUBTED,
    DOUBTED_MEANS,
    MEANS,
    REFUSED,
    by_mean_weight,
    hidden,
    in_chunks,
    positive,
    unrolled_sum,
)
from tests.train.losses import per_example, stepped
from tests.trees import assert_close, lenient

pytestmark = pytest.mark.usefixtures("quick_compiles")


GIVEN = mixing.PARAMS, mixing.BATCHES[0]


def traced(loss_fn, **options):
    return jax.eval_shape(gradtx.value_and_grad(loss_fn, microbatches=2, **options), *GIVEN)


@pytest.mark.parametrize("name", REFUSED | DOUBTED)
@pytest.mark.parametrize("options", [{"microbatches": 2}, {"noise_scale": True}], ids=str)
def test_a_cut_batch_refuses_what_is_no_weighted_mean(name, options):
    loss_fn, *_, cause = (REFUSED | DOUBTED)[name]
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(4), **options)
    state = dp.init(mixing.PARAMS)
    with pytest.raises(ValueError, match=f"^data_parallel: .*{cause}.*gradtx.microbatched"):
        dp.step(state, mixing.BATCHES[0])
    assert not state.step.is_deleted()


@pytest.mark.parametrize("name", REFUSED | DOUBTED)
def test_the_trace_alone_refuses_it(name):
    loss_fn, cause, *_ = (REFUSED | DOUBTED)[name]
    with pytest.raises(ValueError, match=f"^value_and_grad: .*but the loss [^.]*{cause}"):
        traced(loss_fn)


def test_a_step_that_cannot_try_examples_refuses_what_is_in_doubt():
    dp = gradtx.data_parallel(unrolled_sum, gradtx.sgd(0.1), mesh_of(4), 2)
    with pytest.raises(ValueError, match=r"Python loop.*no examples to try"):
        jax.jit(dp.step)(dp.init(mixing.PARAMS), mixing.BATCHES[0])

    def with_state(params, batch, model_state):
        return unrolled_sum(params, batch), model_state

    dp = gradtx.data_parallel(with_state, gradtx.sgd(0.1), mesh_of(4), 2)
    with pytest.raises(ValueError, match=r"Python loop.*no examples to try"):
        dp.step(dp.init(mixing.PARAMS, model_state=0.0), mixing.BATCHES[0])


def test_a_kernel_does_not_hide_a_sum():
    def copy(x, out):
        out[...] = x[...]

    def losses(params, batch):
        shape = jax.ShapeDtypeStruct(batch["x"].shape, batch["x"].dtype)
        return hidden(params, {"x": pallas.pallas_call(copy, shape, interpret=True)(batch["x"])})

    assert traced(lambda p, b: losses(p, b).mean())[0].shape == ()
    with pytest.raises(ValueError, match="is a sum"):
        traced(lambda p, b: losses(p, b).sum())


@pytest.mark.parametrize(
    ("loss_fn", "microbatches", "cause"),
    [
        (lambda p, b: jax.lax.psum(hidden(p, b), "model").sum(), 1, "is a sum"),
        (lambda p, b: hidden(jax.lax.pmean(p, "data"), b).sum(), 1, "is a sum"),
        (
            lambda p, b: jnp.mean(
                (hidden(p, b) @ jax.lax.all_gather(hidden(p, b), "data", tiled=True).T) ** 2
            ),
            2,
            "contrastive",
        ),
    ],
    ids=["over another axis", "of the weights", "of one microbatch"],
)
def test_a_collective_that_brings_no_whole_batch_hides_nothing(loss_fn, microbatches, cause):
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"))
    ours = gradtx.value_and_grad(loss_fn, "data", microbatches)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": False}
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(jax.shard_map(ours, mesh=mesh, **specs), *GIVEN)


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


def test_batch_norm_passes_without_a_model_state_where_there_are_no_examples():
    def loss_fn(params, batch):
        return jnp.mean(hidden(params, {"x": jax.nn.standardize(batch["x"], 0)}) ** 2)

    parts = [jax.tree.map(lambda x, m=m: x[m::2], mixing.BATCHES[0]) for m in (0, 1)]
    with lenient():
        loss, _ = jax.jit(gradtx.value_and_grad(loss_fn, microbatches=2))(*GIVEN)
        assert_close(loss, sum(loss_fn(mixing.PARAMS, part) for part in parts) / 2, 1e-5)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, b: jnp.divide(*in_chunks(p, b)[:2]),
        lambda p, b: by_mean_weight(p, b).mean(),
        lambda p, b: jnp.nanmean(jnp.where(positive(b) > 0, per_example(p, b), jnp.nan)),
    ],
    ids=["in chunks", "by the mean weight", "nanmean"],
)
def test_a_mean_over_tokens_needs_only_its_weight_fn(loss_fn):
    ours = gradtx.value_and_grad(loss_fn, (), 2, lambda batch: positive(batch).sum())
    assert_close(jax.jit(ours)(*GIVEN), jax.jit(jax.value_and_grad(loss_fn))(*GIVEN), 1e-4, 1e-5)
    with pytest.raises(ValueError, match="depends on the data"):
        traced(loss_fn)


@pytest.mark.parametrize("name", MEANS)
def test_other_forms_of_a_mean_are_not_refused(name):
    assert traced(MEANS[name])[0].shape == ()
    grad, _ = stepped(MEANS[name], *GIVEN, microbatches=2)
    assert_close(grad, jax.jit(jax.grad(MEANS[name]))(*GIVEN), 1e-4, 1e-5)


@pytest.mark.parametrize("name", DOUBTED_MEANS)
def test_a_mean_in_doubt_runs_once_examples_or_the_user_vouch_for_it(name):
    loss_fn = DOUBTED_MEANS[name]
    with pytest.raises(ValueError, match=r"no examples to try.*loss_per_microbatch=True"):
        traced(loss_fn)
    vouched = gradtx.value_and_grad(loss_fn, microbatches=2, loss_per_microbatch=True)
    grad, _ = stepped(loss_fn, *GIVEN, devices=1, microbatches=2)
    assert_close(grad, jax.jit(vouched)(*GIVEN)[1], 1e-4, 1e-5)
