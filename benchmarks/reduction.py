"""The error that the gradient's reduction adds on 64 devices, for a model in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks.timing import machine, table

DEVICES, WIDTH = 64, 256
HALF = jnp.bfloat16


def loss_fn(w: jax.Array, batch: Any) -> jax.Array:
    """Its gradient is `xᵀy` over the examples, so that rounding is the only error."""
    outputs = batch["x"] @ w.astype(HALF)
    return jnp.mean(jnp.sum(outputs.astype(float) * batch["y"].astype(float), -1))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    rng = np.random.default_rng(0)
    batch = {name: rng.normal(0.1, 1, (32 * DEVICES, WIDTH)).astype(HALF) for name in "xy"}
    x, y = (batch[name].astype(np.float64).reshape(DEVICES, -1, WIDTH) for name in "xy")
    parts = x.mT @ y / (32 * DEVICES)
    exact = parts.sum(0)

    def gradient(**options: Any) -> np.ndarray:
        dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), **options)
        return -np.asarray(dp.step(dp.init(np.zeros((WIDTH, WIDTH), "f")), batch)[0].params)

    ring = np.zeros((WIDTH, WIDTH), HALF)
    for part in parts.astype(HALF):
        ring = ring + part
    results = {
        "One device": gradient(mesh=jax.sharding.Mesh(jax.devices()[:1], "data")),
        "Global arrays, on 64 simulated devices": gradient(shard="params"),
        "One device's examples at a time, on the same": gradient(microbatches=2),
        "NumPy's model of a ring that rounds to bfloat16 at every hop": ring.astype(np.float64),
    }
    errors = {k: np.linalg.norm(g - exact) / np.linalg.norm(exact) for k, g in results.items()}
    print(f"Measured on {machine()}.\n")
    print(
        table(["Reduction", "Relative error"], [[k, f"{100 * e:.2f}%"] for k, e in errors.items()])
    )


if __name__ == "__main__":
    main()
