"""The bytes that each device holds and sends, read from real arrays and compiled programs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

import gradtx
from benchmarks.timing import table
from gradtx.sharding.programs import bytes_sent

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
    sent = bytes_sent(dp.lower(state, np.zeros((256, 256), "f")).compile())
    return held / SIZE, sent / SIZE


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 64)
    rows = [
        [str(n)] + [f"{value:.2f}" for shard in MODES for value in measured(n, shard)]
        for n in tqdm((2, 8, 64), desc="traffic")
    ]
    print(table(["Devices", *(text for m in MODES for text in (f'"{m}": held', "sent"))], rows))


if __name__ == "__main__":
    main()
