"""What each optimizer's step costs on one H100, beside Optax's."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks.contenders import DECAY, METHODS, RATE, Method, step_function
from benchmarks.timing import table
from benchmarks.trees import bert_base, bert_stacked
from gradtx.sharding.programs import operations


def _muon(library: Any, *arguments: Any, **options: Any) -> Any:
    return (gradtx if library is gradtx else optax.contrib).muon(*arguments, **options)


def _recipe(library: Any) -> Any:
    if library is gradtx:
        # As in Optax's Muon, the table of words steps as a matrix.
        axes = {"words": gradtx.Axes(kind="matrix")}
        return gradtx.large_batch_optimizer(8192, 1000, method="muon", axes=axes)
    rate = optax.linear_schedule(RATE, 0.0, 1000)
    return optax.chain(
        optax.clip_by_global_norm(1e-3), _muon(optax, rate, weight_decay=DECAY, consistent_rms=0.6)
    )


def _adascale(library: Any) -> Any:
    """Optax has none, so its momentum stands in."""
    if library is optax:
        return optax.sgd(RATE, 0.9)
    tx, noise = gradtx.adascale(RATE, 32, 0.9), gradtx.GradientNoise(4.0, 1.0, 1024.0)
    return optax.GradientTransformation(tx.init, functools.partial(tx.update, noise=noise))


# The matrix products of the last two have no floor in passes.
STEPS = METHODS | {
    "clip+adamw": Method(
        lambda lib: lib.chain(lib.clip_by_global_norm(1.0), METHODS["adamw"].build(lib)), 8
    ),
    "adafactor": Method(lambda lib: lib.adafactor(RATE), 6),
    "adascale": Method(_adascale, 5),
    "muon": Method(lambda lib: _muon(lib, RATE, weight_decay=DECAY), 0),
    "large_batch_optimizer": Method(_recipe, 0),
}


class Cost(NamedTuple):
    """`passes` is all the kernels' operands and results, over the parameters' bytes in float32."""

    passes: float
    kernels: int
    conditionals: int
    scratch_bytes: int


@functools.cache
def cost(name: str, library: Any) -> Cost:
    shapes = bert_stacked() if name == "lamb by layer" else bert_base()
    params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
    return cost_of(library, STEPS[name].build(library), params)


def cost_of(library: Any, tx: Any, shapes: Any) -> Cost:
    device = jax.sharding.SingleDeviceSharding(gradtx.compile_only_devices("h100", 1)[0])
    params, state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device),
        (shapes, jax.eval_shape(tx.init, shapes)),
    )
    compiled = step_function(library, tx).lower(params, state, params).compile()
    found = operations(compiled.as_text())
    moved = sum(each.runs * (each.operand_bytes + each.result_bytes) for each in found)
    conditionals = sum(each.runs for each in found if each.kind == "conditional")
    return Cost(
        moved / sum(4 * param.size for param in jax.tree.leaves(params)),
        sum(each.runs for each in found) - conditionals,
        conditionals,
        compiled.memory_analysis().temp_size_in_bytes,
    )


def report() -> str:
    rows = []
    for name, method in STEPS.items():
        ours, theirs = cost(name, gradtx), cost(name, optax)
        rows.append(
            [
                name,
                str(method.passes or ""),
                f"{ours.passes:.2f} / {theirs.passes:.2f}",
                f"{ours.kernels:,} / {theirs.kernels:,}",
                f"{ours.conditionals} / {theirs.conditionals}",
                f"{ours.scratch_bytes / 1e6:.1f} / {theirs.scratch_bytes / 1e6:.1f}",
            ]
        )
    return table(["Step", "Floor", "Passes", "Kernels", "Conditionals", "Scratch, MB"], rows)
