"""Timing features, and printing their tables."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.features.cases import Pair, perceptron
from benchmarks.timing import interleaved, machine, ratio_text, summary, table

ROUNDS = 9
SMALL = functools.partial(perceptron, 48, 64)
LARGE = functools.partial(perceptron, 1000, 256)
DEEP = functools.partial(perceptron, 48, 64, layers=500)
SIZES = {"Small": SMALL, "Large": LARGE}


def cell(pair: Callable[..., Pair], arguments: Sequence[Any]) -> str:
    ours, theirs = interleaved(dict(enumerate(pair(*arguments))), ROUNDS).values()
    milliseconds = float(f"{1000 * summary(ours)[1]:.3g}")
    return f"{milliseconds:,g} ms, {ratio_text(summary(theirs / ours))}"


def print_tables(tables: dict[str, tuple[Any, Any]]) -> None:
    """Each table has its rows, and what makes the arguments for each of its columns."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the features' names")
    wanted = parser.parse_known_args()[0].only
    print(f"Measured on {machine()}, in {ROUNDS} rounds.")
    for title, (features, sizes) in tables.items():
        rows = [
            [name, peer, *(cell(pair, make()) for make in sizes.values())]
            for name, (peer, pair) in features.items()
            if any(part in name for part in wanted)
        ]
        if rows:
            print(f"\n{table([title, 'Beside', *sizes], rows)}", end="", flush=True)
