"""Hybrid sharding beside a hand-written `shard_map` step, on two hosts of two simulated devices."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from benchmarks import models
from benchmarks.parallel import ROUNDS, by_gradtx, compared
from benchmarks.timing import Loop, check_same_change, machine, table

MICROBATCHES = 4
AXES = ("host", "local")


def by_hand(workload: models.Workload, mesh: Mesh) -> Loop:
    """It gathers the whole model for each microbatch, and shards the moments like the weights."""
    tx, shards, examples = optax.adamw(1e-3), jax.P("local"), jax.P(AXES)

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        return workload.loss_fn(jax.lax.all_gather(params, "local", tiled=True), batch)

    first = workload.params, tx.init(workload.params)
    specs = jax.tree.map(lambda x: shards if x.ndim else jax.P(), first)

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(specs, examples), out_specs=specs, check_vma=False)
    def step(state: Any, batch: Any) -> Any:
        size, mean = len(batch["inputs"]) // MICROBATCHES, optax.microbatching.AccumulationType.MEAN
        grads = optax.microbatch(jax.grad(loss_fn), 1, size, mean)(state[0], batch)
        grads = optax.tree.scale(1 / mesh.size, jax.lax.psum(grads, "host"))
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return Loop(
        lambda state: step(state, jax.device_put(workload.batch, NamedSharding(mesh, examples))),
        jax.device_put(jax.device_get(first), placed),
    )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    mesh, rows = Mesh(np.reshape(jax.devices()[:4], (2, 2)), AXES), []
    workloads = {"transformer": models.transformer(16), "tiny": models.perceptron(2, 128)}
    for name, workload in workloads.items():
        ours = by_gradtx(workload, mesh, "params", MICROBATCHES, shard_over="local")
        theirs = by_hand(workload, mesh)
        check_same_change(workload.params, {"gradtx": ours().params, "by hand": theirs()[0]}, 1e-2)
        rows.append([name, *compared(ours, theirs)])
    print(f"Measured on {machine('flax')}, as 2 × 2 devices, in {ROUNDS} rounds.\n")
    print(table(["Model", "`dp.step`, ms", "By hand ÷ `dp.step`"], rows))


if __name__ == "__main__":
    main()
