"""Whole training steps on one device, of which the optimizer is only a part."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import gradtx
from benchmarks import models
from benchmarks.contenders import METHODS
from benchmarks.timing import (
    Loop,
    check_same_change,
    interleaved,
    machine,
    ratio_text,
    summary,
    table,
)

ROUNDS = 21
ROWS = [
    ("transformer, 256 tokens", lambda: models.transformer(8), ["adamw", "clip+lamb"]),
    ("convolutional net, 8 images", lambda: models.convolutional_net(8), ["momentum", "lars"]),
]


def loop(library: Any, method: str, workload: models.Workload) -> Loop:
    tx, batch = METHODS[method].build(library), jax.device_put(workload.batch)

    @jax.jit(donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(workload.loss_fn)(params, batch), opt_state, params)
        return library.apply_updates(params, updates), opt_state

    params = jax.tree.map(jnp.copy, workload.params)
    return Loop(lambda state: step(state, batch), (params, tx.init(params)))


def main() -> None:
    rows = []
    for name, build, methods in tqdm(ROWS, desc="training"):
        workload = build()
        for method in methods:
            loops = {lib.__name__: loop(lib, method, workload) for lib in (gradtx, optax)}
            check_same_change(workload.params, {k: run()[0] for k, run in loops.items()}, 1e-3)
            times = interleaved(loops, ROUNDS)
            ratio = ratio_text(summary(times["optax"] / times["gradtx"]))
            rows.append([f"{name}: {method}", f"{1000 * summary(times['gradtx'])[1]:.0f}", ratio])
    print(f"Measured on {machine('flax')}, in {ROUNDS} rounds.\n")
    print(table(["Step", "gradtx, ms", "Optax ÷ gradtx"], rows))


if __name__ == "__main__":
    main()
