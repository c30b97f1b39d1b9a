"""The optimizers' steps, compiled for an H100. `make test-h100` runs these."""

import optax
import pytest

import gradtx
from benchmarks.h100 import matrices
from benchmarks.h100.optimizers import STEPS, cost
from tests.catalogue import OPTIMIZERS
from tests.trees import lenient


def test_every_optimizer_is_counted():
    assert set(OPTIMIZERS) <= {*STEPS, *map(str.lower, matrices.METHODS)}


@pytest.mark.parametrize(
    ("name", "floor"), [("clip+adamw", 8), ("lars", 7), ("lamb", 10), ("clip+lamb", 11)]
)
def test_a_step_is_at_its_floor(name, floor):
    assert floor <= cost(name, gradtx).passes <= floor + 0.05


@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_no_conditional_and_moves_no_more_than_optaxs(name):
    with lenient():
        ours, theirs = cost(name, gradtx), cost(name, optax)
    assert ours.conditionals == 0
    assert ours.passes <= 1.01 * theirs.passes
