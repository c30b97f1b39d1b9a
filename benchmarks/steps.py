"""The optimizer's step alone: `update` and `apply_updates` under `jit`, with donated buffers."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.contenders import METHODS, measure, torch_runs_here
from benchmarks.timing import machine, ratio_text, table

ROUNDS = 15
MAIN = ["momentum", "adamw", "lars", "lamb", "clip+lamb"]
ROWS = [
    *(("bert", method, "float32") for method in METHODS if method != "lamb by layer"),
    *(("bert", method, "bfloat16") for method in ("adamw", "lamb")),
    ("stacked", "lamb by layer", "float32"),
    *(("resnet", method, "float32") for method in MAIN),
    *(("small", method, "float32") for method in ("adamw", "lamb")),
]


def label(result: dict[str, Any]) -> str:
    dtype = "" if result["dtype"] == "float32" else f", {result['dtype']}"
    return f"{result['tree']}: {result['method']}{dtype}"


def speed_row(result: dict[str, Any]) -> list[str]:
    libraries = result["libraries"]
    peers = [libraries.get(name) for name in ("optax", "torch")]
    return [
        label(result),
        f"{1000 * libraries['gradtx']['step'][1]:.0f}",
        *(ratio_text(peer["over_gradtx"]) if peer else "" for peer in peers),
        f"{result['over_floor'][1]:.1f}",
    ]


def cost_row(result: dict[str, Any]) -> list[str]:
    both = [result["libraries"][name] for name in ("gradtx", "optax")]
    return [
        label(result),
        f"{result['largest_leaf'] / 1e6:.2g}"
        if result["tree"] == "small"
        else f"{result['largest_leaf'] / 1e6:.1f}",
        *(f"{each['scratch'] / 1e6:.1f}" for each in both),
        *(f"{each['trace']:.1f} + {each['compile']:.1f}" for each in both),
    ]


def plot(results: list[dict[str, Any]], path: Path) -> None:
    low, middle, high = np.array([r["libraries"]["optax"]["over_gradtx"] for r in results]).T
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(map(label, results)), middle, xerr=[middle - low, high - middle])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Optax's step time ÷ gradtx's (median and quartiles)")
    figure.suptitle(machine(), fontsize=10)
    figure.savefig(path, dpi=110)


def main(folder: Path) -> None:
    results = [measure(*row, ROUNDS) for row in tqdm(ROWS, desc="steps")]
    plot(results, folder / "figures" / "steps.png")
    print(f"Measured on {machine(*['torch'] * torch_runs_here())}, in {ROUNDS} rounds.\n")
    print("![How many times as fast as Optax each step is](figures/steps.png)\n")
    header = ["Step", "gradtx, ms", "Optax ÷ gradtx", "PyTorch fused ÷ gradtx", "gradtx ÷ floor"]
    print(table(header, [speed_row(result) for result in results]))
    header = ["Step", "Largest leaf, MB", "Scratch, MB: gradtx", "Optax"]
    header += ["Trace + compile, s: gradtx", "Optax"]
    print(table(header, [cost_row(result) for result in results]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
