"""Three small but real tasks."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples import datasets, texts
from examples.datasets import Data

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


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
    """A decoder over bytes, of 2 layers and width 64."""

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool) -> jax.Array:
        length = tokens.shape[1]
        x = (
            nn.Embed(texts.BOUNDARY + 1, 64)(tokens)
            + nn.Embed(length, 64)(jnp.arange(length))[None]
        )
        for _ in range(2):
            attention = nn.MultiHeadAttention(2, use_bias=False)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(64)(nn.relu(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def fashion_mnist(folder: Path) -> dict[str, Data]:
    """The last 5,000 training images are the validation split."""
    training, test = (
        {"inputs": data["image"], "targets": data["label"]}
        for data in datasets.mnist_format(folder)
    )
    return {
        "training": jax.tree.map(lambda x: x[:-5000], training),
        "validation": jax.tree.map(lambda x: x[-5000:], training),
        "test": test,
    }


def python_source(folder: Path) -> dict[str, Data]:
    """Full rows of 32 bytes. One module in ten is for validation, and one in ten for the test."""
    documents = texts.read_documents(texts.standard_library())
    shares = {
        "training": ([d for n, d in enumerate(documents) if n % 10 > 1], 65_536),
        "validation": (documents[0::10], 4096),
        "test": (documents[1::10], 4096),
    }
    splits = {}
    for name, (own, size) in shares.items():
        rows = texts.sequences(own, 32)
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(rows["mask"].all(1)))[:size]
        splits[name] = {key: rows[key][chosen].astype(np.int32) for key in ("inputs", "targets")}
    return splits


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its data.

    Attributes:
        microbatch: The most rows that go through the model at once, and so that BatchNorm sees.
        score: What runs are ranked by: "accuracy" or "loss".
    """

    name: str
    model: nn.Module
    load: Callable[[Path], dict[str, Data]]
    epochs: int
    base_batch: int
    microbatch: int
    score: str

    def first_variables(self, inputs: Any, seed: Any) -> tuple[Any, Any]:
        """The parameters and the model state, which is None without BatchNorm."""
        variables = _jitted_init(self.model)(jax.random.key(seed), inputs[:1])
        return variables.pop("params"), variables or None

    def loss(self, params: Any, batch: Data, model_state: Any = None) -> Any:
        variables = {"params": params, **(model_state or {})}
        logits, new_state = self.model.apply(
            variables, batch["inputs"], True, mutable="batch_stats"
        )
        loss = _cross_entropy(logits, batch)
        return loss if model_state is None else (loss, new_state)

    def scores(self, params: Any, batch: Data, model_state: Any = None) -> dict[str, jax.Array]:
        logits = self.model.apply({"params": params, **(model_state or {})}, batch["inputs"], False)
        accuracy = 100 * jnp.mean(logits.argmax(-1) == batch["targets"])
        return {"loss": _cross_entropy(logits, batch), "accuracy": accuracy}


@functools.cache
def _jitted_init(model: nn.Module) -> Any:
    return jax.jit(functools.partial(model.init, training=False))


def _cross_entropy(logits: jax.Array, batch: Data) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", Mlp(), fashion_mnist, 15, 128, 1024, "accuracy"),
        Workload("transformer", Transformer(), python_source, 1, 8, 32, "loss"),
        Workload("convnet", ConvNet(), fashion_mnist, 8, 64, 128, "accuracy"),
    )
}
