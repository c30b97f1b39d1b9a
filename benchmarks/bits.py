"""The optimizer's step with moments in 16 and 8 bits, beside the same step in float32."""

import jax
import jax.numpy as jnp

import gradtx
from benchmarks.contenders import METHODS, JaxRun, random_arrays
from benchmarks.timing import interleaved, machine, ratio_text, summary, table
from benchmarks.trees import TREES

ROUNDS = 9
ROWS = [("bert", "adamw"), ("bert", "lamb"), ("resnet", "adamw"), ("resnet", "momentum")]
FORMATS = [("float32", 32), ("float32", 8), ("bfloat16", 32), ("bfloat16", 16), ("bfloat16", 8)]


def row(tree: str, method: str) -> list[str]:
    def run(dtype: str, bits: int) -> JaxRun:
        params, grads = (random_arrays(TREES[tree](), seed, jnp.dtype(dtype)) for seed in (0, 1))
        tx = METHODS[method].build(gradtx)
        tx = tx if bits == 32 else gradtx.narrow_moments(tx, bits)
        return JaxRun(gradtx, tx, params, jax.tree.map(jnp.array, grads))

    wide, *others = interleaved({str(form): run(*form) for form in FORMATS}, ROUNDS).values()
    ratios = (ratio_text(summary(times / wide)) for times in others)
    return [f"{tree}: {method}", f"{1000 * summary(wide)[1]:.0f}", *ratios]


if __name__ == "__main__":
    print(f"Measured on {machine()}, in {ROUNDS} rounds.\n")
    header = ["Step", "float32, ms", *(f"{dtype}, {bits} bits" for dtype, bits in FORMATS[1:])]
    print(table(header, [row(*each) for each in ROWS]))
