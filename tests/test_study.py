"""The study's bookkeeping: equal trials, choice on validation, and resuming."""

import dataclasses
import math

import pytest

from benchmarks.study import report, search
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


def test_the_search_backs_away_from_divergence():
    assert search.search(lambda s: -s["rate"] if s["rate"] < 0.1 else math.inf, 1.0)["rate"] < 0.1


def digits(folder):
    training, held_out = ({"inputs": d["image"], "targets": d["label"]} for d in datasets.digits())
    return {"training": training, "validation": held_out, "test": training}


@pytest.mark.usefixtures("quick_compiles")
def test_a_cell_learns_is_chosen_on_validation_and_is_not_run_twice(tmp_path):
    workload = dataclasses.replace(WORKLOADS["mlp"], load=digits, epochs=2)
    first, again = (search.Cell(workload, "Adam", 1, tmp_path, Ledger(tmp_path)) for _ in range(2))
    with lenient():
        assert first.settings == again.settings
    assert "trainer" not in vars(again)
    records = Ledger(tmp_path).records()
    (chosen,) = report.outcomes(records, workload)["Adam", 1].runs
    assert chosen["rate"] == first.settings["rate"]
    assert (
        chosen["validation"]["accuracy"] == max(r["validation"]["accuracy"] for r in records) > 80
    )
