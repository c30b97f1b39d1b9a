"""Tuning one method at one batch size, on the validation split."""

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
    scores = record["validation"]
    if not math.isfinite(scores["loss"]):
        return math.inf
    return scores["loss"] if workload.score == "loss" else -scores["accuracy"]


class Cell:
    """One method on one workload, at a multiple of its base batch."""

    def __init__(self, workload: Workload, method: str, factor: int, data: Path, ledger: Ledger):
        self.workload, self.method, self.factor = workload, method, factor
        self._data, self._ledger = data, ledger

    @functools.cached_property
    def trainer(self) -> Trainer:
        method, size = METHODS[self.method], self.factor * self.workload.base_batch
        return Trainer(self.workload, self._data, size, method.build, method.needs_noise)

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
        return search(lambda settings: badness_of(self.workload, self.run(settings, 0)), rate)

    def _at_base(self, method: str) -> "Cell":
        return Cell(self.workload, method, 1, self._data, self._ledger)

    def run(self, settings: Settings, seed: int) -> Record:
        def train() -> Record:
            state, _ = self.trainer.train(settings, seed)
            splits = ("validation", "test")
            scores = {split: self.trainer.scores(state, split) for split in splits}
            return {"steps": self.trainer.steps, **scores}

        key = {"workload": self.workload.name, "method": self.method, "factor": self.factor}
        return self._ledger.once(key | {"seed": seed} | dict(sorted(settings.items())), train)
