"""Billion-parameter steps, compiled for H100s. `make test-h100` runs these."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from benchmarks.h100 import fsdp, matrices
from tests.trees import lenient

TRAFFIC = {
    "6.7B on 8": 1.1,
    "6.7B on 8, 4 microbatches": 1.1,
    "78B on 64": 1.1,
    "Linen, 1.4B on 8 × 2": 1.2,
    "NNX, 1.3B on 8": 1.2,
}


@pytest.mark.parametrize("name", TRAFFIC)
def test_fsdp_costs_what_it_costs_by_hand(name):
    with lenient():
        ours, theirs = fsdp.costs(name)
    assert ours.peak <= 1.1 * theirs.peak
    assert ours.sent_a_parameter <= TRAFFIC[name] * theirs.sent_a_parameter
    assert ours.conditionals == 0


@pytest.mark.parametrize(("shard", "fits"), [("none", False), ("params", True)])
def test_a_plan_says_whether_the_model_fits(shard, fits):
    shapes, loss_fn = fsdp.SEVEN(lambda x: x)
    mesh = jax.sharding.Mesh(gradtx.compile_only_devices("h100", 8), "data")
    dp = gradtx.data_parallel(loss_fn, gradtx.adamw(1e-3), mesh, shard=shard)
    with lenient():
        plan = dp.plan(shapes, jax.ShapeDtypeStruct((8, 2049), jnp.int32))
    assert plan.fits is fits
    assert plan.held == pytest.approx(12 * plan.parameters / (8 if fits else 1), rel=1e-3)
    assert bool(plan.replicated) != fits


@pytest.mark.parametrize("method", matrices.METHODS)
def test_a_matrix_optimizer_costs_little_more_than_adamw_by_hand(method):
    with lenient():
        (ours, share), adamw = (
            matrices.cost("6.7B on 8", method),
            fsdp.cost_by_hand(fsdp.CASES["6.7B on 8"]),
        )
    assert ours.peak <= 1.1 * adamw.peak + max(ours.held - adamw.held, 0)
    assert ours.sent_a_parameter <= 1.3 * adamw.sent_a_parameter
    assert ours.conditionals == 0 < share <= 0.05
