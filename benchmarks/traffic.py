"""The bytes that each device holds and sends, read from real arrays and compiled programs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

import gradtx
from benchmarks.programs import bytes_sent, collectives
from benchmarks.timing import table

MODES = ("none", "state", "params")
PARAMS = [{"kernel": np.zeros((256, 256), "f"), "bias": np.zeros(256, "f")} for _ in range(4)]
SIZE = sum(leaf.nbytes for leaf in jax.tree.leaves(PARAMS))


def loss_fn(params: Any, x: jax.Array) -> jax.Array:
    for layer in params:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x.mean()


def measured(devices: int, shard: Any) -> tuple[float, float]:
    mesh = Mesh(np.array(jax.devices("cpu")[:devices]), ("data",))
    dp = gradtx.data_parallel(loss_fn, gradtx.lamb(0.1), mesh, microbatches=4, shard=shard)
    state = dp.init(PARAMS)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state))
    found = collectives(dp.lower(state, np.zeros((256, 256), "f")).compile().as_text())
    assert not any(each.in_loop for each in found)
    return held / SIZE, bytes_sent(found, devices) / SIZE


def on_paper(devices: int, shard: str) -> tuple[float, float]:
    held = {"none": 3, "state": 1 + 2 / devices, "params": 3 / devices}
    return held[shard], 2 * (devices - 1) / devices


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 64)
    cases = [(n, measured) for n in (2, 4, 8, 16, 32, 64)] + [
        (n, on_paper) for n in (64, 512, 4096)
    ]
    rows = [
        [f"{n:,}, {source.__name__.replace('_', ' ')}"]
        + [f"{value:.4f}" for shard in MODES for value in source(n, shard)]
        for n, source in tqdm(cases, desc="traffic")
    ]
    print(table(["Devices", *(text for m in MODES for text in (f'"{m}": held', "sent"))], rows))


if __name__ == "__main__":
    main()
