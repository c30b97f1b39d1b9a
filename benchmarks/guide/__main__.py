"""Redraw the figures of docs/why-large-batches.md, and rewrite the numbers under them."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.guide import bend, limits, noise
from benchmarks.pages import DOCS, write_section
from benchmarks.study.workloads import DEBIAN_FOLDER

# Each takes the data's folder and a figure to draw on, and returns what it measured, as text.
SECTIONS = {
    section.__name__: section
    for section in (
        noise.variance,
        noise.momentum,
        noise.floor,
        bend.bend,
        limits.stability,
        limits.layers,
        limits.minima,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="Fashion-MNIST's folder")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    args = parser.parse_args()
    for name in tqdm(args.only, desc="guide"):
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        text = SECTIONS[name](args.data, figure)
        figure.savefig(DOCS / "figures" / f"{name}.png", dpi=100)
        picture = f"![{SECTIONS[name].__doc__}](figures/{name}.png)"
        write_section(DOCS / "why-large-batches.md", name, f"{picture}\n\n{text}")


if __name__ == "__main__":
    main()
