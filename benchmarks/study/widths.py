"""Whether one call holds at any width: its loss against other learning rates', and its steps."""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp

import gradtx
from benchmarks.pages import DOCS, write_section
from benchmarks.study.ledger import Ledger, Record
from benchmarks.study.methods import recipe
from benchmarks.study.networks import Transformer
from benchmarks.study.runs import Trainer
from benchmarks.study.workloads import DEBIAN_FOLDER, WORKLOADS
from benchmarks.timing import table

TRAINED, PROBED = (64, 256, 1024), (64, 256, 1024, 4096)
BATCH, STEPS, PROBE_STEPS = 128, 32, 3
PROBED_RUN = {"method": "shampoo", "warmup_steps": 0}
FACTORS = (0.5, 1.0, 2.0)
LAYERS = {
    "Embedding": ("Embed_0",),
    "Query": ("MultiHeadAttention_0", "query"),
    "Attention's output": ("MultiHeadAttention_0", "out"),
    "MLP, up": ("Dense_1",),
    "MLP, down": ("Dense_0",),
    "Head": ("Dense_2",),
}


def _trainer(width: int, build: object) -> Trainer:
    workload = dataclasses.replace(WORKLOADS["transformer"], model=Transformer(width, layers=1))
    return Trainer(workload, DEBIAN_FOLDER, BATCH, build, steps=STEPS)


def _loss(trainer: Trainer, factor: float) -> Record:
    state, _ = trainer.train({"factor": factor}, 0)
    return {"value": round(trainer.scores(state, "validation")["loss"], 4)}


def _at_factor(trainer: Trainer, factor: jax.Array) -> object:
    return recipe(
        trainer,
        method="shampoo",
        learning_rate=factor * min(0.18 / STEPS**0.5, 0.002 * BATCH**0.5),
    )


def _changes(width: int) -> dict[str, float]:
    """What each layer's own steps do to its outputs, relative to their first size."""
    trainer = _trainer(width, lambda _: gradtx.large_batch_optimizer(BATCH, 1000, **PROBED_RUN))
    workload, data = trainer.workload, trainer.splits["training"]
    first, _ = workload.first_variables(data["inputs"], 0)
    params = trainer.advance({}, trainer.start({}, 0), trainer.order(0, PROBE_STEPS))[0].params

    def output(params: dict, path: tuple[str, ...]) -> jax.Array:
        _, found = workload.model.apply(
            {"params": params}, data["inputs"][-32:], False, capture_intermediates=True
        )
        return functools.reduce(dict.get, (*path, "__call__"), found["intermediates"])[0]

    def with_moved(old: dict, new: dict, path: tuple[str, ...]) -> dict:
        return old | {path[0]: with_moved(old[path[0]], new[path[0]], path[1:])} if path else new

    changes = {}
    for name, path in LAYERS.items():
        before, after = output(first, path), output(with_moved(first, params, path), path)
        changes[name] = float(jnp.linalg.norm(after - before) / jnp.linalg.norm(before))
    return changes


def _tables(records: list[Record]) -> str:
    found = {(r["measure"], r["width"]): r["value"] for r in records}

    def row(name: str, measure: str, widths: tuple[int, ...]) -> list[str]:
        return [name, *(f"{found[measure, width]:.3f}" for width in widths)]

    trained = tuple(w for w in TRAINED if all((f"loss at {f:g}", w) in found for f in FACTORS))
    probed = tuple(w for w in PROBED if all((name, w) in found for name in LAYERS))
    losses = [row(f"{f:g} times the default", f"loss at {f:g}", trained) for f in FACTORS]
    changes = [row(name, name, probed) for name in LAYERS]
    for line in changes:
        values = list(map(float, line[1:]))
        line.append(f"{max(values) / min(values):.2f}")
    return "\n".join(
        [
            table(["Loss, at a learning rate of", *(f"Width {w:,}" for w in trained)], losses),
            table(["Change of", *(f"Width {w:,}" for w in probed), "Most ÷ least"], changes),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", type=int, choices=PROBED, default=PROBED)
    ledger = Ledger(DOCS / "study-widths.csv")
    for width in parser.parse_args().widths:
        changes = functools.cache(functools.partial(_changes, width))
        for name in LAYERS:
            key = {"measure": name, "width": width}
            ledger.once(key, lambda name=name, own=changes: {"value": round(own()[name], 4)})
        trainer = _trainer(width, _at_factor)
        for factor in FACTORS if width in TRAINED else ():
            key = {"measure": f"loss at {factor:g}", "width": width}
            ledger.once(key, functools.partial(_loss, trainer, factor))
    write_section(DOCS / "study.md", "widths", _tables(ledger.records()))


if __name__ == "__main__":
    main()
