"""8-bit state, compiled for H100s."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from benchmarks.h100 import fsdp, memory, optimizers
from tests.trees import lenient


def test_78_billion_parameters_on_16_devices_need_about_half_the_memory():
    case = fsdp.SEVENTY_EIGHT_ON_16
    with lenient():
        ours, theirs = memory.plan("AdamW", memory.EIGHT, case), fsdp.cost_by_hand(case)
    assert ours.peak <= 0.55 * theirs.peak


def test_a_models_step_moves_at_most_20_bytes_a_parameter():
    cost = memory.step_cost("AdamW", memory.EIGHT)
    assert 4 * cost.passes <= 20 and cost.conditionals == 0


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
@pytest.mark.parametrize("shape", [(4096, 8192), (768, 50_257), (10_000_019,)], ids=str)
def test_a_step_holds_no_wide_copy_of_a_leaf(name, shape):
    leaf = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    cost = optimizers.cost_of(
        gradtx, *memory.stored_as(memory.EIGHT, memory.OPTIMIZERS[name], leaf)
    )
    assert cost.scratch_bytes < leaf.size
