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

pytestmark = pytest.mark.slow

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
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    ours = gradtx.value_and_grad(loss_fn, "data", microbatches)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": False}
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(jax.shard_map(ours, mesh=mesh, **specs), *GIVEN)


def on_two_devices(loss_fn, weight_fn=None, check_vma=True):
    ours = gradtx.value_and_grad(loss_fn, "data", weight_fn=weight_fn)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": check_vma}
    return jax.jit(jax.shard_map(ours, mesh=mesh_of(2), **specs))(*GIVEN)


def masked_sum(params, batch):
    return per_example(params, batch) @ positive(batch)


def masked_mean(params, batch):
    return masked_sum(params, batch) / positive(batch).sum()


psum, pmean = (functools.partial(f, axis_name="data") for f in (jax.lax.psum, jax.lax.pmean))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, b: psum(masked_sum(p, b)) / psum(positive(b).sum()),
        lambda p, b: masked_sum(p, b) / pmean(positive(b).sum()),
        lambda p, b: masked_sum(p, b) / psum(positive(b).sum()) * jax.lax.axis_size("data"),
        lambda p, b: 2 * masked_sum(p, b) / psum(positive(b).sum()),
        lambda p, b: psum(masked_mean(p, b) * positive(b).sum()) / psum(positive(b).sum()),
    ],
    ids=["the same on all", "over the mean count", "scaled up", "scaled first", "weighted"],
)
def test_a_loss_that_reduces_over_the_devices_itself_is_exact(loss_fn, check_vma):
    expected = jax.jit(jax.value_and_grad(masked_mean))(*GIVEN)
    assert_close(on_two_devices(loss_fn, check_vma=check_vma), expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [
        (lambda p, b: masked_sum(p, b) / psum(positive(b).sum()), "all devices' count"),
        (lambda p, b: pmean(masked_mean(p, b)), "devices' means over counts"),
        (lambda p, b: jnp.sum((hidden(p, b) - pmean(hidden(p, b).mean())) ** 2), "is a sum"),
        (lambda p, b: jax.lax.stop_gradient(pmean(jnp.sqrt(per_example(p, b).mean()))), "sqrt"),
    ],
)
def test_a_wrong_reduction_over_the_devices_is_refused(loss_fn, cause):
    with pytest.raises(ValueError, match=cause):
        on_two_devices(loss_fn)


def test_a_mask_that_the_loss_closes_over_is_refused():
    def step(params, batch):
        def loss_fn(params, x):
            return masked_mean(params, batch | {"x": x})

        return gradtx.value_and_grad(loss_fn, "data")(params, batch["x"])

    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    with pytest.raises(ValueError, match="belongs in the batch"):
        jax.eval_shape(jax.shard_map(step, mesh=mesh_of(2), **specs), *GIVEN)


def test_a_weight_fn_that_reads_other_data_than_the_loss_is_in_doubt():
    with pytest.raises(ValueError, match="weight_fn disagree"):
        traced(lambda p, b: per_example(p, b).mean(), weight_fn=lambda b: positive(b).sum())
    with pytest.raises(ValueError, match="weight_fn disagree"):
        traced(masked_mean, weight_fn=lambda b: len(b["x"]))


@pytest.mark.parametrize("model_state", [None, 0.0])
def test_the_trial_sees_past_a_head_of_zeros_and_an_unrelated_state(model_state):
    def loss_fn(params, batch, **state):
        z = hidden(params, batch)
        loss = jnp.mean(z * z[jnp.arange(len(z)) ^ 1])
        return (loss, state["model_state"]) if state else loss

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(4), 2)
    state = dp.init(jax.tree.map(jnp.zeros_like, mixing.PARAMS), model_state=model_state)
    with pytest.raises(ValueError, match="trade places"):
        dp.step(state, mixing.BATCHES[0])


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


def by_root_mean_square(z):
    return z * jax.lax.rsqrt(jnp.mean(z**2, 0, keepdims=True))


@pytest.mark.parametrize(
    "norm",
    [jax.vmap(lambda z: z - jax.lax.pmean(z, "batch"), axis_name="batch"), by_root_mean_square],
    ids=["as in Equinox", "root mean square"],
)
def test_other_batch_norms_take_a_microbatchs_statistics(norm):
    def loss_fn(params, batch, model_state):
        return jnp.mean((norm(hidden(params, batch)) @ params["left"].T) ** 2), model_state

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh_of(4), 2)
    _, metrics = dp.step(dp.init(mixing.PARAMS, model_state=0.0), mixing.BATCHES[0])
    parts = [jax.tree.map(lambda x, m=m: x[m::2], mixing.BATCHES[0]) for m in (0, 1)]
    assert_close(metrics["loss"], sum(loss_fn(mixing.PARAMS, x, 0)[0] for x in parts) / 2, 1e-4)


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
