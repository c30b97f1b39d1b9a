"""Whole training steps of a decoder: their real peak memory, and their times."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.accelerator.model import RATE, STACKED, Workload, adamw, clipped, is_small, workload
from benchmarks.contenders import torch_runs_here
from benchmarks.timing import Loop, interleaved, machine, milliseconds, ratio_text, summary, table


def memory() -> Iterator[str]:
    make_params, loss_fn, batch = workload(jax.device_count())
    dp = gradtx.data_parallel(loss_fn, adamw(), shard="params")
    plan = dp.plan(make_params, batch)
    yield str(plan)
    state = dp.init(make_params)
    for _ in range(3):
        state, _ = jax.block_until_ready(dp.step(state, batch))
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        yield f"  real peak           {peak / 1e9:.1f} GB, {peak / plan.peak:.2f} of the plan's"
    else:
        yield "  This kind of device does not report its real peak."


def by_gradtx(work: Workload, tx: Any, **options: Any) -> Loop:
    """On one device, so that PyTorch can take part. The loss is last in the loop's state."""
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], "data")
    dp = gradtx.data_parallel(work.loss_fn, tx, mesh, **options)

    def step(last: Any) -> Any:
        state, metrics = dp.step(last[0], work.batch)
        return state, metrics["loss"]

    return Loop(step, (dp.init(work.make_params),))


def _by_optax(work: Workload, microbatches: int = 1) -> Loop:
    tx, gradient = adamw(optax), jax.value_and_grad(work.loss_fn)
    if microbatches > 1:
        mean = optax.microbatching.AccumulationType.MEAN
        gradient = optax.microbatch(gradient, 1, len(work.batch) // microbatches, mean)

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        loss, grads = gradient(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    jitted, params = jax.jit(step, donate_argnums=(0, 1)), jax.jit(work.make_params)()
    return Loop(lambda last: jitted(*last[:2], work.batch), (params, tx.init(params)))


def _falls(runs: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """By how much each run's loss falls in its first steps."""
    losses = {name: [float(run()[-1]) for _ in range(4)] for name, run in runs.items()}
    return {name: each[0] - each[-1] for name, each in losses.items()}


def _timed(title: str, runs: Mapping[str, Callable[[], Any]], rounds: int) -> str:
    times = interleaved(runs, rounds, at_least=0.05 if is_small() else 0.3)
    first = next(iter(times.values()))
    rows = [
        [name, milliseconds(summary(each)[1]), ratio_text(summary(each / first))]
        for name, each in times.items()
    ]
    return table([title, "ms", "÷ the first row"], rows)


def beside_optax_and_pytorch() -> Iterator[str]:
    work = workload()
    yield f"{machine(*['torch'] * torch_runs_here())}\n"
    runs: dict[str, Any] = {"gradtx": by_gradtx(work, adamw()), "Optax": _by_optax(work)}
    if torch_runs_here():
        from benchmarks.torch_decoder import training_step

        torch_step = training_step(jax.device_get(work.make_params()), work.batch, RATE)
        runs["PyTorch"] = lambda: (torch_step(),)
    runs["gradtx, 2 microbatches"] = by_gradtx(work, adamw(), microbatches=2)
    runs["Optax, 2 microbatches"] = _by_optax(work, microbatches=2)
    falls = _falls(runs)
    if not np.allclose(list(falls.values()), falls["gradtx"], rtol=0.1, atol=0):
        raise AssertionError(f"the contenders' losses fall by different amounts: {falls}")
    yield _timed("Training step with clipped AdamW", runs, 9)


def with_each_optimizer() -> Iterator[str]:
    work, ends = workload(), ["embed", "head"]
    yield f"{machine()}\n"
    optimizers = {
        "AdamW": (work, adamw()),
        "AdamW, bfloat16 and 8 bits": (
            workload(1, jnp.bfloat16),
            gradtx.narrow_moments(adamw(), 8),
        ),
        "Muon": (work, clipped(gradtx, gradtx.muon(RATE, exclude=ends, stacked=STACKED))),
        "Shampoo": (work, clipped(gradtx, gradtx.shampoo(RATE, exclude=ends, stacked=STACKED))),
    }
    runs = {name: by_gradtx(*each) for name, each in optimizers.items()}
    falls = _falls(runs)
    if not all(fall > 0 for fall in falls.values()):
        raise AssertionError(f"a loss does not fall: {falls}")
    yield _timed("Training step", runs, 5)
