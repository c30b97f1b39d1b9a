"""`dp.step` beside hand-written `shard_map` steps with Optax's AdamW, on the same devices."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from tqdm import tqdm

import gradtx
from benchmarks import models
from benchmarks.timing import (
    Loop,
    check_same_change,
    interleaved,
    machine,
    milliseconds,
    ratio_text,
    summary,
    table,
)

ROUNDS = 41
WHOLE, SPLIT = jax.P(), jax.P("data")


def by_hand(workload: models.Workload, mesh: Mesh, shard: str, microbatches: int) -> Loop:
    """Every leaf's first axis is taken to divide. It reports the loss, as any real step does."""
    tx, gradient = optax.adamw(1e-3), jax.value_and_grad(workload.loss_fn)

    def accumulated(params: Any, batch: Any) -> Any:
        size = len(jax.tree.leaves(batch)[0]) // microbatches
        mean = optax.microbatching.AccumulationType.MEAN
        return optax.microbatch(gradient, 1, size, mean)(params, batch)

    def own_shard(whole: jax.Array) -> jax.Array:
        size = len(whole) // mesh.size
        return jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index("data") * size, size)

    def step(state: Any, batch: Any) -> Any:
        params, opt_state = state
        loss, grads = (accumulated if microbatches > 1 else gradient)(params, batch)
        loss = jax.lax.pmean(loss, "data")
        if shard == "none":
            updates, opt_state = tx.update(jax.lax.pmean(grads, "data"), opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), loss
        grads = jax.tree.map(
            lambda g: jax.lax.psum_scatter(g, "data", tiled=True) / mesh.size, grads
        )
        shards = jax.tree.map(own_shard, params)
        updates, opt_state = tx.update(grads, opt_state, shards)
        params = jax.lax.all_gather(optax.apply_updates(shards, updates), "data", tiled=True)
        return (params, opt_state), loss

    opt_state = tx.init(workload.params)
    specs = (
        WHOLE,
        jax.tree.map(lambda x: SPLIT if x.ndim and shard != "none" else WHOLE, opt_state),
    )
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=(specs, SPLIT), out_specs=(specs, WHOLE), check_vma=False
    )
    compiled = jax.jit(mapped, donate_argnums=0)

    examples = NamedSharding(mesh, SPLIT)

    def whole_step(state: Any) -> Any:
        return compiled(state, jax.device_put(workload.batch, examples))[0]

    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return Loop(whole_step, jax.device_put(jax.device_get((workload.params, opt_state)), shardings))


def by_gradtx(
    workload: models.Workload, mesh: Mesh, shard: Any, microbatches: int, **options: Any
) -> Loop:
    dp = gradtx.data_parallel(
        workload.loss_fn, gradtx.adamw(1e-3), mesh, microbatches, shard=shard, **options
    )
    return Loop(lambda state: dp.step(state, workload.batch)[0], dp.init(workload.params))


def own_loop(workload: models.Workload, mesh: Mesh) -> Loop:
    """ZeRO-1 in the user's `shard_map`, from `value_and_grad` and `shard_optimizer`."""
    tx = gradtx.shard_optimizer(gradtx.adamw(1e-3), "data")
    specs = WHOLE, gradtx.state_specs(tx, workload.params, mesh)

    def step(state: Any, batch: Any) -> Any:
        loss, grads = gradtx.value_and_grad(workload.loss_fn, "data")(state[0], batch)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return (gradtx.apply_updates(state[0], updates), opt_state), loss

    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)
    first = mapped(lambda params: (params, tx.init(params)), in_specs=WHOLE, out_specs=specs)
    step = jax.jit(
        mapped(step, in_specs=(specs, SPLIT), out_specs=(specs, WHOLE)), donate_argnums=0
    )
    examples = NamedSharding(mesh, SPLIT)
    return Loop(
        lambda state: step(state, jax.device_put(workload.batch, examples))[0],
        jax.jit(first)(jax.device_get(workload.params)),
    )


def compared(ours: Loop, theirs: Loop) -> list[str]:
    """Our time in milliseconds, and theirs over ours."""
    times = interleaved({"ours": ours, "theirs": theirs}, ROUNDS)
    ratio = ratio_text(summary(times["theirs"] / times["ours"]))
    return [milliseconds(summary(times["ours"])[1]), ratio]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = Mesh(np.array(jax.devices()[:4]), ("data",))
    workloads = {
        "transformer": models.transformer(8 * mesh.size),
        "tiny": models.perceptron(2, 32 * mesh.size),
        "1,000 leaves": models.perceptron(500, 32 * mesh.size),
    }
    cases = [(name, shard, 1) for name in workloads for shard in ("none", "state")]
    rows = []
    for name, shard, microbatches in tqdm([*cases, ("transformer", "none", 8)], desc="parallel"):
        workload = workloads[name]
        ours, theirs = (make(workload, mesh, shard, microbatches) for make in (by_gradtx, by_hand))
        check_same_change(workload.params, {"gradtx": ours().params, "by hand": theirs()[0]}, 1e-2)
        rows.append([name, f'"{shard}"', str(microbatches), *compared(ours, theirs)])
    print(f"Measured on {machine('flax')}, as {mesh.size} devices, in {ROUNDS} rounds.\n")
    print(table(["Model", "`shard`", "Microbatches", "`dp.step`, ms", "By hand ÷ `dp.step`"], rows))
    rows = []
    for name in ("transformer", "tiny"):
        ours, theirs = own_loop(workloads[name], mesh), by_hand(workloads[name], mesh, "state", 1)
        check_same_change(
            workloads[name].params, {"gradtx": ours()[0], "by hand": theirs()[0]}, 1e-2
        )
        rows.append([name, *compared(ours, theirs)])
    print(table(["Model", "Own loop with `shard_optimizer`, ms", "By hand ÷ that"], rows))


if __name__ == "__main__":
    main()
