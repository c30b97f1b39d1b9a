"""What `noise_scale=True` adds to a transformer's training step."""

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

import gradtx
from benchmarks import models
from benchmarks.timing import (
    Loop,
    check_same_change,
    interleaved,
    machine,
    ratio_text,
    summary,
    table,
)

ROUNDS = 31
# Devices, microbatches, and rows of 32 tokens in each part.
ROWS = [(2, 1, 8), (1, 4, 8), (1, 2, 32)]


def measure(devices: int, microbatches: int, rows: int) -> list[str]:
    mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
    workload = models.transformer(rows * mesh.size * microbatches)
    loops = {}
    for on in (False, True):
        dp = gradtx.data_parallel(
            workload.loss_fn, gradtx.adamw(1e-3), mesh, microbatches, noise_scale=on
        )
        loops[on] = Loop(lambda s, dp=dp: dp.step(s, workload.batch)[0], dp.init(workload.params))
    check_same_change(workload.params, {on: run().params for on, run in loops.items()}, 1e-3)
    times = interleaved(loops, ROUNDS)
    cost = ratio_text(summary(times[True] / times[False]))
    return [*map(str, (mesh.size, microbatches, 32 * rows, cost))]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    rows = [measure(*row) for row in tqdm(ROWS, desc="noise") if row[0] <= jax.device_count()]
    print(f"Measured on {machine('flax')}, in {ROUNDS} rounds.\n")
    header = ["Devices", "Microbatches", "Tokens in a microbatch", "With ÷ without"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
