"""What one step of each optimizer costs, beside the gradient of a base batch."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.study.ledger import Ledger, Record
from benchmarks.study.methods import METHODS
from benchmarks.study.runs import Trainer
from benchmarks.study.search import MEMORIES
from benchmarks.study.workloads import WORKLOADS, Workload
from benchmarks.timing import Loop, interleaved, machine, summary

TIMED = {1: ["Adam", "Recipe"], 64: ["Adam", "Recipe"]}
ROUNDS = 7


def _loop(workload: Workload, data: Path, method: str, factor: int) -> tuple[Loop, int]:
    trainer = Trainer(workload, data, factor * workload.base_batch, METHODS[method].build)
    settings = MEMORIES[0] | {"rate": 0.001} if METHODS[method].first_rate else {}
    order = jnp.asarray(trainer.order(0, max(64 // factor, 2)))
    state = jax.block_until_ready(trainer.start(settings, 0))
    return Loop(lambda state: trainer.advance(settings, state, order)[0], state), len(order)


def _timed(workload: Workload, data: Path) -> Record:
    loops: dict[Any, tuple[Loop, int]] = {
        f"{method} {factor}": _loop(workload, data, method, factor)
        for factor, methods in TIMED.items()
        for method in methods
    }
    times = interleaved({name: loop for name, (loop, _) in loops.items()}, ROUNDS)
    steps = {name: summary(times[name])[1] / count for name, (_, count) in loops.items()}
    return {"machine": machine("flax"), "step_seconds": steps}


def measure(workloads: Iterable[str], data: Path, ledger: Ledger) -> None:
    for name in workloads:
        key = {"workload": name, "method": "costs"}
        ledger.once(key, functools.partial(_timed, WORKLOADS[name], data))
