"""What the recipe costs for 6.7B on 8 H100s, with its default method and with Shampoo."""

from typing import Any

import jax
import jax.numpy as jnp

import gradtx
from benchmarks import decoder
from benchmarks.h100 import fsdp
from benchmarks.timing import table

CASE = fsdp.CASES["6.7B on 8"]


def trainer(tokens: int, method: str | None = None) -> tuple[gradtx.DataParallel, Any, Any]:
    """For a run of 10,000 steps, with one sequence on each device in a microbatch."""
    shapes, loss_fn = CASE.build(lambda x, *names: x)
    examples = tokens // decoder.TOKENS
    tx = gradtx.large_batch_optimizer(examples, 10_000, method=method)
    mesh, microbatches = fsdp.mesh_of(CASE), examples // CASE.devices
    dp = gradtx.data_parallel(loss_fn, tx, mesh, microbatches, shard="params")
    return dp, shapes, jax.ShapeDtypeStruct((examples, decoder.TOKENS + 1), jnp.int32)


def report() -> str:
    rows = []
    for tokens in (2**17, 2**20):
        for name, method in (("Whitened Muon, the default", None), ("Shampoo", "shampoo")):
            dp, *arguments = trainer(tokens, method)
            own = dp.plan(*arguments)
            sizes = (f"{size / 1e9:.1f}" for size in (own.held, own.peak))
            rows.append([f"{tokens:,}", name, *sizes, f"{own.optimizer_share:.1%}"])
    return table(["Tokens a step", "Method", "Held, GB", "Peak, GB", "By peak rates"], rows)
