"""Hybrid sharding on 8 hosts of 8, beside one host and beside FSDP over all devices."""

from typing import Any

import gradtx
from benchmarks.h100 import fsdp
from benchmarks.timing import table

MICROBATCHES = (1, 8, 32)


def trainer(hosts: int, microbatches: int, shard_over: str | None = "local") -> tuple[Any, ...]:
    """The step, and the shapes of the model and of the batch."""
    case = fsdp.Case(fsdp.SEVEN, 8 * hosts, microbatches)
    shapes, loss_fn = case.build(lambda x: x)
    dp = gradtx.data_parallel(
        loss_fn,
        fsdp.optimizer(gradtx),
        gradtx.hybrid_mesh(gradtx.compile_only_devices("h100", case.devices)),
        microbatches,
        shard="params",
        axis_name=("host", "local"),
        shard_over=shard_over,
    )
    return dp, shapes, fsdp.batch_of(case)


def plan(hosts: int, microbatches: int, shard_over: str | None = "local") -> gradtx.Plan:
    dp, shapes, batch = trainer(hosts, microbatches, shard_over)
    return dp.plan(shapes, batch)


def report() -> str:
    rows = []
    for count in MICROBATCHES:
        plans = plan(8, count), plan(8, count, None)
        sent = [f"{each.sent_between_hosts / each.parameters:.2f}" for each in plans]
        peaks = [f"{each.peak / 1e9:.1f}" for each in (*plans, plan(1, count))]
        rows.append([str(count), *sent, *peaks])
    header = ["Microbatches", "Bytes a parameter between hosts: hybrid", "FSDP"]
    return table([*header, "Peak, GB: hybrid", "FSDP", "One host"], rows)
