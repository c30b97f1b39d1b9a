"""Interleaved timing, and the words that say where it was done."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np


def interleaved(
    runs: Mapping[str, Callable[[], object]], rounds: int, at_least: float = 0.05
) -> dict[str, np.ndarray]:
    """Seconds for a call of each run, in each round. Taking turns spreads any noise over all."""

    def each(run: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
            # On an accelerator the host runs ahead, as it does in a training loop.
            if jax.default_backend() == "cpu":
                jax.block_until_ready(result)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, run in runs.items():
        each(run, 2)
        calls[name] = int(at_least / each(run, 1)) + 1
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names if number % 2 else reversed(names):
            time.sleep(0.02)  # lets the last library's worker threads stop spinning
            times[name].append(each(runs[name], calls[name]))
    return {name: np.array(values) for name, values in times.items()}


def seconds(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The time of one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def summary(values: np.ndarray) -> list[float]:
    """The lower quartile, the median and the upper quartile."""
    return np.percentile(values, [25, 50, 75]).tolist()


def ratio_text(quartiles: list[float]) -> str:
    return "{1:.2f} ({0:.2f}–{2:.2f})".format(*quartiles)


def milliseconds(duration: float) -> str:
    return f"{1000 * duration:,.0f}" if duration >= 1 else f"{1000 * duration:.3g}"


def row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"{row(cells)}\n" for cells in [header, ["---"] * len(header), *rows])


def machine(*packages: str) -> str:
    device = jax.devices()[0]
    cores = f"{os.cpu_count()} {platform.machine()} CPU cores"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "optax", *packages))
    return f"{cores if device.platform == 'cpu' else device.device_kind}; {versions}"


class Loop:
    """A step function with the state that it carries."""

    def __init__(self, step: Callable[[Any], Any], state: Any) -> None:
        self.step, self.state = step, state

    def __call__(self) -> Any:
        self.state = self.step(self.state)
        return self.state


def check_same_change(start: Any, ends: Mapping[str, Any], tolerance: float) -> None:
    """Refuse to time runs that have not moved the parameters alike."""

    def change(end: Any) -> np.ndarray:
        pairs = zip(jax.tree.leaves(end), jax.tree.leaves(start), strict=True)
        return np.concatenate([np.ravel(np.asarray(a, "f") - np.asarray(b, "f")) for a, b in pairs])

    (first_name, first), *others = ends.items()
    expected = change(first)
    for name, end in others:
        if not np.linalg.norm(change(end) - expected) < tolerance * np.linalg.norm(expected):
            raise AssertionError(f"{first_name} and {name} disagree")
