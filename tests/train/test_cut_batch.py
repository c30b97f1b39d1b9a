"""Where the batch must be cut, a weighted mean is exact and any other loss is refused."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests import mixing
from tests.tokens import mesh_of
from tests.train.losses import ONES, per_example, stepped
from tests.trees import assert_close, lenient

pytestmark = pytest.mark.usefixtures("quick_compiles")


def in_bfloat16(loss_fn):
    def loss(params, batch):
        low = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, batch))
        return loss_fn(*low).astype(jnp.float32)

    return loss


def scanned_balance(params, batch):
    def layer(total, _):
        return total + mixing.mixture(params, batch, coefficient=1e-6), None

    return jax.lax.scan(jax.checkpoint(layer), 0.0, length=2)[0]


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
