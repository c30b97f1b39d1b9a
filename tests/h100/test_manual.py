"""The manual's examples that compile for H100s."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

import gradtx
from tests.trees import lenient


def test_the_plan_for_rented_devices_runs():
    page = (Path(__file__).parents[2] / "docs/memory.md").read_text("utf-8")
    (block,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    names = {}
    with lenient():
        exec(block, names)
    assert names["plan"].parameters == 100 * 8192**2 and names["plan"].sent_between_hosts > 0


def test_a_plan_says_if_jaxs_default_share_of_the_memory_is_too_small():
    mesh = jax.sharding.Mesh(gradtx.compile_only_devices("h100", 8), "data")
    dp = gradtx.data_parallel(
        lambda w, x: jnp.mean(w) * x.sum(), gradtx.sgd(0.1), mesh, shard="none"
    )

    def plan(gigabytes):
        weights = jax.ShapeDtypeStruct((250 * gigabytes, 10**6), jnp.float32)
        return dp.plan(weights, jax.ShapeDtypeStruct((8,), jnp.float32))

    assert plan(70).fits and "XLA_PYTHON_CLIENT_MEM_FRACTION" in plan(70).advice
    assert plan(20).advice is None
