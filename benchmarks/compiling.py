"""How LAMB's trace and compile time grows with the number of leaves."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks.contenders import METHODS, step_function
from benchmarks.timing import machine, table
from benchmarks.trees import many_small


def seconds(library: Any, leaves: int) -> tuple[float, float]:
    params = {
        k: jax.ShapeDtypeStruct(shape, jnp.float32) for k, shape in many_small(leaves).items()
    }
    tx = METHODS["lamb"].build(library)
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    lowered = step_function(library, tx).lower(params, state, params)
    traced = time.perf_counter()
    lowered.compile()
    return traced - start, time.perf_counter() - traced


def main() -> None:
    seconds(gradtx, 2)  # starts the compiler
    cases = [(gradtx, 1000), (optax, 1000), (gradtx, 10_000)]
    times = [seconds(*case) for case in cases]
    rows = [
        [library.__name__, f"{leaves:,}", *(f"{x:.1f}" for x in (*own, sum(own) / sum(times[0])))]
        for (library, leaves), own in zip(cases, times, strict=True)
    ]
    print(f"Measured once on {machine()}.\n")
    print(table(["Library", "Leaves", "Trace, s", "Compile, s", "Both ÷ first row"], rows))


if __name__ == "__main__":
    main()
