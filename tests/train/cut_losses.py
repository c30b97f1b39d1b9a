"""Losses of every kind, for splitting into microbatches."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from tests import mixing
from tests.train.losses import ONES, per_example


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
    return lambda p, b: jnp.mean(move(hidden(p, b)) * (b["y"] @ p["left"]))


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
    z = hidden(params, batch).reshape(-1, 2, 24)
    return jnp.mean(jnp.einsum("gid,gjd->gij", z, z) ** 2)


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


def hidden(params, batch):
    return batch["x"] @ params["left"]


def weighted_by(weights):
    return lambda p, b: jnp.mean(per_example(p, b) * weights(b))


def by_mean_weight(params, batch):
    return per_example(params, batch) * (positive(batch) / positive(batch).mean())


def with_dropout(loss_fn):
    def loss(params, batch):
        kept = jax.random.bernoulli(jax.random.key(0), 0.5, batch["x"].shape)
        return loss_fn(params, batch | {"x": jnp.where(kept, 2 * batch["x"], 0)})

    return loss


def means_of_chunks(params, batch):
    def mean(chunk):
        return per_example(params, chunk) @ positive(chunk) / (positive(chunk).sum() + 1)

    return jax.lax.map(mean, jax.tree.map(lambda x: x.reshape(-1, 2, x.shape[1]), batch)).mean()


def rolled_state(params, batch):
    def step(state, _):
        return jnp.tanh(jnp.roll(state, 1, 0) + inputs), None

    inputs = hidden(params, batch)
    return jax.lax.scan(step, jnp.zeros(inputs.shape), length=2)[0].mean()


def padded(params, batch):
    return jnp.pad(per_example(params, batch), (0, -len(batch["x"]) % 128))


def labelled(params, batch):
    return jnp.tanh(hidden(params, batch))[jnp.arange(len(batch["x"])), batch["y"].argmax(-1)]


def after_a_while_loop(params, batch):
    _, x = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] / 2), (0, batch["x"]))
    return per_example(params, batch | {"x": x})


def with_capacity(params, batch):
    chosen = jax.nn.one_hot((batch["x"] @ params["router"]).argmax(-1), 4)
    is_first = (jnp.cumsum(chosen, 0) * chosen).sum(-1) < 2
    return jnp.mean(jnp.where(is_first, per_example(params, batch), 0))


def by_search(chosen, length):
    return jnp.diff(jnp.searchsorted(jnp.sort(chosen), jnp.arange(length + 1)))


def sorted_by_expert(params, batch, count=jnp.bincount):
    chosen = (batch["x"] @ params["router"]).argmax(-1)
    order, experts = jnp.argsort(chosen), jnp.stack([params["left"] * i for i in range(4)])
    sizes = count(chosen, length=4)
    y = jax.lax.ragged_dot(batch["x"][order], experts, sizes)
    y += jnp.repeat(experts[:, 0], sizes, 0, total_repeat_length=len(y))
    return jnp.mean(jnp.tanh(y[jnp.argsort(order)] + hidden(params, batch)))


def adversarial(params, batch):
    def loss(x):
        return labelled(params, batch | {"x": x}).mean()

    slope = jax.lax.stop_gradient(jax.grad(loss)(batch["x"]))
    return loss(batch["x"] + 0.1 * slope / jnp.linalg.norm(slope, axis=1, keepdims=True))


def with_moving_baseline(params, batch):
    def step(baseline, rewards):
        return 0.5 * baseline + 0.5 * rewards.mean(), rewards - baseline

    return jnp.mean(jax.lax.scan(step, 0.0, batch["y"].T)[1].sum(0) * per_example(params, batch))


def soft_maximum(params, batch):
    losses = per_example(params, batch)
    return jax.lax.scan(lambda top, loss: (jnp.logaddexp(top, loss), None), 0.0, losses)[0]


LOSSES = {
    "groups": in_groups,
    "products in groups": products_in_groups,
    "smoothed": lambda p, b: jnp.convolve(per_example(p, b), ONES[:2], "same").mean(),
    "pooled": against_others(lambda z: nn.max_pool(z, (2,), padding="SAME")),
    "interleaved pairs": preferring(lambda z: (z[::2], z[1::2])),
    "pairs as groups": preferring(lambda z: [z.reshape(-1, 2)[:, i] for i in (0, 1)]),
    "halves": preferring(lambda z: jnp.split(z, 2)),
    "mixup": lambda p, b: jnp.mean(((b["x"] + b["x"][::-1]) @ p["left"]) ** 2),
    "guarded sum": sum_where_positive,
    "sum in halves": in_halves,
    "sum with a remainder": lambda p, b: mapped(p, b, 8).sum(),
    "sum in chunks": lambda p, b: in_chunks(p, b)[2],
    "tokens in chunks": lambda p, b: jnp.divide(*in_chunks(p, b)[:2]),
    "looped sum": looped_sum,
    "baseline": against_a_baseline,
    "Cox": cox,
    "rolled": against_others(lambda z: jnp.roll(z, 1, 0)),
    "reversed": against_others(lambda z: z[::-1]),
    "sum": lambda p, b: per_example(p, b).sum(),
    "sum and mean": lambda p, b: per_example(p, b).mean() + 1e-06 * per_example(p, b).sum(),
    "faint balance": in_bfloat16(functools.partial(mixing.mixture, coefficient=0.01)),
    "balance in a scan": scanned_balance,
    "penalty over the size": lambda p, b: (
        per_example(p, b).mean() + jnp.sum(p["left"] ** 2) / len(b["x"])
    ),
    "penalty in the sum": lambda p, b: (
        (per_example(p, b).sum() + jnp.sum(p["left"] ** 2)) / len(b["x"])
    ),
    "mapped sum": lambda p, b: jax.lax.map(lambda x: jnp.sum(x @ p["left"]), b["x"]).sum(),
    "scattered sum": lambda p, b: jax.ops.segment_sum(
        per_example(p, b), b["y"].argmax(-1), 6
    ).sum(),
    "sum of a branch": lambda p, b: jax.lax.cond(
        p["left"][0, 0] > 0, jnp.sin, jnp.cos, per_example(p, b)
    ).sum(),
    "root": lambda p, b: jnp.sqrt(per_example(p, b).mean()),
    "worst case": lambda p, b: per_example(p, b).max(),
    "masked mean": lambda p, b: jnp.mean(per_example(p, b), where=positive(b) > 0),
    "two counts": lambda p, b: (
        per_example(p, b) @ positive(b) / positive(b).sum() + per_example(p, b).mean()
    ),
    "sorted": lambda p, b: jnp.mean(jnp.sort(per_example(p, b)) * positive(b)),
    "hardest": lambda p, b: jax.lax.top_k(per_example(p, b), 2)[0].mean(),
    "running": lambda p, b: jnp.mean(jax.lax.cummax(per_example(p, b))),
    "above the median": lambda p, b: jnp.mean(
        (x := per_example(p, b)), where=x > jnp.median(jax.lax.stop_gradient(x))
    ),
    "hardest by index": lambda p, b: (x := per_example(p, b))[
        jax.lax.top_k(jax.lax.stop_gradient(x), len(x) // 2)[1]
    ].mean(),
    "a count for each feature": lambda p, b: jnp.mean(
        (hidden(p, b)[:, :6] * b["y"]).sum(0) / b["y"].sum(0)
    ),
    "free bits": lambda p, b: jnp.maximum(hidden(p, b).mean(0), 0.1).sum(),
    "flattened shift": lambda p, b: jnp.mean(jnp.diff(hidden(p, b).ravel()) ** 2),
    "groups in a loop": means_of_chunks,
    "state of an RNN": rolled_state,
    "padded sum": lambda p, b: padded(p, b).sum(),
    "indexed sum": lambda p, b: labelled(p, b).sum(),
    "sum after a while loop": lambda p, b: after_a_while_loop(p, b).sum(),
    "times a mean": lambda p, b: per_example(p, b).mean() * b["y"].mean(),
    "plus a spread": lambda p, b: per_example(p, b).mean() + b["y"].std(),
    "two counts inside": lambda p, b: jnp.mean(by_mean_weight(p, b) + per_example(p, b)),
    "unrolled sum": unrolled_sum,
    "unrolled sum with dropout": with_dropout(unrolled_sum),
    "shuffled": against_others(lambda z: z[jnp.arange(len(z)) ^ 1]),
    "the first": lambda p, b: per_example(p, b)[0],
    "half": lambda p, b: per_example(p, b)[::2].mean(),
    "discounted": weighted_by(lambda b: 0.5 ** jnp.arange(len(b["x"]), dtype=float)),
    "by NumPy": weighted_by(lambda b: 0.5 ** np.arange(len(b["x"]))),
    "by a table": weighted_by(lambda b: jnp.arange(999.0)[: len(b["x"])]),
    "advantages": weighted_by(lambda b: jax.nn.standardize(b["y"][:, 0])),
    "listwise": lambda p, b: jax.nn.log_softmax(per_example(p, b)).mean(),
    "faint variance": lambda p, b: per_example(p, b).mean() + 1e-06 * hidden(p, b).var(0).mean(),
    "capacity": with_capacity,
    "soft maximum": soft_maximum,
    "one too few": lambda p, b: per_example(p, b).sum() / (len(b["x"]) - 1),
    "half, with dropout": with_dropout(lambda p, b: per_example(p, b)[::2].mean()),
    "half masked": weighted_by(lambda b: jnp.ones(len(b["x"])).at[: len(b["x"]) // 2].set(0)),
    "labels by half": weighted_by(lambda b: jnp.repeat(jnp.arange(2.0), len(b["x"]) // 2)),
    "sliced at run time": lambda p, b: jax.lax.dynamic_slice_in_dim(
        per_example(p, b), 0, len(b["x"]) // 2
    ).mean(),
    "branch": lambda p, b: jnp.where(b["y"][:, 0].sum() % 0.2 > 0.1, per_example(p, b).mean(), 0),
    "the first's branch": lambda p, b: jax.lax.cond(
        b["y"][0, 0] > 0, jnp.sin, jnp.cos, per_example(p, b)
    ).mean(),
    "discounted tokens": lambda p, b: jnp.mean(
        (z := hidden(p, b).ravel()) * 0.99 ** jnp.arange(len(z), dtype=float)
    ),
    "integer statistic": weighted_by(
        lambda b: jnp.where((n := (99 * b["y"][:, 0]).astype(int)) == n.max(), 1.0, 0.0)
    ),
    "moving baseline": with_moving_baseline,
    "uncommon function": lambda p, b: jnp.arcsinh(per_example(p, b).mean()),
    "in chunks": lambda p, b: in_chunks(p, b)[2] / len(b["x"]),
    "without remat": lambda p, b: in_chunks(p, b, lambda add: add)[2] / len(b["x"]),
    "looped": lambda p, b: looped_sum(p, b) / len(b["x"]),
    "along features": lambda p, b: jnp.mean(jnp.cumsum(hidden(p, b), 1)[:, ::-1][:, 1:] ** 2),
    "remainder": lambda p, b: mapped(p, b, 5).mean(),
    "of groups": lambda p, b: per_example(p, b).reshape(-1, 2).mean(1).mean(),
    "guarded": lambda p, b: sum_where_positive(p, b) / len(b["x"]),
    "joined pairs": joined_pairs,
    "interleaved copies": lambda p, b: jnp.mean(
        jnp.subtract(
            *(jnp.stack([hidden(p, b), hidden(p, b) ** 2], 1).reshape(-1, 24)[i::2] for i in (0, 1))
        )
        ** 2
    ),
    "experts by search": functools.partial(sorted_by_expert, count=by_search),
    "adversarial": adversarial,
    "class token": lambda p, b: jnp.mean(jnp.tile(p["left"][:1], (len(b["x"]), 1)) * hidden(p, b)),
    "labels of two copies": lambda p, b: jnp.mean(
        jnp.tile(per_example(p, b), 2) * np.repeat([1.0, 2.0], len(b["x"]))
    ),
    "barrier": lambda p, b: per_example(*jax.lax.optimization_barrier((p, b))).mean(),
    "as many features as examples": lambda p, b: jnp.mean(
        jnp.where(jnp.argsort(hidden(p, b)[:, :3]) < 1, hidden(p, b)[:, :3], 0)
    ),
    "sorted by expert": sorted_by_expert,
    "divided first": lambda p, b: (per_example(p, b) / len(b["x"])).sum() + gradtx.global_norm(p),
    "mapped": lambda p, b: jax.lax.map(lambda one: jnp.sum(one @ p["left"]) ** 2, b["x"]).mean(),
    "learnt scale": lambda p, b: jnp.exp(p["router"][0, 0]) * per_example(p, b).mean(),
    "variance of features": lambda p, b: jnp.mean(jnp.var(hidden(p, b), -1)),
    "sum of means": lambda p, b: jnp.mean(hidden(p, b), 0).sum(),
    "padded": lambda p, b: padded(p, b).sum() / len(b["x"]),
    "indexed": lambda p, b: labelled(p, b).mean(),
    "while loop": lambda p, b: after_a_while_loop(p, b).mean(),
    "associative scan": lambda p, b: jax.lax.associative_scan(
        jnp.maximum, hidden(p, b), axis=1
    ).mean(),
    "unrolled": lambda p, b: unrolled_sum(p, b) / len(b["x"]),
    "with dropout": with_dropout(lambda p, b: unrolled_sum(p, b) / len(b["x"])),
    "running mean": running_mean,
    "slots": into_slots,
}
