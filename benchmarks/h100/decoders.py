"""Decoders like `benchmarks.decoder`'s, in Linen and NNX."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.decoder import DEPTH, HALF, VOCABULARY, Decoder, Pin, attention, cross_entropy


def linen(pin: Pin, width: int, hidden: int, layers: int) -> Decoder:
    """With tensor parallelism over "model" named in its boxes, and GPT-2's 50,257 words."""

    def dense(x: jax.Array, features: int, *names: str | None) -> jax.Array:
        init = nn.with_partitioning(nn.initializers.lecun_normal(), names)
        return pin(nn.Dense(features, use_bias=False, dtype=HALF, kernel_init=init)(x), names[1])

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
            h = nn.RMSNorm(dtype=HALF)(x)
            mixed = attention(*(dense(h, width, None, "model") for _ in "qkv"))
            x += dense(mixed, width, "model", None)
            h = nn.gelu(dense(nn.RMSNorm(dtype=HALF)(x), hidden, None, "model"))
            return x + dense(h, width, "model", None), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens: jax.Array) -> jax.Array:
            blocks = nn.scan(
                nn.remat(Block),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=layers,
                metadata_params={nn.PARTITION_NAME: None},
            )
            x, _ = blocks()(pin(nn.Embed(50_257, width, dtype=HALF)(tokens)))
            return dense(nn.RMSNorm(dtype=HALF)(x), 50_257, None, None)

    shapes = jax.eval_shape(lambda: Model().init(jax.random.key(0), jnp.zeros((1, 8), int)))
    return Decoder(
        shapes, lambda p, tokens: cross_entropy(Model().apply(p, tokens[:, :-1]), tokens)
    )


def of_nnx(pin: Pin, width: int, hidden: int, layers: int) -> Decoder:
    """With Flax's own attention, and biases."""

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            shared: dict[str, Any] = {"dtype": HALF, "rngs": rngs}
            self.norms = nnx.List(nnx.LayerNorm(width, **shared) for _ in range(2))
            self.attention = nnx.MultiHeadAttention(width // DEPTH, width, decode=False, **shared)
            self.up = nnx.Linear(width, hidden, **shared)
            self.down = nnx.Linear(hidden, width, **shared)

        def __call__(self, x: jax.Array) -> jax.Array:
            x += pin(self.attention(pin(self.norms[0](x)), mask=nnx.make_causal_mask(x[..., 0])))
            return x + pin(self.down(nnx.gelu(pin(self.up(self.norms[1](x))))))

    class Model(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.embed = nnx.Embed(VOCABULARY, width, dtype=HALF, rngs=rngs)
            self.blocks = nnx.vmap(Block)(nnx.Rngs(jax.random.split(rngs(), layers)))
            self.head = nnx.Linear(width, VOCABULARY, dtype=HALF, rngs=rngs)

        def __call__(self, tokens: jax.Array) -> jax.Array:
            layer = nnx.remat(lambda x, block: block(x))
            scan = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return pin(self.head(scan(pin(self.embed(tokens)), self.blocks)))

    graph, shapes = nnx.split(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
    return Decoder(
        shapes, lambda p, tokens: cross_entropy(nnx.merge(graph, p)(tokens[:, :-1]), tokens)
    )
