"""Muon and Shampoo under FSDP, beside AdamW with FSDP written by hand."""

from typing import Any, NamedTuple

import jax

import gradtx
from benchmarks import decoder
from benchmarks.h100 import fsdp
from benchmarks.timing import table

TOKENS_A_STEP = 2**22
CASES = {
    "6.7B on 8": "blocks/*",
    "78B on 64": "blocks/*",
    "Unrolled, 1.1B on 8": None,
}
METHODS = {
    "Muon": lambda stacked: _clipped(gradtx.muon(1e-3, weight_decay=0.1, stacked=stacked)),
    "Shampoo": lambda stacked: _clipped(gradtx.shampoo(1e-3, weight_decay=0.1, stacked=stacked)),
    "Recipe": lambda stacked: gradtx.large_batch_optimizer(
        2048, 10_000, method="shampoo", stacked=stacked
    ),
}


def _clipped(tx: Any) -> Any:
    return gradtx.chain(gradtx.clip_by_global_norm(1.0), tx)


class Cost(NamedTuple):
    """`share` is the optimizer's arithmetic over that of a gradient of `TOKENS_A_STEP`."""

    step: fsdp.Cost
    share: float


def cost(name: str, method: str) -> Cost:
    case, tx = fsdp.CASES[name], METHODS[method](CASES[name])
    shapes, loss_fn = case.build(lambda x, *names: x)
    dp = gradtx.data_parallel(loss_fn, tx, fsdp.mesh_of(case), shard="params")
    batch = fsdp.batch_of(case)
    plan, gradients = dp.plan(shapes, batch), TOKENS_A_STEP / (case.devices * decoder.TOKENS)
    share = plan.optimizer_flops / (gradients * plan.gradient_flops)
    return Cost(fsdp.cost_of(dp.lower(jax.eval_shape(dp.init, shapes), batch), case), share)


def report() -> str:
    rows = []
    for name in CASES:
        costs = {"AdamW by hand": Cost(fsdp.cost_by_hand(fsdp.CASES[name]), 0)}
        for method, (step, share) in (costs | {m: cost(name, m) for m in METHODS}).items():
            sizes = (f"{x:.1f}" for x in (step.held / 1e9, step.peak / 1e9, step.sent_a_parameter))
            rows.append([name, method, *sizes, str(step.conditionals), f"{share:.2%}"])
    header = ["Held, GB", "Peak, GB", "Bytes sent a parameter", "Conditionals", "Arithmetic"]
    return table(["Model and devices", "Optimizer", *header], rows)
