"""How the time to trace and compile a step grows with the number of leaves."""

import multiprocessing
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

import gradtx
from benchmarks.contenders import METHODS, step_function
from benchmarks.timing import machine, table
from benchmarks.trees import many_small

# Plain SGD has one kernel a leaf, the least that any optimizer needs: it shows XLA's own growth.
CASES = [
    ("gradtx", "lamb", 1000),
    ("optax", "lamb", 1000),
    ("optax", "sgd", 1000),
    ("gradtx", "lamb", 10_000),
    ("optax", "sgd", 10_000),
]
# A case is stopped when it has taken this many times as long as the first.
PATIENCE = 16


def seconds(library_name: str, method: str, leaves: int) -> tuple[float, float]:
    library: Any = {"gradtx": gradtx, "optax": optax}[library_name]
    shapes = many_small(leaves).items()
    params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes}
    tx = METHODS[method].build(library)
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    lowered = step_function(library, tx).lower(params, state, params)
    traced = time.perf_counter()
    lowered.compile()
    return traced - start, time.perf_counter() - traced


def main() -> None:
    totals, rows, limit = {}, [], None
    for case in tqdm(CASES, desc="compiling"):
        library, method, leaves = case
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(seconds, (library, method, 2))  # starts the compiler
            try:
                times = pool.apply_async(seconds, case).get(limit)
                totals[case], cells = sum(times), [f"{each:.1f}" for each in times]
            except multiprocessing.TimeoutError:
                totals[case], cells = limit, ["", f"stopped after {limit:.0f} in all"]
        limit = PATIENCE * totals[CASES[0]]
        peer = (library, method, 1000) if leaves > 1000 else CASES[0]
        ratio = f"{'' if cells[0] else 'over '}{totals[case] / totals[peer]:.1f}"
        rows.append(
            [f"{library}: {method}", f"{leaves:,}", *cells, f"{ratio} × {peer[0]}: {peer[1]}"]
        )
    print(f"Measured once on {machine()}.\n")
    print(table(["Step", "Leaves", "Trace, s", "Compile, s", "Both, against 1,000 leaves"], rows))


if __name__ == "__main__":
    main()
