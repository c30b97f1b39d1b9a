"""The optimizer's step alone: `update` and `apply_updates`, with the state donated."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import decoder
from benchmarks.accelerator.model import RATE, STACKED, adamw, is_small, random_like
from benchmarks.contenders import JaxRun, copy_run, measure, torch_runs_here
from benchmarks.timing import interleaved, machine, milliseconds, ratio_text, row, summary, table

ROUNDS = 9


def in_float32() -> Iterator[str]:
    yield f"{machine(*['torch'] * torch_runs_here())}\n"
    peers = "Optax ÷ gradtx", "PyTorch fused ÷ gradtx"
    yield table(["Step", "gradtx, ms", *peers, "gradtx ÷ floor"], []).strip()
    large = [("bert", name) for name in ("adamw", "lars", "lamb", "clip+lamb")]
    large += [("stacked", "adamw"), ("stacked", "lamb by layer")]
    for tree, method in [("few", "adamw")] if is_small() else large:
        found = measure(tree, method, "float32", ROUNDS)
        runs = found["libraries"]
        ratios = [
            ratio_text(runs[n]["over_gradtx"]) if n in runs else "" for n in ("optax", "torch")
        ]
        own = milliseconds(runs["gradtx"]["step"][1])
        yield row([f"{tree}: {method}", own, *ratios, f"{found['over_floor'][1]:.2f}"])


def _shapes(width: int, hidden: int, layers: int) -> dict[str, Any]:
    """The decoder's leaves, by path."""
    sizes = (128, 256, 2) if is_small() else (width, hidden, layers)
    vocabulary = 256 if is_small() else decoder.VOCABULARY
    shapes = decoder.plain(lambda x: x, *sizes, vocabulary=vocabulary).shapes
    return dict(zip(gradtx.leaf_paths(shapes), jax.tree.leaves(shapes), strict=True))


def _size(shapes: Mapping[str, Any]) -> int:
    return sum(math.prod(leaf.shape) for leaf in shapes.values())


def in_fewer_bits() -> Iterator[str]:
    shapes = _shapes(2048, 5632, 16)
    yield f"Clipped AdamW on {_size(shapes) / 1e6:.3g}M parameters, on {machine()}\n"
    yield table(["Parameters", "Moments", "ms", "÷ floor", "Scratch, MB"], []).strip()
    # The floor reads the gradient twice, and reads and writes the parameters and the state once.
    floors = {
        ("float32", 32): 32,
        ("bfloat16", 32): 32,
        ("bfloat16", 16): 24,
        ("bfloat16", 8): 14.25,
    }
    for (dtype, bits), floor in floors.items():
        tx = adamw() if bits == 32 else gradtx.narrow_moments(adamw(), bits)
        run = JaxRun(gradtx, tx, *(random_like(shapes, seed, dtype) for seed in (0, 1)))
        times = interleaved({"step": run, "copy": copy_run(_size(shapes))}, ROUNDS)
        over_floor = summary(times["step"] / (times["copy"] * floor / 12))
        cells = milliseconds(summary(times["step"])[1]), ratio_text(over_floor)
        yield row([dtype, f"{bits} bits", *cells, f"{run.costs['scratch'] / 1e6:.0f}"])
        del run


def of_matrix_optimizers() -> Iterator[str]:
    shapes = _shapes(1024, 4096, 12)
    shapes = {path: leaf for path, leaf in shapes.items() if leaf.ndim == 3}
    yield f"The decoder's {_size(shapes) / 1e6:.3g}M hidden weights, on {machine()}\n"
    numbers = dict.fromkeys(shapes, optax.contrib.MuonDimensionNumbers(1, 2))
    optimizers = {
        "`muon`": gradtx.muon(RATE, stacked=STACKED),
        "Optax's `muon`": optax.contrib.muon(RATE, muon_weight_dimension_numbers=numbers),
        "The recipe's Muon": gradtx.large_batch_optimizer(64, 100, method="muon", stacked=STACKED),
        "`shampoo`": gradtx.shampoo(RATE, stacked=STACKED),
    }
    params, grads = (random_like(shapes, seed) for seed in (0, 1))
    runs = {name: JaxRun(gradtx, tx, params, grads) for name, tx in optimizers.items()}
    times = interleaved(runs, 5)
    if not all(jnp.isfinite(x).all() for run in runs.values() for x in run.params.values()):
        raise AssertionError("a step gave parameters that are not finite")
    rows = [
        [name, milliseconds(summary(each)[1]), ratio_text(summary(each / times["`muon`"]))]
        for name, each in times.items()
    ]
    yield table(["Step", "ms", "÷ `muon`"], rows)
