"""Real networks, each as its parameters, its loss and a batch of random data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax


class Workload(NamedTuple):
    params: Any
    loss_fn: Callable[[Any, Any], jax.Array]
    batch: dict[str, np.ndarray]


class Transformer(nn.Module):
    """A decoder of 4 layers and width 256, over 8,192 words: 7.4 million parameters."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(8192, 256)(tokens) + nn.Embed(64, 256)(np.arange(tokens.shape[1]))
        for _ in range(4):
            attention = nn.MultiHeadAttention(4, use_bias=False)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(8192)(nn.LayerNorm()(x))


class ConvolutionalNet(nn.Module):
    """A residual net of 12 convolutions, with 64 to 512 channels: 7.8 million parameters."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            return nn.gelu(nn.GroupNorm()(nn.Conv(width, (3, 3), stride, use_bias=False)(x)))

        x = images
        for width in (64, 128, 256, 512):
            x = layer(x, width, stride=2)
            x += layer(layer(x, width), width)
        return nn.Dense(10)(x.mean((1, 2)))


def _classifying(model: nn.Module, inputs: np.ndarray, labels: np.ndarray) -> Workload:
    def loss_fn(params: Any, batch: Any) -> jax.Array:
        logits = model.apply(params, batch["inputs"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    params = jax.jit(model.init)(jax.random.key(0), inputs[:1])
    return Workload(params, loss_fn, {"inputs": inputs, "labels": labels})


def transformer(rows: int, length: int = 32) -> Workload:
    tokens = np.random.default_rng(0).integers(0, 8192, (rows, length + 1), np.int32)
    return _classifying(Transformer(), tokens[:, :-1], tokens[:, 1:])


def convolutional_net(rows: int) -> Workload:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((rows, 32, 32, 3), np.float32)
    return _classifying(ConvolutionalNet(), images, rng.integers(0, 10, rows, np.int32))


def perceptron(layers: int, examples: int) -> Workload:
    """Residual layers of width 64, each a kernel and a bias."""

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        x = batch["inputs"]
        for layer in params:
            x += jax.numpy.tanh(x @ layer["kernel"] + layer["bias"]) / layers
        return (x**2).mean()

    rng = np.random.default_rng(0)
    kernels = rng.standard_normal((layers, 64, 64), np.float32) / 8
    params = [{"kernel": kernel, "bias": np.zeros(64, np.float32)} for kernel in kernels]
    return Workload(params, loss_fn, {"inputs": rng.standard_normal((examples, 64), np.float32)})
