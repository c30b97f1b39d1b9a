"""A decoder in plain JAX, with scanned, rematerialised layers in bfloat16, as shapes and a loss.

Its builder takes `pin`, which a hand-written step applies to the activations, and gradtx does not.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

VOCABULARY, TOKENS, DEPTH = 32_000, 2048, 128
HALF = jnp.bfloat16
Pin = Callable[..., jax.Array]


class Decoder(NamedTuple):
    shapes: Any
    loss_fn: Callable[[Any, jax.Array], jax.Array]


def cross_entropy(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, tokens[:, 1:]).mean()


def attention(q: jax.Array, k: jax.Array, v: jax.Array, kernel: Any = None) -> jax.Array:
    heads = (x.reshape(*x.shape[:2], -1, DEPTH) for x in (q, k, v))
    mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=kernel)
    return mixed.reshape(q.shape)


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * scale).astype(HALF)


def times(pin: Pin, x: jax.Array, w: jax.Array) -> jax.Array:
    return pin(x @ w.astype(HALF))


def layer(pin: Pin, kernel: str | None, x: jax.Array, w: Any) -> tuple[jax.Array, None]:
    h = norm(x, w["n1"])
    x += times(pin, attention(*(times(pin, h, w[name]) for name in "qkv"), kernel), w["o"])
    h = norm(x, w["n2"])
    gated = jax.nn.silu(times(pin, h, w["gate"])) * times(pin, h, w["up"])
    return x + times(pin, gated, w["down"]), None


def plain(
    pin: Pin,
    width: int,
    hidden: int,
    layers: int,
    *,
    unrolled: bool = False,
    remat: bool = True,
    kernel: str | None = None,
    vocabulary: int = VOCABULARY,
) -> Decoder:
    """Unrolled, it has a leaf for each layer. `kernel` is attention's."""
    own_layer = functools.partial(layer, pin, kernel)
    own_layer = jax.checkpoint(own_layer) if remat else own_layer

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        x = pin(params["embed"].astype(HALF)[tokens[:, :-1]])
        for block in params["blocks"] if unrolled else ():
            x, _ = own_layer(x, block)
        if not unrolled:
            x, _ = jax.lax.scan(own_layer, x, params["blocks"])
        return cross_entropy(times(pin, norm(x, params["norm"]), params["head"]), tokens)

    def leaf(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    block = dict.fromkeys("qkvo", (width, width)) | dict.fromkeys(("n1", "n2"), (width,))
    block |= {"up": (width, hidden), "gate": (width, hidden), "down": (hidden, width)}
    blocks = {name: leaf(*[layers] * (not unrolled), *shape) for name, shape in block.items()}
    ends = {"embed": leaf(vocabulary, width), "head": leaf(width, vocabulary), "norm": leaf(width)}
    return Decoder(ends | {"blocks": [blocks] * layers if unrolled else blocks}, loss_fn)
