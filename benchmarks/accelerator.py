"""Checks, times and peak memory on whatever JAX finds. It needs only gradtx's own dependencies."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import decoder
from benchmarks.contenders import measure, torch_runs_here
from benchmarks.timing import Loop, interleaved, machine, ratio_text, summary, table

RATE = 1e-3


def _optimizer(library: Any) -> Any:
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(RATE))


def _workload(is_small: bool, devices: int) -> tuple[Any, Any, np.ndarray]:
    """A function that makes the parameters, the loss and a batch."""
    sizes, examples, length = ((128, 256, 2), 1, 32) if is_small else ((1024, 4096, 12), 8, 1024)
    shapes, loss_fn = decoder.plain(lambda x: x, *sizes)

    def make() -> Any:
        leaves, structure = jax.tree.flatten(shapes)
        keys = jax.random.split(jax.random.key(0), len(leaves))
        draws = (0.02 * jax.random.normal(k, x.shape) for k, x in zip(keys, leaves, strict=True))
        return jax.tree.unflatten(structure, draws)

    shape = examples * devices, length + 1
    return make, loss_fn, np.random.default_rng(0).integers(0, decoder.VOCABULARY, shape, np.int32)


def memory(is_small: bool) -> str:
    make, loss_fn, batch = _workload(is_small, jax.device_count())
    dp = gradtx.data_parallel(loss_fn, _optimizer(gradtx), shard="params")
    plan, state = dp.plan(make, batch), dp.init(make)
    for _ in range(3):
        state, _ = jax.block_until_ready(dp.step(state, batch))
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    if peak is None:
        return f"{plan}\n  This kind of device does not report its real peak.\n"
    return (
        f"{plan}\n  real peak           {peak / 1e9:.1f} GB, {peak / plan.peak:.2f} of the plan's\n"
    )


def checks() -> str:
    from tests import test_any_device

    names = [name for name in vars(test_any_device) if name.startswith("test_")]
    for name in names:
        getattr(test_any_device, name)()
    return f"{len(names)} passed, 0 failed\n"


def optimizer_steps(is_small: bool) -> str:
    rows = []
    for method in ("adamw", "lamb") if is_small else ("adamw", "lars", "lamb", "clip+lamb"):
        found = measure("few" if is_small else "bert", method, "float32", 9)["libraries"]
        peers = [
            ratio_text(found[n]["over_gradtx"]) if n in found else "" for n in ("optax", "torch")
        ]
        rows.append([method, f"{1000 * found['gradtx']['step'][1]:.3g}", *peers])
    return table(["Step", "gradtx, ms", "Optax ÷ gradtx", "PyTorch fused ÷ gradtx"], rows)


def transformer_step(is_small: bool) -> str:
    """On one device, so that PyTorch can take part."""
    make, loss_fn, batch = _workload(is_small, 1)
    mesh, tx = jax.sharding.Mesh(jax.local_devices()[:1], "data"), _optimizer(optax)
    dp = gradtx.data_parallel(loss_fn, _optimizer(gradtx), mesh)

    def by_optax(params: Any, state: Any, batch: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def by_gradtx(last: Any) -> Any:
        state, metrics = dp.step(last[0], batch)
        return state, metrics["loss"]

    step, params = jax.jit(by_optax, donate_argnums=(0, 1)), jax.jit(make)()
    runs: dict[str, Any] = {"gradtx": Loop(by_gradtx, (dp.init(params),))}
    if torch_runs_here():
        from benchmarks.torch_decoder import training_step

        torch_step = training_step(jax.device_get(params), batch, RATE)
        runs["PyTorch"] = lambda: (torch_step(),)
    runs["Optax"] = Loop(lambda last: step(*last[:2], batch), (params, tx.init(params)))
    losses = {name: [float(run()[-1]) for _ in range(4)] for name, run in runs.items()}
    falls = {name: each[0] - each[-1] for name, each in losses.items()}
    if not all(jnp.isclose(fall, falls["gradtx"], rtol=0.1) for fall in falls.values()):
        raise AssertionError(f"the contenders' losses disagree: {losses}")
    times = interleaved(runs, 9)
    rows = [
        [name, f"{1000 * summary(each)[1]:.3g}", ratio_text(summary(each / times["gradtx"]))]
        for name, each in times.items()
    ]
    return table(["Transformer step with clipped AdamW", "ms", "÷ gradtx"], rows)


def main() -> None:
    # PyTorch shares the GPU, and the real peak is that of the whole process, so it comes first.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    is_small = jax.default_backend() == "cpu"
    print(f"{jax.device_count()} × {machine(*['torch'] * torch_runs_here())}\n")
    for section in (
        lambda: memory(is_small),
        checks,
        lambda: optimizer_steps(is_small),
        lambda: transformer_step(is_small),
    ):
        print(section(), flush=True)


if __name__ == "__main__":
    main()
