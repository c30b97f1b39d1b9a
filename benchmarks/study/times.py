"""Which of the recipe's methods gets furthest in one time. Run it with nothing else running."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.pages import DOCS, write_section
from benchmarks.study.ledger import Ledger, Record
from benchmarks.study.methods import recipe
from benchmarks.study.runs import Trainer
from benchmarks.study.search import scores_of
from benchmarks.study.workloads import DEBIAN_FOLDER, WORKLOADS
from benchmarks.timing import Loop, interleaved, machine, summary, table
from gradtx.optimizers.refresh import early_refreshes
from gradtx.optimizers.whitened_muon import collecting_whitened

WORKLOAD = WORKLOADS["transformer"]
METHODS = {"adamw": "AdamW", "muon": "Muon", "shampoo": "Shampoo", "whitened": "Whitened Muon"}
# The seeds at each batch size.
SEEDS = {2: 1, 8: 1, 32: 1, 128: 3, 512: 3}
ROUNDS = 15


def _trainer(method: str, batch: int, steps: int | None = None) -> Trainer:
    build = functools.partial(recipe, method=method)
    return Trainer(WORKLOAD, DEBIAN_FOLDER, batch, build, steps=steps)


def _step_seconds(batch: int) -> dict[str, float]:
    """A step of each method, and as "refresh" what a refresh adds to whitened Muon's."""
    count, trainers = max(256 // batch, 2), {method: _trainer(method, batch) for method in METHODS}

    def loop(method: str, first: int) -> Loop:
        trainer = trainers[method]
        order = jnp.asarray(trainer.order(0, count))
        return Loop(
            lambda state: trainer.advance({}, state._replace(step=jnp.int32(first)), order)[0],
            trainer.start({}, 0),
        )

    # Well into a run, a refresh is due at one step in `every`, and these few steps span no more.
    every = _refresh_every(trainers["whitened"])
    loops = {method: loop(method, 4 * every + 1) for method in METHODS}
    times = interleaved(loops | {"refresh": loop("whitened", 4 * every)}, ROUNDS)
    seconds = {name: summary(each)[1] for name, each in times.items()}
    return {x: seconds[x] / count for x in METHODS} | {
        "refresh": seconds["refresh"] - seconds["whitened"]
    }


def _refresh_every(trainer: Trainer) -> int:
    with collecting_whitened() as whitened:
        jax.eval_shape(lambda: trainer.start({}, 0))
    return min(each.refresh_every for each in whitened.values())


def _race(method: str, batch: int, seconds: dict[str, float]) -> Record:
    """How many steps fit into the time of AdamW's epoch."""
    budget = _trainer("adamw", batch).steps * seconds["adamw"]
    steps = round(budget / seconds[method])
    for _ in range(2 * (method == "whitened")):  # the refreshes depend on the run's length
        every = _refresh_every(_trainer(method, batch, steps))
        refreshes = len({*range(0, steps, every), *early_refreshes(every)})
        steps = round((budget - refreshes * seconds["refresh"]) / seconds[method])
    milliseconds = round(1000 * budget / steps, 2)
    return {"milliseconds": milliseconds, "steps": steps, "machine": machine("flax")}


def _runs(ledger: Ledger, method: str, batch: int, seconds: Callable[[], Any]) -> list[Record]:
    """Later seeds take as many steps as the first."""
    runs: list[Record] = []
    trainer = functools.cache(functools.partial(_trainer, method, batch))

    def run(seed: int) -> Record:
        race = runs[0] if runs else _race(method, batch, seconds())
        loss = scores_of(trainer(int(race["steps"])), {}, seed)["test_loss"]
        return race | {"seed": seed, "loss": loss}

    for seed in range(SEEDS[batch]):
        key = {"batch": batch, "method": method, "seed": seed}
        runs.append(ledger.once(key, functools.partial(run, seed)))
    return runs


def main() -> None:
    ledger, rows = Ledger(DOCS / "study-times.csv"), []
    for batch in SEEDS:
        seconds = functools.cache(functools.partial(_step_seconds, batch))
        runs = [_runs(ledger, method, batch, seconds) for method in METHODS]
        losses = np.array([[run["loss"] for run in each] for each in runs])
        cells = []
        for own, (first, *_) in zip(losses, runs, strict=True):
            bold = "**" * int(own.mean() == losses.mean(1).min())
            spread = f" ± {own.std(ddof=1):.3f}" if len(own) > 1 else ""
            steps = "{steps:,} × {milliseconds:.3g} ms".format(**first)
            cells.append(f"{bold}{own.mean():.3f}{bold}{spread} in {steps}")
        rows.append([f"{32 * batch:,}", *cells])
        jax.clear_caches()
    text = table(["Tokens a step", *METHODS.values()], rows)
    write_section(DOCS / "study.md", "times", f"{text}\nMeasured on {runs[0][0]['machine']}.")


if __name__ == "__main__":
    main()
