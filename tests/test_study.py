"""The study's bookkeeping: equal trials, choice on validation, and resuming."""

import dataclasses
import math

import pytest

from benchmarks.study import report, search
from benchmarks.study.__main__ import RUNS
from benchmarks.study.ledger import Ledger
from benchmarks.study.workloads import WORKLOADS
from examples import datasets
from tests.trees import lenient


@pytest.mark.parametrize(("ideal", "found"), [(1, 1), (2, 2), (50, 8), (0.25, 0.25)])
def test_the_search_walks_to_the_best_rate_in_a_fixed_number_of_trials(ideal, found):
    tried = set()

    def badness(settings):
        tried.add(tuple(settings.values()))
        return abs(math.log(settings["rate"] / ideal)) + settings["b1"]

    assert search.search(badness, 1.0) == {"b1": 0.8, "b2": 0.95, "rate": found}
    assert len(tried) == search.TRIALS


def test_a_rivals_search_covers_decay_clipping_and_warm_up_too():
    ideal, tried = {"rate": 2, "decay": 6, "clip": 0.001, "warmup": 0.1, "b1": 0.9}, set()

    def badness(settings):
        tried.add(frozenset(settings.items()))
        return sum(abs(math.log(settings[name] / value)) for name, value in ideal.items())

    assert search.wider_search(badness, 1.0) == ideal | {"b2": 0.999}
    assert len(tried) == search.RIVAL_TRIALS


def test_the_search_backs_away_from_divergence():
    assert search.search(lambda s: -s["rate"] if s["rate"] < 0.1 else math.inf, 1.0)["rate"] < 0.1


def digits(folder):
    training, held_out = ({"inputs": d["image"], "targets": d["label"]} for d in datasets.digits())
    return {"training": training, "validation": held_out, "test": training}


def test_a_cell_learns_is_chosen_on_validation_and_is_not_run_twice(tmp_path):
    workload = dataclasses.replace(WORKLOADS["mlp"], load=digits, epochs=2)
    file = tmp_path / "runs.csv"
    file.write_text(RUNS.read_text().partition("\n")[0] + "\n")
    first, again = (search.Cell(workload, "Optax AdamW", 1, tmp_path, Ledger(file)) for _ in "ab")
    with lenient():
        assert first.settings == again.settings
    assert "trainer" not in vars(again)
    records = Ledger(file).records()
    (chosen,) = report.outcomes(records, workload)["Optax AdamW", 1].runs
    assert chosen["rate"] == first.settings["rate"]
    assert chosen["validation_accuracy"] == max(r["validation_accuracy"] for r in records) > 80
