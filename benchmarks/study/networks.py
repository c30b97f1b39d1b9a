"""The study's networks."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from examples import texts


class Mlp(nn.Module):
    """784-256-128-10."""

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = images.reshape(len(images), -1)
        for width in (256, 128):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class StridedConvolution(nn.Module):
    """3×3 with stride 2, as a product: inside a loop, XLA's CPU convolution is ten times slower."""

    channels: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows, side, _, inputs = x.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (3, 3, inputs, self.channels))
        x = jnp.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])
        shifted = [
            jax.lax.slice(x, (0, i, j, 0), (rows, i + side - 1, j + side - 1, inputs), (1, 2, 2, 1))
            for i, j in np.ndindex(3, 3)
        ]
        patches = jnp.concatenate(shifted, -1).reshape(-1, 9 * inputs)
        return (patches @ kernel.reshape(-1, self.channels)).reshape(rows, side // 2, side // 2, -1)


class ConvNet(nn.Module):
    """Two strided convolutions and a hidden layer, each with BatchNorm."""

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        def normalised(x: jax.Array) -> jax.Array:
            flat = x.reshape(-1, x.shape[-1])
            return nn.relu(nn.BatchNorm(not training, momentum=0.9)(flat)).reshape(x.shape)

        x = images[..., None]
        for channels in (16, 32):
            x = normalised(StridedConvolution(channels)(x))
        return nn.Dense(10)(normalised(nn.Dense(64, use_bias=False)(x.reshape(len(x), -1))))


class Transformer(nn.Module):
    """A decoder over bytes, with heads of 32."""

    width: int = 64
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool) -> jax.Array:
        length, width = tokens.shape[1], self.width
        x = (
            nn.Embed(texts.BOUNDARY + 1, width)(tokens)
            + nn.Embed(length, width)(jnp.arange(length))[None]
        )
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(width // 32, use_bias=False)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(width)(nn.relu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


_small = nn.initializers.normal(0.02)
_dense = functools.partial(nn.Dense, use_bias=False, kernel_init=_small)


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[-2])[:, None] * 10_000 ** (-np.arange(half) / half)
    cos, sin, first, second = np.cos(angles), np.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


class LlamaLayer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        examples, length, width = x.shape
        h = nn.RMSNorm()(x)
        q, k, v = (
            _dense(width, name=name)(h).reshape(examples, length, -1, 32).swapaxes(1, 2)
            for name in "qkv"
        )
        scores = jnp.where(np.tri(length, dtype=bool), _rotated(q) @ _rotated(k).mT, -1e9)
        mixed = nn.softmax(scores / 32**0.5) @ v
        x += _dense(width, name="o")(mixed.swapaxes(1, 2).reshape(x.shape))
        h = nn.RMSNorm()(x)
        gate, up = (_dense(2 * width, name=name)(h) for name in ("gate", "up"))
        return x + _dense(width, name="down")(nn.silu(gate) * up), None


class Llama(nn.Module):
    """3 scanned layers of width 64: RMSNorm, rotary positions, SwiGLU and a tied embedding."""

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool) -> jax.Array:
        embedding = nn.Embed(texts.BOUNDARY + 1, 64, embedding_init=_small)
        layers = nn.scan(
            LlamaLayer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
            unroll=3,
        )
        x, _ = layers(name="layers")(embedding(tokens), None)
        return embedding.attend(nn.RMSNorm()(x))


class Autoencoder(nn.Module):
    """784-256-64-16-64-256-784, with tanh and a linear code."""

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = images.reshape(len(images), -1)
        for widths in ((256, 64, 16), (64, 256, 784)):
            for width in widths[:-1]:
                x = nn.tanh(nn.Dense(width)(x))
            x = nn.Dense(widths[-1])(x)
        return x.reshape(images.shape)


class VisionTransformer(nn.Module):
    """2 layers of width 64 over 16 patches of 7×7, with learned positions and a mean at the end."""

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        patches = images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
        x = nn.Dense(64)(patches) + self.param("positions", _small, (1, 16, 64))
        for _ in range(2):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
            x += nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


class Diffusion(nn.Module):
    """A residual MLP of width 256 that predicts the velocity from noise to an image of 14×14.

    Each example has a seed for its time and its noise. The result is the prediction's error.
    """

    @nn.compact
    def __call__(self, inputs: dict[str, jax.Array], training: bool) -> jax.Array:
        def draws(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
            time, noise = jax.random.split(jax.random.key(seed))
            return jax.random.uniform(time, (1,)), jax.random.normal(noise, (196,))

        images, (time, noise) = (
            inputs["image"].astype(float) / 127.5 - 1,
            jax.vmap(draws)(inputs["seed"]),
        )
        angles = time * np.geomspace(1, 100, 16, dtype=np.float32)[None]
        clock = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)
        x = nn.Dense(256)(time * images + (1 - time) * noise)
        for _ in range(2):
            h = nn.Dense(256)(nn.LayerNorm()(x)) * (1 + nn.Dense(256)(clock))
            x += nn.Dense(256)(nn.silu(h))
        return nn.Dense(196, kernel_init=nn.initializers.zeros)(x) - (images - noise)
