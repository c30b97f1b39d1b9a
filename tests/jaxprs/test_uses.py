"""Each weight's role, read from the traced loss. The expected axes follow from each formula."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gradtx
from gradtx import Axes
from tests.tokens import mesh_of
from tests.trees import lenient

pytestmark = pytest.mark.compiler

BATCH = {
    "x": jax.ShapeDtypeStruct((4, 5, 8), jnp.float32),
    "ids": jax.ShapeDtypeStruct((4, 5), jnp.int32),
}
VECTOR = Axes(kind="vector")


def matrix(inputs, outputs, kind="matrix", **more):
    return Axes(inputs=inputs, outputs=outputs, kind=kind, **more)


def rotary(q):
    first, second = jnp.split(q, 2, -1)
    cos, sin = np.ones((2, 2), "f")
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def gated(y):
    return jax.nn.silu(y[..., :4]) * y[..., 4:]


def by_expert(w, x, ids):
    return jax.lax.ragged_dot(x.reshape(-1, 8), w, jnp.bincount(ids.ravel(), length=3))


def convolved(w, x, **options):
    return jax.lax.conv_general_dilated(
        x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


def in_shards(w, x):
    specs = {"in_specs": (jax.P(None, "data"), jax.P()), "out_specs": jax.P(None, None, "data")}
    return jax.shard_map(
        lambda w, x: jnp.einsum("btd,dhk->bthk", x, w.reshape(8, -1, 2)), mesh=mesh_of(2), **specs
    )(w, x)


def normalised(v, g):
    return g * v / jnp.linalg.norm(v, axis=1, keepdims=True)


# Each layer takes its weights, activations and tokens. Another layer follows it.
LAYERS = {
    "transposed and cast": (lambda w, x, _: x @ w.astype(jnp.bfloat16).T, {(6, 8): matrix(1, 0)}),
    "heads": (lambda w, x, _: jnp.einsum("btd,hdk->bthk", x, w), {(2, 8, 4): matrix(1, (0, 2))}),
    "Qwen's rotated keys": (
        lambda w, x, _: rotary(jnp.einsum("btd,dhk->bthk", x, w)),
        {(8, 2, 4): matrix(0, (1, 2))},
    ),
    "Gemma's keys and values": (
        lambda w, x, _: jnp.subtract(*jnp.einsum("btd,chdk->cbthk", x, w)),
        {(2, 3, 8, 4): matrix(2, (0, 1, 3), parts=(1, 1))},
    ),
    "merged heads": (lambda w, x, _: x @ w.reshape(8, 6), {(2, 4, 6): matrix((0, 1), 2)}),
    "unequal parts": (
        lambda w, x, _: jnp.hstack([y.max(-1) for y in jnp.split(x @ w, [8, 10], -1)]),
        {(8, 12): matrix(0, 1, parts=(8, 2, 2))},
    ),
    "parts by slices": (
        lambda w, b, x, _: gated(x @ w + b),
        {(8, 8): matrix(0, 1, parts=(4, 4)), (8,): VECTOR},
    ),
    "parts of the weight": (
        lambda w, x, _: (x @ w[:, :3]) * (x @ w[:, 3:]),
        {(8, 6): matrix(0, 1, parts=(3, 3))},
    ),
    "interleaved parts": (
        lambda w, x, _: gated((x @ w).reshape(4, 5, 2, 8)),
        {(8, 16): matrix(0, 1)},
    ),
    "indexed layers": (
        lambda w, x, _: jnp.tanh(x @ w[0]) @ w[1],
        {(2, 8, 8): matrix(1, 2, layers=0)},
    ),
    "layers in a loop": (
        lambda w, x, _: jax.lax.fori_loop(0, (x > 0).sum(), lambda i, x: x @ w[i], x),
        {(2, 8, 8): matrix(1, 2, layers=0)},
    ),
    "a branch": (
        lambda w, x, _: jax.lax.cond(x.sum() > 0, lambda: x @ w.T, lambda: x[..., :6]),
        {(6, 8): matrix(1, 0)},
    ),
    "shard_map": (lambda w, x, _: in_shards(w, x), {(8, 12): matrix(0, 1)}),
    "batched experts": (
        lambda w, b, x, _: jnp.einsum("ecd,edf->ecf", x, w) + b[:, None],
        {(4, 8, 6): matrix(1, 2, experts=0), (4, 6): Axes(experts=0) | VECTOR},
    ),
    "ragged experts": (by_expert, {(3, 8, 6): matrix(1, 2, experts=0)}),
    "gathered experts": (
        lambda w, x, ids: jnp.einsum("btd,btfd->btf", x, w[ids]),
        {(3, 6, 8): matrix(2, 1, experts=0)},
    ),
    "convolution": (lambda w, x, _: convolved(w, x), {(4, 8, 6): matrix((0, 1), 2)}),
    "depthwise": (
        lambda w, x, _: convolved(w, x, feature_group_count=8),
        {(3, 1, 8): matrix((0, 1), 2)},
    ),
    "transposed convolution": (
        lambda w, x, _: jax.lax.conv_transpose(x, w, (2,), "SAME", transpose_kernel=True),
        {(3, 6, 8): matrix((0, 2), 1)},
    ),
    "merged LoRA": (
        lambda w, a, b, x, _: x @ (w + 2 * b @ a).T,
        {(6, 8): matrix(1, 0), (2, 8): matrix(1, 0), (6, 2): matrix(1, 0)},
    ),
    "LoRA beside": (
        lambda w, a, b, x, _: x @ w + x @ a @ b,
        {(8, 6): matrix(0, 1), (8, 2): matrix(0, 1), (2, 6): matrix(0, 1)},
    ),
    "weight normalisation": (
        lambda v, g, x, _: x @ normalised(v, g).T,
        {(6, 8): matrix(1, 0), (6, 1): VECTOR},
    ),
    "lookup": (lambda w, _, ids: w.T[ids], {(8, 50): matrix(1, 0, "embedding")}),
    "lookup of one token at a time, as in Equinox": (
        lambda w, _, ids: jax.vmap(jax.vmap(lambda token: w[token]))(ids),
        {(50, 8): matrix(0, 1, "embedding")},
    ),
    "lookup in a loop": (
        lambda w, _, ids: jax.lax.map(lambda token: w[token], ids.ravel()),
        {(50, 8): matrix(0, 1, "embedding")},
    ),
    "one-hot lookup": (
        lambda w, _, ids: jax.nn.one_hot(ids, 50) @ w,
        {(50, 8): matrix(0, 1, "embedding")},
    ),
    "position table": (
        lambda w, p, _, ids: w[ids] + p[:5],
        {(50, 8): matrix(0, 1, "embedding"), (9, 8): matrix(0, 1, "embedding")},
    ),
    "a norm for each head": (
        lambda s, b, x, _: x.reshape(4, 5, 2, 4) * s + b,
        {(2, 4): VECTOR, (1, 2, 4): VECTOR},
    ),
    "a learned query": (
        lambda q, w, x, _: jnp.einsum("bqd,btd->btq", jnp.tile(q, (4, 1, 1)) @ w, x),
        {(1, 1, 6): VECTOR, (6, 8): matrix(0, 1)},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    layer, expected = LAYERS[name]

    def loss_fn(params, batch):
        hidden = jnp.tanh(layer(*params["own"], batch["x"], batch["ids"]))
        return (hidden.mean(-1, keepdims=True) * jnp.ones(3)) @ params["last"]

    own = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in expected]
    with lenient():
        found = gradtx.find_axes({"own": own, "last": jnp.ones((3, 2))}, loss_fn, BATCH)
    assert list(found.values()) == [matrix(0, 1, "head"), *expected.values()]


def test_heads_ties_and_tokens():
    def loss_fn(params, batch):
        x = params["table"][batch["ids"]]
        x, _ = jax.lax.scan(
            lambda x, w: (jnp.tanh(jnp.tanh(x @ w) @ params["again"]), None), x, params["stack"]
        )
        return x @ params["table"].T, x[:, 0] @ params["actor"], x[:, 0] @ params["critic"]

    shapes = {
        "table": (50, 8),
        "stack": (3, 8, 8),
        "again": (8, 8),
        "actor": (8, 4),
        "critic": (8, 1),
    }
    found = gradtx.find_axes({k: jnp.ones(shape) for k, shape in shapes.items()}, loss_fn, BATCH)
    kinds = {
        "table": "tied",
        "stack": "matrix",
        "again": "matrix",
        "actor": "head",
        "critic": "head",
    }
    assert {path: axes.kind for path, axes in found.items()} == kinds
    assert found.tokens == {"table": 20, "stack": 20, "again": 60, "actor": 4, "critic": 4}


def test_a_layer_before_a_frozen_one_is_no_head():
    found = gradtx.find_axes(
        jnp.ones((8, 6)), lambda w, b: b["x"] @ w @ np.ones((6, 2), "f"), BATCH
    )
    assert found[""].kind == "matrix"


def test_what_the_user_declares_wins():
    params = {"a": jnp.ones((2, 8, 4)), "b": jnp.ones((4, 4))}

    def loss_fn(params, batch):
        return jnp.einsum("btd,hdk->bthk", batch["x"], params["a"]) @ params["b"]

    found = gradtx.find_axes(params, loss_fn, BATCH, stacked="a", axes={"b": Axes(kind="matrix")})
    assert found == {"a": matrix(1, 2, layers=0), "b": matrix(0, 1)}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        experts = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        return x + nn.Einsum((6, 8), "ebtf,fd->btd")(
            experts(6, name="experts")(jnp.stack([x] * 3))
        ), None


def test_linen_with_layers_on_the_second_axis():
    blocks = nn.scan(
        nn.remat(Block), variable_axes={"params": 1}, split_rngs={"params": True}, length=2
    )()
    with lenient():
        params = jax.eval_shape(lambda x: blocks.init(jax.random.key(0), x, None), BATCH["x"])[
            "params"
        ]
        found = gradtx.find_axes(
            params, lambda p, b: blocks.apply({"params": p}, b["x"], None), BATCH
        )
    expected = {
        f"MultiHeadAttention_0/{name}/kernel": matrix(0, (2, 3), layers=1)
        for name in ("query", "key", "value")
    }
    expected |= {
        "MultiHeadAttention_0/out/kernel": matrix((0, 2), 3, layers=1),
        "experts/kernel": matrix(2, 3, layers=1, experts=0),
        "experts/bias": Axes(layers=1, experts=0) | VECTOR,
        "Einsum_0/kernel": matrix(0, 2, layers=1),
    }
    assert found == dict.fromkeys(found, Axes(layers=1) | VECTOR) | expected


def test_nnx_with_scanned_experts():
    def build():
        def block(rngs):
            experts = nnx.Einsum("ecd,edf->ecf", (4, 8, 6), rngs=rngs)
            return nnx.Sequential(nnx.RMSNorm(8, rngs=rngs), experts, nnx.Linear(6, 8, rngs=rngs))

        return nnx.vmap(block)(nnx.Rngs(jax.random.split(jax.random.key(0), 3)))

    def loss_fn(params, batch):
        scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(batch["x"], nnx.merge(graph, params))

    with lenient():
        graph, params = nnx.split(nnx.eval_shape(build))
        found = gradtx.find_axes(params, loss_fn, BATCH)
    assert found == {
        "layers/0/scale": Axes(layers=0) | VECTOR,
        "layers/1/kernel": matrix(2, 3, layers=0, experts=1),
        "layers/2/bias": Axes(layers=0) | VECTOR,
        "layers/2/kernel": matrix(1, 2, layers=0),
    }


class Mixture(eqx.Module):
    experts: eqx.nn.Linear
    mix: jax.Array

    def __init__(self, key):
        self.experts = eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 6, key=key))(
            jax.random.split(key, 3)
        )
        self.mix = jnp.ones((8, 3, 6))

    def __call__(self, x):
        each = eqx.filter_vmap(lambda expert, x: expert(x))(self.experts, jnp.stack([x] * 3))
        return jnp.einsum("def,ef->d", self.mix, jnp.tanh(each))


def test_equinox_with_scanned_experts():
    def forward(model, x):
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, model[0])
        return model[1](x)

    with lenient():
        keys = jax.random.split(jax.random.key(0), 2)
        model = eqx.filter_vmap(Mixture)(keys), eqx.nn.MLP(8, 2, 4, 1, key=keys[0])
        found = gradtx.find_axes(
            model, lambda m, b: jax.vmap(lambda x: forward(m, x))(b["x"][0]), BATCH
        )
    assert found == dict.fromkeys(found, VECTOR) | {
        "0/experts/weight": matrix(3, 2, layers=0, experts=1),
        "0/experts/bias": Axes(layers=0, experts=1) | VECTOR,
        "0/mix": matrix((2, 3), 1, layers=0),
        "1/layers/0/weight": matrix(1, 0),
        "1/layers/1/weight": matrix(1, 0, "head"),
    }
