"""How LAMB's trace and compile time grows with the number of leaves."""

import time

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import gradtx
from benchmarks.contenders import METHODS, step_function
from benchmarks.timing import machine, table
from benchmarks.trees import many_small

STEPS = {
    "gradtx: lamb": (gradtx, "lamb"),
    "optax: lamb": (optax, "lamb"),
    # One kernel a leaf, the least that any optimizer needs: XLA's own growth.
    "optax: sgd": (optax, "sgd"),
}
CASES = [
    ("gradtx: lamb", 1000),
    ("optax: lamb", 1000),
    ("optax: sgd", 1000),
    ("gradtx: lamb", 10_000),
    ("optax: sgd", 10_000),
]


def seconds(step: str, leaves: int) -> tuple[float, float]:
    library, method = STEPS[step]
    params = {
        k: jax.ShapeDtypeStruct(shape, jnp.float32) for k, shape in many_small(leaves).items()
    }
    tx = METHODS[method].build(library)
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    lowered = step_function(library, tx).lower(params, state, params)
    traced = time.perf_counter()
    lowered.compile()
    return traced - start, time.perf_counter() - traced


def main() -> None:
    seconds("gradtx: lamb", 2)  # starts the compiler
    times = {case: seconds(*case) for case in tqdm(CASES, desc="compiling")}
    rows = []
    for (step, leaves), own in times.items():
        peer = (step, 1000) if leaves > 1000 else CASES[0]
        ratio = f"{sum(own) / sum(times[peer]):.1f} × {peer[0]} at 1,000"
        rows.append([step, f"{leaves:,}", *(f"{x:.1f}" for x in own), ratio])
    print(f"Measured once on {machine()}.\n")
    print(table(["Step", "Leaves", "Trace, s", "Compile, s", "Both"], rows))


if __name__ == "__main__":
    main()
