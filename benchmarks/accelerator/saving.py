"""What a background save costs a run that goes on training, and the time of its restore."""

import tempfile
import time
from collections.abc import Iterator

import jax
import numpy as np

import gradtx
from benchmarks.accelerator.model import adamw, workload
from benchmarks.accelerator.training import by_gradtx
from benchmarks.timing import machine, row, seconds, table

STEPS = 20


def during_training() -> Iterator[str]:
    run = by_gradtx(workload(), adamw())

    def train() -> None:
        for _ in range(STEPS):
            jax.block_until_ready(run())

    train()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(run.state[0]))
    yield f"A state of {size / 1e9:.2g} GB on the local disk, on {machine('orbax-checkpoint')}\n"
    steps = [f"{STEPS} steps {when}, s" for when in ("before", "after")]
    yield table(
        ["Save", "The call, s", *steps, "Until it is finished, s", "Restore, s"], []
    ).strip()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("First", "Second", "Third"):
            usual = seconds(train)[0]
            expected = jax.device_get(jax.tree.map(jax.numpy.copy, run.state[0]))
            start = time.perf_counter()
            call = seconds(lambda: gradtx.save(folder, run.state[0], background=True))[0]
            meanwhile = seconds(train)[0]
            gradtx.wait_for_saves()
            finished = time.perf_counter() - start
            restoring, restored = seconds(gradtx.restore, folder, run.state[0])
            if not jax.tree.all(jax.tree.map(np.array_equal, restored, expected)):
                raise AssertionError("the restored state is not the one that was saved")
            yield row([name, *(f"{x:.2f}" for x in (call, usual, meanwhile, finished, restoring))])
