"""Exact gradient accumulation, beside a hand-written loop that averages the microbatches."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks import decoder
from benchmarks.h100 import fsdp
from benchmarks.timing import table
from gradtx.jaxprs.searches import flops
from gradtx.sharding.programs import peak_bytes

EXPERTS, CHUNK = 8, 512
LOSSES = {
    "A masked token mean": {},
    "With dropout": {"dropout": 0.1},
    "With labels picked by `arange`": {"head": "picked"},
    "With a cross-entropy in chunks": {"head": "chunks"},
    "With a balance term in each layer": {"balance": 0.01},
    "A contrastive loss": {"head": "contrastive"},
}


def _model(
    pin: decoder.Pin, dropout: float = 0, balance: float = 0, head: str = "plain"
) -> decoder.Decoder:
    def layer(x: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
        x, _ = decoder.layer(pin, None, x, given[0])
        if dropout:
            x = jnp.where(jax.random.bernoulli(given[1], 1 - dropout, x.shape), x, 0)
        chances = jax.nn.softmax(x[..., :EXPERTS].astype(jnp.float32))
        load = jax.nn.one_hot(chances.argmax(-1), EXPERTS).mean((0, 1))
        return x, EXPERTS * jnp.sum(load * chances.mean((0, 1)))

    def summed(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = decoder.times(pin, x, params["head"]).astype(jnp.float32)
        if head == "picked":
            rows, places = jnp.arange(len(x))[:, None], jnp.arange(x.shape[1])
            losses = -jax.nn.log_softmax(logits)[rows, places, labels]
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.sum(losses, where=labels > 0)

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        x, labels = pin(params["embed"].astype(decoder.HALF)[tokens[:, :-1]]), tokens[:, 1:]
        keys = jax.random.split(jax.random.key(0), len(params["blocks"]["q"]))
        x, terms = jax.lax.scan(jax.checkpoint(layer), x, (params["blocks"], keys))
        x = decoder.norm(x, params["norm"])
        if head == "contrastive":
            left, right = jnp.split(x.astype(jnp.float32).mean(1), 2, -1)
            return -jnp.mean(jnp.diag(jax.nn.log_softmax(left @ right.T)))
        if head == "chunks":
            chunks = [
                y.reshape(len(y), -1, CHUNK, *y.shape[2:]).swapaxes(0, 1) for y in (x, labels)
            ]
            total = jax.lax.map(jax.checkpoint(lambda own: summed(params, *own)), chunks).sum()
        else:
            total = summed(params, x, labels)
        mean = total / jnp.sum(labels > 0)
        return mean + balance * terms.sum() if balance else mean

    return decoder.Decoder(fsdp.SEVEN(pin).shapes, loss_fn)


class Comparison(NamedTuple):
    """Both peaks, the ratio of gradtx's products to the loop's, and gradtx's forward passes."""

    peak: int
    peak_by_hand: int
    products: float
    passes: int


def compare(name: str) -> Comparison:
    case = fsdp.Case(functools.partial(_model, **LOSSES[name]), devices=8, microbatches=16)
    mesh, batch = fsdp.mesh_of(case), fsdp.batch_of(case)
    dp, shapes = fsdp.trainer(case, mesh)
    plan, theirs = dp.plan(shapes, batch), fsdp.by_hand(case, mesh, batch)
    products = plan.gradient_flops * case.devices / flops(theirs.jaxpr)
    return Comparison(plan.peak, peak_bytes(theirs.lower().compile()), products, plan.passes)


def report() -> str:
    rows = []
    for name in LOSSES:
        found = compare(name)
        peaks = f"{found.peak / 1e9:.1f} / {found.peak_by_hand / 1e9:.1f}"
        rows.append([name, peaks, f"{found.products:.2f}", str(found.passes)])
    return table(["Loss", "Peak, GB", "Products, as a ratio", "Forward passes"], rows)
