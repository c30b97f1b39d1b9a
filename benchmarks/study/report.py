"""The study's table and plot."""

import collections
import math
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.pages import DOCS, write_section
from benchmarks.study.ledger import Record
from benchmarks.study.methods import FACTORS, METHODS
from benchmarks.study.search import EXTRAS, RIVAL_TRIALS, TRIALS, badness_of
from benchmarks.study.workloads import WORKLOADS, Workload
from benchmarks.timing import table

# Each workload's title, and the part of its scores that the plot shows.
SHOWN = {
    "transformer": ("Transformer: test loss", (2.4, 1.5)),
    "wide": ("Wider transformer: test loss", (2.4, 1.4)),
    "llama": ("Llama-style model: test loss", (2.4, 1.5)),
    "mlp": ("MLP: test accuracy, %", (82, 91)),
    "convnet": ("Convolutional net: test accuracy, %", (86.5, 93)),
    "autoencoder": ("Autoencoder: test error", (30, 7)),
    "vit": ("Vision transformer (held out): test accuracy, %", (84, 88)),
    "diffusion": ("Diffusion model (held out): test loss", (0.41, 0.36)),
}
CURVES = ("Recipe", "Optax AdamW", "Optax Muon", "LAMB", "LARS", "AdaScale")


class Outcome(NamedTuple):
    """The runs of a cell's chosen settings, and whether the search ended at its edge."""

    runs: list[Record]
    at_edge: bool

    def scores(self, workload: Workload) -> list[float]:
        name = "accuracy" if workload.score == "accuracy" else "loss"
        return [run[f"test_{name}"] for run in self.runs]

    def diverged(self, workload: Workload) -> bool:
        """No better than guessing evenly among ten classes or 256 bytes, or than a blank image."""
        chance = {"accuracy": math.log(10), "loss": math.log(256), "error": 160, "residual": 1.6}
        return not all(run["validation_loss"] < 0.99 * chance[workload.score] for run in self.runs)


def outcomes(records: list[Record], workload: Workload) -> dict[tuple[str, int], Outcome]:
    """Each cell that is complete, by method and factor."""
    cells = collections.defaultdict(list)
    for record in records:
        if record["workload"] == workload.name:
            cells[record["method"], record["factor"]].append(record)
    found = {}
    for (name, factor), runs in cells.items():
        trials, method = [run for run in runs if run["seed"] == 0], METHODS[name]
        tuned = method.first_rate is not None
        if len(trials) == (RIVAL_TRIALS if method.is_rival else TRIALS if tuned else 1):
            repeated = [run for run in runs if run["seed"]]
            best = min(repeated or trials, key=lambda run: badness_of(workload, run))
            same = [
                r for r in runs if all(r.get(k) == best.get(k) for k in ("rate", "b1", *EXTRAS))
            ]
            rates = sorted(run.get("rate", 0) for run in trials)
            found[name, factor] = Outcome(same, tuned and best["rate"] in (rates[0], rates[-1]))
    return found


def _cell_text(outcome: Outcome | None, workload: Workload) -> str:
    if outcome is None or outcome.diverged(workload):
        return "diverged" if outcome else ""
    scores, digits = outcome.scores(workload), 3 if workload.score in ("loss", "residual") else 2
    spread = f" ± {np.std(scores, ddof=1):.{digits}f}" if len(scores) > 1 else ""
    return f"{np.mean(scores):.{digits}f}{spread}{' †' * outcome.at_edge}"


def _rows(records: list[Record], workload: Workload) -> list[list[str]]:
    found = outcomes(records, workload)
    steps = {f: o.runs[0]["steps"] for (name, f), o in found.items() if METHODS[name].share == 1}
    rows = [
        [f"**{SHOWN[workload.name][0]}**", *[""] * len(FACTORS)],
        ["*Batch*", *(f"*{factor * workload.base_batch:,}*" for factor in FACTORS)],
        ["*Steps*", *(f"*{steps[factor]:,}*" if factor in steps else "" for factor in FACTORS)],
    ]
    for method in METHODS:
        cells = [_cell_text(found.get((method, factor)), workload) for factor in FACTORS]
        rows += [[method, *cells]] if any(cells) else []
    return rows


def _measured(records: list[Record]) -> list[str]:
    return [name for name in SHOWN if outcomes(records, WORKLOADS[name])]


def _plot(records: list[Record]) -> Figure:
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    for place, name in enumerate(_measured(records), start=1):
        axes, workload, (title, limits) = (
            figure.add_subplot(2, 4, place),
            WORKLOADS[name],
            SHOWN[name],
        )
        found = outcomes(records, workload)
        for method in CURVES:
            # A method that takes SGD's settings is SGD at the base batch.
            names = {f: METHODS[method].settings_from if f == 1 else None for f in FACTORS}
            own = {f: found.get((names[f] or method, f)) for f in FACTORS}
            means = {f: np.mean(o.scores(workload)) for f, o in own.items() if o}
            style = {"color": "black", "linewidth": 2.5, "zorder": 3} if method == "Recipe" else {}
            axes.plot(list(means), list(means.values()), "o-", label=method, markersize=4, **style)
        axes.set(xscale="log", xlabel=f"batch ÷ {workload.base_batch}", ylim=limits)
        axes.set_xticks(FACTORS, map(str, FACTORS))
        axes.minorticks_off()
        axes.set_title(title, fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(CURVES))
    return figure


def write(records: list[Record]) -> None:
    _plot(records).savefig(DOCS / "figures" / "study.png", dpi=100)
    rows = [row for name in _measured(records) for row in _rows(records, WORKLOADS[name])]
    text = "![Quality against batch size on each workload](figures/study.png)\n\n"
    write_section(DOCS / "study.md", "study", text + table(["", *(f"{f}×" for f in FACTORS)], rows))
