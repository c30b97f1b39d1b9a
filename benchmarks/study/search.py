"""Tuning one method at one batch size, on the validation split."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

from benchmarks.study.ledger import Ledger, Record
from benchmarks.study.methods import METHODS
from benchmarks.study.runs import Settings, Trainer
from benchmarks.study.workloads import Workload

TRIALS = 5
STRIDE = 2
MEMORIES = [{"b1": 0.9, "b2": 0.999}, {"b1": 0.8, "b2": 0.95}]


# A rival starts from the first of each. After the learning rate, it tries the others in turn.
EXTRAS = {"decay": (2.0, 0.5, 6.0), "clip": (1.0, 0.001), "warmup": (0.1, 0.25)}
RIVAL_TRIALS = TRIALS + sum(len(values) - 1 for values in EXTRAS.values())


def wider_search(badness: Callable[[Settings], float], rate: float) -> Settings:
    first = {name: values[0] for name, values in EXTRAS.items()}
    best = first | search(lambda settings: badness(first | settings), rate)
    for name, values in EXTRAS.items():
        best = min((best | {name: value} for value in values), key=badness)
    return best


def search(badness: Callable[[Settings], float], rate: float) -> Settings:
    """Try both memories at `rate`, then walk from it with the better, towards the better side."""
    best = min((memory | {"rate": rate} for memory in MEMORIES), key=badness)
    stride: float = STRIDE if math.isfinite(badness(best)) else 1 / STRIDE**2
    tried = {rate}
    for _ in range(TRIALS - len(MEMORIES)):
        # Once both neighbours are known to be worse, look between.
        steps = (stride, 1 / stride, stride**0.5, stride**-0.5)
        rate = next(r for step in steps if (r := float(f"{best['rate'] * step:.4g}")) not in tried)
        tried.add(rate)
        if badness(best | {"rate": rate}) <= badness(best):
            best = best | {"rate": rate}
    return best


def badness_of(workload: Workload, record: Record) -> float:
    if not math.isfinite(loss := record["validation_loss"]):
        return math.inf
    return -record["validation_accuracy"] if workload.score == "accuracy" else loss


def scores_of(trainer: Trainer, settings: Settings, seed: int) -> Record:
    """A whole run's scores, to the digits that are kept."""
    state, _ = trainer.train(settings, seed)
    return {"steps": trainer.steps} | {
        f"{split}_{name}": round(score, 4)
        for split in ("validation", "test")
        for name, score in trainer.scores(state, split).items()
    }


class Cell:
    """One method on one workload, at a multiple of its base batch."""

    def __init__(self, workload: Workload, method: str, factor: int, data: Path, ledger: Ledger):
        self.workload, self.method, self.factor = workload, method, factor
        self._data, self._ledger = data, ledger

    @functools.cached_property
    def trainer(self) -> Trainer:
        method, size = METHODS[self.method], self.factor * self.workload.base_batch
        workload = dataclasses.replace(self.workload, epochs=method.share * self.workload.epochs)
        return Trainer(workload, self._data, size, method.build, method.needs_noise)

    @functools.cached_property
    def settings(self) -> Settings:
        """The chosen settings. Finding them may take runs, also at the base batch."""
        method = METHODS[self.method]
        if method.settings_from:
            return self._at_base(method.settings_from).settings
        if method.first_rate is None:
            return {}
        rate = method.first_rate
        if self.factor > 1 and 1 in method.factors:
            rate = self._at_base(self.method).settings["rate"]
        rate = float(f"{rate * min(self.factor, 64) ** 0.4:.2g}")
        walk = wider_search if method.is_rival else search
        return walk(lambda settings: badness_of(self.workload, self.run(settings, 0)), rate)

    def _at_base(self, method: str) -> "Cell":
        return Cell(self.workload, method, 1, self._data, self._ledger)

    def run(self, settings: Settings, seed: int) -> Record:
        key = {"workload": self.workload.name, "method": self.method, "factor": self.factor}
        return self._ledger.once(
            key | {"seed": seed} | settings, lambda: scores_of(self.trainer, settings, seed)
        )
