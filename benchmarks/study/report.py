"""The study's table and plot."""

import collections
import csv
import math
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.pages import DOCS, write_section
from benchmarks.study.ledger import Record
from benchmarks.study.methods import FACTORS, METHODS
from benchmarks.study.search import TRIALS, badness_of
from benchmarks.study.workloads import WORKLOADS, Workload
from benchmarks.timing import table

TITLES = {
    "mlp": "MLP: test accuracy, %",
    "convnet": "Convolutional net: test accuracy, %",
    "transformer": "Transformer: test loss",
}
SHOWN = {"mlp": (78, 91), "convnet": (86.5, 93), "transformer": (3.0, 1.5)}


class Outcome(NamedTuple):
    """The runs of a cell's chosen settings, and whether the search ended at its edge."""

    runs: list[Record]
    at_edge: bool

    def scores(self, workload: Workload, split: str = "test") -> list[float]:
        return [run[split][workload.score] for run in self.runs]

    def diverged(self) -> bool:
        """No better than guessing evenly among ten classes, or among 256 bytes."""
        chance = math.log(256 if self.runs[0]["workload"] == "transformer" else 10)
        return not all(run["validation"]["loss"] < 0.99 * chance for run in self.runs)


def outcomes(records: list[Record], workload: Workload) -> dict[tuple[str, int], Outcome]:
    """Each cell that is complete, by method and factor."""
    cells = collections.defaultdict(list)
    for record in records:
        if record["workload"] == workload.name and "seed" in record:
            cells[record["method"], record["factor"]].append(record)
    found = {}
    for (method, factor), runs in cells.items():
        trials = [run for run in runs if run["seed"] == 0]
        tuned = METHODS[method].first_rate is not None
        if len(trials) == (TRIALS if tuned else 1):
            repeated = [run for run in runs if run["seed"]]
            best = min(repeated or trials, key=lambda run: badness_of(workload, run))
            same = [run for run in runs if all(run.get(k) == best.get(k) for k in ("rate", "b1"))]
            rates = sorted(run.get("rate", 0) for run in trials)
            found[method, factor] = Outcome(same, tuned and best["rate"] in (rates[0], rates[-1]))
    return found


def _cell_text(outcome: Outcome | None, workload: Workload) -> str:
    if outcome is None or outcome.diverged():
        return "diverged" if outcome else ""
    scores, digits = outcome.scores(workload), 3 if workload.score == "loss" else 2
    spread = f" ± {np.std(scores, ddof=1):.{digits}f}" if len(scores) > 1 else ""
    return f"{np.mean(scores):.{digits}f}{spread}{' †' * outcome.at_edge}"


def _rows(records: list[Record], workload: Workload) -> list[list[str]]:
    found = outcomes(records, workload)
    steps = {factor: outcome.runs[0]["steps"] for (_, factor), outcome in found.items()}
    rows = [
        [f"**{TITLES[workload.name]}**", *[""] * len(FACTORS)],
        ["*Batch*", *(f"*{factor * workload.base_batch:,}*" for factor in FACTORS)],
        ["*Steps*", *(f"*{steps[factor]:,}*" if factor in steps else "" for factor in FACTORS)],
    ]
    for record in records:
        if record["workload"] == workload.name and "step_seconds" in record:
            for method in ("Adam", "Recipe"):
                seconds = [record["step_seconds"].get(f"{method} {factor}") for factor in FACTORS]
                cells = [f"*{1000 * each:.3g}*" if each else "" for each in seconds]
                rows.append([f"*A step of {method}, ms*", *cells])
    for method in METHODS:
        rows.append([method, *(_cell_text(found.get((method, f)), workload) for f in FACTORS)])
    return rows


def _plot(records: list[Record]) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    curves = [name for name, method in METHODS.items() if len(method.factors) > 1]
    for axes, name in zip(figure.subplots(1, len(TITLES)), TITLES, strict=True):
        workload = WORKLOADS[name]
        found = outcomes(records, workload)
        for method in curves:
            # The methods that take SGD's settings are SGD at the base batch.
            keys = [
                (METHODS[method].settings_from or method, 1),
                *((method, f) for f in FACTORS[1:]),
            ]
            means = [
                np.mean(found[key].scores(workload))
                if key in found and not found[key].diverged()
                else np.nan
                for key in keys
            ]
            style = {"color": "black", "linewidth": 2.5, "zorder": 3} if method == "Recipe" else {}
            axes.semilogx(FACTORS, means, "o-", label=method, markersize=4, **style)
        axes.set_xticks(FACTORS, [f"{factor}×" for factor in FACTORS])
        axes.minorticks_off()
        axes.set(xlabel=f"batch ÷ {workload.base_batch}", ylim=SHOWN[name])
        axes.set_title(TITLES[name], fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _write_runs(records: list[Record]) -> None:
    columns = ["workload", "method", "factor", "steps", "seed", "rate", "b1", "b2"]
    scores = [(split, score) for split in ("validation", "test") for score in ("loss", "accuracy")]
    with (DOCS / "study-runs.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns + ["_".join(pair) for pair in scores])
        for run in (record for record in records if "seed" in record):
            writer.writerow([*map(run.get, columns), *(f"{run[a][b]:.4f}" for a, b in scores)])


def write(records: list[Record]) -> None:
    _plot(records).savefig(DOCS / "figures" / "study.png", dpi=100)
    _write_runs(records)
    machines = sorted({record["machine"] for record in records if "machine" in record})
    rows = [row for name in TITLES for row in _rows(records, WORKLOADS[name])]
    text = "![Quality against batch size on three workloads](figures/study.png)\n\n"
    text += table(["", *(f"{factor}×" for factor in FACTORS)], rows)
    write_section(DOCS / "study.md", "study", f"{text}\nMeasured on {' and '.join(machines)}.")
