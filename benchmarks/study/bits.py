"""What 8-bit state costs in loss, against float32 with the same settings, data and seeds."""

import argparse
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks.pages import DOCS, write_section
from benchmarks.study import methods
from benchmarks.study.ledger import Ledger, Record
from benchmarks.study.runs import Trainer
from benchmarks.study.search import Cell, scores_of
from benchmarks.study.workloads import DEBIAN_FOLDER, WORKLOADS, Workload, recorded_sources
from benchmarks.timing import table
from examples import fine_tune, gpt2

SEEDS, FINE_TUNE_STEPS = 3, 100
FORMATS = {"float32": jnp.float32, "8 bits": jnp.bfloat16}
_ADAMW = methods.rival(functools.partial(methods.adamw, library=gradtx), gradtx)


def _recipe(trainer: Trainer) -> Any:
    """With the methods that the recorded runs have."""
    is_small = trainer.batch_size == trainer.workload.base_batch
    return methods.recipe(trainer, method="muon" if is_small else "shampoo")


# Each optimizer, and the row of the study whose best settings it takes.
OPTIMIZERS = {
    "AdamW": (_ADAMW, "Optax AdamW"),
    "LAMB": (methods.METHODS["LAMB"].build, "LAMB"),
    "Recipe": (_recipe, "Recipe"),
}


def _cast(params: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype), params)


def _stored_as(tx: Any, form: str) -> Any:
    return tx if form == "float32" else gradtx.narrow_moments(tx, bits=8)


@dataclasses.dataclass(frozen=True)
class _StoredAs(Workload):
    """The model computes in float32 either way, so that only the storage differs."""

    dtype: Any = jnp.float32

    def first_variables(self, inputs: Any, seed: Any) -> tuple[Any, Any]:
        return _cast(super().first_variables(inputs, seed), self.dtype)

    def loss(self, params: Any, *rest: Any) -> Any:
        return super().loss(_cast(params, jnp.float32), *rest)

    def scores(self, params: Any, *rest: Any) -> dict[str, jax.Array]:
        return super().scores(_cast(params, jnp.float32), *rest)


def _transformer(name: str, factor: int, form: str, seed: int) -> float:
    (build, row), plain = OPTIMIZERS[name], WORKLOADS["transformer"]
    settings = Cell(plain, row, factor, DEBIAN_FOLDER, Ledger(DOCS / "study-runs.csv")).settings
    trainer = Trainer(
        _StoredAs(**vars(plain), dtype=FORMATS[form]),
        DEBIAN_FOLDER,
        factor * plain.base_batch,
        lambda *given, **settings: _stored_as(build(*given, **settings), form),
    )
    return scores_of(trainer, settings, seed)["test_loss"]


@functools.cache
def _pretrained() -> tuple[Any, Any, np.ndarray, np.ndarray]:
    config, params, tokenizer = gpt2.load("distilbert/distilgpt2")
    documents = recorded_sources()
    own = [document for number, document in enumerate(documents) if number % 10]
    training, test = (fine_tune.sequences(tokenizer, each) for each in (own, documents[::10]))
    return config, params, training, np.random.default_rng(0).permutation(test)[:128]


def _fine_tune(form: str, seed: int) -> float:
    config, params, training, test = _pretrained()
    rate = gradtx.warmup_cosine_decay_schedule(0.0, 3e-4, FINE_TUNE_STEPS // 10, FINE_TUNE_STEPS)
    frozen = gradtx.freeze(fine_tune.lower_half(config))
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(rate), frozen)
    dp = gradtx.data_parallel(
        lambda params, rows: fine_tune.next_token_loss(config, _cast(params, jnp.float32), rows),
        _stored_as(tx, form),
    )
    state = dp.init(_cast(params, FORMATS[form]))
    for batch in gradtx.minibatches(training, 4, steps=FINE_TUNE_STEPS, seed=seed, last="drop"):
        state, _ = dp.step(state, batch)
    return round(float(dp.evaluate(state, gradtx.minibatches(test, 8, shuffle=False))), 4)


TASKS = {f"Transformer, {name}": functools.partial(_transformer, name, 1) for name in OPTIMIZERS}
# At 64 times the batch there are 32 microbatches, which 8 bits sums in bfloat16.
TASKS |= {
    f"Transformer at 64×, {name}": functools.partial(_transformer, name, 64)
    for name in ("AdamW", "Recipe")
}
TASKS["distilgpt2, AdamW"] = _fine_tune


def _row(ledger: Ledger, task: str) -> list[str]:
    def loss(form: str, seed: int) -> float:
        key: Record = {"task": task, "format": form, "seed": seed}
        return ledger.once(key, lambda: {"loss": TASKS[task](form, seed)})["loss"]

    wide, narrow = (np.array([loss(form, seed) for seed in range(SEEDS)]) for form in FORMATS)
    cells = [f"{each.mean():.4f} ± {each.std(ddof=1):.4f}" for each in (wide, narrow)]
    return [task, *cells, f"{narrow.mean() / wide.mean() - 1:+.2%}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ledger = Ledger(DOCS / "study-bits.csv")
    rows = [_row(ledger, task) for task in TASKS]
    write_section(DOCS / "8-bit.md", "bits", table(["Test loss", *FORMATS, "Change"], rows))


if __name__ == "__main__":
    main()
