"""The decoder that the sections train, and its optimizers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks import decoder

RATE = 1e-3
STACKED = "blocks/*"


def is_small() -> bool:
    return jax.default_backend() == "cpu"


def clipped(library: Any, tx: Any) -> Any:
    return library.chain(library.clip_by_global_norm(1.0), tx)


def adamw(library: Any = gradtx) -> Any:
    return clipped(library, library.adamw(RATE))


class Workload(NamedTuple):
    make_params: Callable[[], Any]
    loss_fn: Callable[[Any, jax.Array], jax.Array]
    batch: np.ndarray


def random_like(shapes: Any, seed: int, dtype: Any = jnp.float32) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    keys = jax.random.split(jax.random.key(seed), len(leaves))
    draws = (0.02 * jax.random.normal(k, x.shape, dtype) for k, x in zip(keys, leaves, strict=True))
    return jax.tree.unflatten(structure, draws)


def workload(devices: int = 1, dtype: Any = jnp.float32) -> Workload:
    """On an accelerator, 267M parameters and 8 sequences of 1,024 tokens for each device."""
    sizes, examples, length = ((128, 256, 2), 2, 16) if is_small() else ((1024, 4096, 12), 8, 1024)
    # PyTorch picks flash attention by itself, and JAX has to be told.
    kernel = "cudnn" if jax.default_backend() == "gpu" else None
    vocabulary = 256 if is_small() else decoder.VOCABULARY
    shapes, loss_fn = decoder.plain(lambda x: x, *sizes, kernel=kernel, vocabulary=vocabulary)
    batch = np.random.default_rng(0).integers(0, vocabulary, (examples * devices, length + 1))
    return Workload(lambda: random_like(shapes, 0, dtype), loss_fn, batch.astype(np.int32))
