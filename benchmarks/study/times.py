"""Which of the recipe's methods gets furthest in one time. Run it with nothing else running."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.pages import DOCS, write_section
from benchmarks.study.ledger import Ledger, Record
from benchmarks.study.methods import recipe
from benchmarks.study.runs import Trainer
from benchmarks.study.search import scores_of
from benchmarks.study.workloads import DEBIAN_FOLDER, WORKLOADS
from benchmarks.timing import Loop, interleaved, machine, summary, table

WORKLOAD = WORKLOADS["transformer"]
METHODS = {"adamw": "AdamW", "muon": "Muon", "shampoo": "Shampoo"}
BATCHES, ROUNDS = (2, 8, 32, 128, 512), 7


def _trainer(method: str, batch: int, steps: int | None = None) -> Trainer:
    build = functools.partial(recipe, method=method)
    return Trainer(WORKLOAD, DEBIAN_FOLDER, batch, build, steps=steps)


def _step_seconds(batch: int) -> dict[str, float]:
    count = max(256 // batch, 2)

    def loop(trainer: Trainer) -> Loop:
        order = jnp.asarray(trainer.order(0, count))
        return Loop(lambda state: trainer.advance({}, state, order)[0], trainer.start({}, 0))

    times = interleaved({method: loop(_trainer(method, batch)) for method in METHODS}, ROUNDS)
    return {method: summary(times[method])[1] / count for method in METHODS}


def _race(method: str, batch: int, seconds: dict[str, float]) -> Record:
    steps = round(_trainer("adamw", batch).steps * seconds["adamw"] / seconds[method])
    loss = scores_of(_trainer(method, batch, steps), {}, 0)["test_loss"]
    milliseconds = round(1000 * seconds[method], 2)
    return {"milliseconds": milliseconds, "steps": steps, "loss": loss, "machine": machine("flax")}


def main() -> None:
    ledger, rows = Ledger(DOCS / "study-times.csv"), []
    for batch in BATCHES:
        seconds = functools.cache(functools.partial(_step_seconds, batch))
        runs = [
            ledger.once(
                {"batch": batch, "method": m}, lambda m=m, b=batch, s=seconds: _race(m, b, s())
            )
            for m in METHODS
        ]
        best = min(run["loss"] for run in runs)
        cells = [
            "{0}{loss:.3f}{0} in {steps:,} × {milliseconds:.3g} ms".format(
                "**" * (run["loss"] == best), **run
            )
            for run in runs
        ]
        rows.append([f"{32 * batch:,}", *cells])
        jax.clear_caches()
    text = table(["Tokens a step", *METHODS.values()], rows)
    write_section(DOCS / "study.md", "times", f"{text}\nMeasured on {runs[0]['machine']}.")


if __name__ == "__main__":
    main()
