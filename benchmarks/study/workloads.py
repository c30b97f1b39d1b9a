"""Small but real tasks."""

import dataclasses
import functools
import gzip
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.study import networks
from examples import datasets, texts
from examples.datasets import Data

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")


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


def noised_images(folder: Path) -> dict[str, Data]:
    """Fashion-MNIST at 14×14. Each training image appears six times, with other seeds."""
    splits, first = {}, 0
    for name, data in fashion_mnist(folder).items():
        small = np.uint8(255 * data["inputs"].reshape(-1, 14, 2, 14, 2).mean((2, 4)).round(4))
        images = np.tile(small.reshape(-1, 196), (6 if name == "training" else 1, 1))
        seeds = np.arange(first, first := first + len(images), dtype=np.int32)
        splits[name] = {"inputs": {"image": images, "seed": seeds}, "targets": seeds}
    return splits


def recorded_sources() -> list[bytes]:
    """Python 3.11's standard library, which the recorded runs read, whichever Python runs this."""
    command = ["python3.11", "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"]
    folder = subprocess.check_output(command, text=True).strip()
    return texts.read_documents(texts.standard_library(folder))


def python_source(folder: Path) -> dict[str, Data]:
    return _text_splits(recorded_sources())


def dictionary(folder: Path) -> dict[str, Data]:
    """GCIDE, from Debian's dict-gcide, in pieces of 64 kB with each run of white space as one."""
    text = b" ".join(gzip.decompress(DICTIONARY.read_bytes()).split())
    return _text_splits([text[start : start + 2**16] for start in range(0, len(text), 2**16)])


def _text_splits(documents: list[bytes]) -> dict[str, Data]:
    """Full rows of 32 bytes. One document in ten is for validation, and one in ten for the test."""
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
        score: What runs are ranked by: "accuracy", "loss", the squared "error" of a copy, or the
            mean square of the model's "residual".
    """

    name: str
    model: nn.Module
    load: Callable[[Path], dict[str, Data]]
    epochs: float
    base_batch: int
    microbatch: int
    score: str

    def first_variables(self, inputs: Any, seed: Any) -> tuple[Any, Any]:
        """The parameters and the model state, which is None without BatchNorm."""
        variables = _jitted_init(self.model)(
            jax.random.key(seed), jax.tree.map(lambda x: x[:1], inputs)
        )
        return variables.pop("params"), variables or None

    def loss(self, params: Any, batch: Data, model_state: Any = None) -> Any:
        variables = {"params": params, **(model_state or {})}
        logits, new_state = self.model.apply(
            variables, batch["inputs"], True, mutable="batch_stats"
        )
        loss = self._loss_of(logits, batch)
        return loss if model_state is None else (loss, new_state)

    def axes(self, params: Any, batch: Data, model_state: Any = None) -> Any:
        """The parameters' axes as the loss shows them, in a tree like theirs."""
        found = gradtx.find_axes(params, lambda p, b: self.loss(p, b, model_state), batch)
        return jax.tree.unflatten(jax.tree.structure(params), found.values())

    def scores(self, params: Any, batch: Data, model_state: Any = None) -> dict[str, jax.Array]:
        logits = self.model.apply({"params": params, **(model_state or {})}, batch["inputs"], False)
        scores = {"loss": self._loss_of(logits, batch)}
        if self.score == "accuracy":
            scores["accuracy"] = 100 * jnp.mean(logits.argmax(-1) == batch["targets"])
        return scores

    def _loss_of(self, outputs: jax.Array, batch: Data) -> jax.Array:
        if self.score == "residual":
            return jnp.square(outputs).mean()
        if self.score == "error":
            return jnp.square(outputs - batch["inputs"]).sum((1, 2)).mean()
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["targets"]).mean()


@functools.cache
def _jitted_init(model: nn.Module) -> Any:
    return jax.jit(functools.partial(model.init, training=False))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("transformer", networks.Transformer(), python_source, 1, 8, 16, "loss"),
        Workload("wide", networks.Transformer(128), python_source, 1, 8, 16, "loss"),
        Workload("llama", networks.Llama(), dictionary, 1, 8, 16, "loss"),
        Workload("mlp", networks.Mlp(), fashion_mnist, 15, 128, 1024, "accuracy"),
        Workload("convnet", networks.ConvNet(), fashion_mnist, 8, 64, 128, "accuracy"),
        Workload("autoencoder", networks.Autoencoder(), fashion_mnist, 10, 64, 1024, "error"),
        Workload("vit", networks.VisionTransformer(), fashion_mnist, 2, 16, 64, "accuracy"),
        Workload("diffusion", networks.Diffusion(), noised_images, 1, 48, 1024, "residual"),
    )
}
