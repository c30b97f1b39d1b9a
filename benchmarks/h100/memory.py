"""What each storage format holds and moves, and the largest model that it fits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import gradtx
from benchmarks import decoder
from benchmarks.h100 import fsdp, optimizers
from benchmarks.timing import table
from benchmarks.trees import bert_base

STACKED = "blocks/*"
OPTIMIZERS = {
    "AdamW": gradtx.adamw(1e-3),
    "LAMB": gradtx.lamb(1e-3),
    "Momentum SGD": gradtx.sgd(1e-3, 0.9),
    "Adafactor": gradtx.adafactor(1e-3),
    "Muon": gradtx.muon(1e-3, stacked=STACKED),
    "Shampoo": gradtx.shampoo(1e-3, stacked=STACKED),
}
# The parameters' dtype, and the moments' bits.
FORMATS = {
    "float32": (jnp.float32, 32),
    "bfloat16": (jnp.bfloat16, 32),
    "bfloat16, 16 bits": (jnp.bfloat16, 16),
    "bfloat16, 8 bits": (jnp.bfloat16, 8),
}
EIGHT = "bfloat16, 8 bits"
# For each number of devices, the width and the hidden size of the model whose layers are counted.
SIZES = {8: (8192, 28672), 64: (16384, 53248)}
USABLE = 0.75  # of a card, as JAX takes by default


def stored_as(form: str, tx: Any, shapes: Any) -> tuple[Any, Any]:
    dtype, bits = FORMATS[form]
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), shapes)
    return tx if bits == 32 else gradtx.narrow_moments(tx, bits), shapes


def _held(name: str, form: str) -> float:
    tx, shapes = stored_as(form, OPTIMIZERS[name], fsdp.SEVEN(lambda x: x).shapes)
    held = jax.tree.leaves((shapes, jax.eval_shape(tx.init, shapes)))
    return sum(x.size * x.dtype.itemsize for x in held) / sum(
        x.size for x in jax.tree.leaves(shapes)
    )


def step_cost(name: str, form: str) -> optimizers.Cost:
    shapes = {k: jax.ShapeDtypeStruct(shape, jnp.float32) for k, shape in bert_base().items()}
    return optimizers.cost_of(gradtx, *stored_as(form, OPTIMIZERS[name], shapes))


SEVENTY = fsdp.Case(functools.partial(decoder.plain, width=8192, hidden=28672, layers=72), 8)


def trainer(name: str, form: str, case: fsdp.Case) -> tuple[gradtx.DataParallel, Any]:
    shapes, loss_fn = case.build(lambda x: x)
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), OPTIMIZERS[name])
    tx, shapes = stored_as(form, tx, shapes)
    mesh = fsdp.mesh_of(case)
    return gradtx.data_parallel(loss_fn, tx, mesh, case.microbatches, shard="params"), shapes


def plan(name: str, form: str, case: fsdp.Case) -> gradtx.Plan:
    dp, shapes = trainer(name, form, case)
    return dp.plan(shapes, fsdp.batch_of(case))


def _largest(name: str, form: str, devices: int) -> str:
    width, hidden = SIZES[devices]

    @functools.cache
    def with_layers(layers: int) -> gradtx.Plan:
        build = functools.partial(decoder.plain, width=width, hidden=hidden, layers=layers)
        return plan(name, form, fsdp.Case(build, devices, microbatches=16))

    # The peak is nearly linear in the layers, so interpolation ends in a few steps.
    fits, exceeds = 8, 160
    while exceeds - fits > 1:
        low, high = with_layers(fits), with_layers(exceeds)
        room = USABLE * low.capacity
        assert low.peak <= room < high.peak
        layers = fits + max(int((exceeds - fits) * (room - low.peak) / (high.peak - low.peak)), 1)
        fits, exceeds = (layers, exceeds) if with_layers(layers).peak <= room else (fits, layers)
    return f"{with_layers(fits).parameters / 1e9:.0f}B"


def _by_format(title: str, names: Any, cell: Callable[[str, str], str]) -> str:
    return table([title, *FORMATS], [[name, *(cell(name, f) for f in FORMATS)] for name in names])


def held() -> str:
    return _by_format("Bytes a parameter", OPTIMIZERS, lambda *key: f"{_held(*key):.2f}")


def moved() -> str:
    names = "AdamW", "LAMB", "Momentum SGD"
    return _by_format("Bytes moved", names, lambda *key: f"{4 * step_cost(*key).passes:.1f}")


def peaks() -> str:
    cases = {
        f"{n} microbatch{'es' * (n > 1)}": fsdp.SEVENTY_EIGHT_ON_16._replace(microbatches=n)
        for n in (1, 4)
    }
    rows = [
        [
            name,
            *(
                f"{each.peak / 1e9:.1f}"
                for each in (fsdp.cost_by_hand(case), *(plan("AdamW", f, case) for f in FORMATS))
            ),
        ]
        for name, case in cases.items()
    ]
    return table(["Peak, GB", "Optax by hand", *FORMATS], rows)


def one_node() -> str:
    rows = []
    for count in (1, 4, 64, 256):
        found = plan("AdamW", EIGHT, SEVENTY._replace(microbatches=count))
        sizes = found.held, found.accumulators, found.peak
        rows.append([str(count), *(f"{size / 1e9:.1f}" for size in sizes)])
    return table(["Microbatches", "Held, GB", "Accumulators, GB", "Peak, GB"], rows)


def largest() -> str:
    settings = [("AdamW", form) for form in FORMATS] + [("Muon", EIGHT)]
    rows = [[*key, *(_largest(*key, devices) for devices in SIZES)] for key in settings]
    return table(["Optimizer", "Storage", *(f"{devices} H100s" for devices in SIZES)], rows)
