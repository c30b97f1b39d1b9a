"""Tuned AdamW, tuned Muon and the untuned recipe on a decoder over local Python sources.

Each call adds trials to a CSV file until its time is up, and prints the best run of each method.
"""

import argparse
import itertools
import math
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import decoder
from benchmarks.accelerator.model import is_small, random_like
from benchmarks.study.ledger import Ledger, Record
from benchmarks.timing import machine, table
from examples import texts

POINTS = 5
FIRST = {"AdamW": {"rate": 0.002}, "Muon": {"rate": 0.008}, "Recipe": {}}
# `decay` is ηλT, and `warmup` a share of the run. The search multiplies one setting at a time.
SHARED = {"decay": 2.0, "warmup": 0.1, "b1": 0.9}
FACTORS = {"rate": 2.0, "decay": 3.0, "warmup": 2.0}
COLUMNS = ["machine", "method", "rate", *SHARED]
COLUMNS += [f"{name}_{point}" for name in ("loss", "seconds") for point in range(POINTS)]


class Study:
    """On an accelerator: 27M parameters, and 300 steps of 128 sequences of 512 bytes."""

    def __init__(self) -> None:
        sizes = ((128, 128, 1), 32, 16, 10) if is_small() else ((512, 1536, 8), 128, 512, 300)
        model, self.examples, length, self.steps = sizes
        kernel = "cudnn" if jax.default_backend() == "gpu" else None
        self.shapes, self.loss_fn = decoder.plain(
            lambda x: x, *model, remat=False, kernel=kernel, vocabulary=256
        )
        self.training, self.validation = _rows(length, self.examples * self.steps, self.examples)
        self._trainers: dict[str, Any] = {}

    def _optimizer(self, method: str) -> Any:
        def tuned(rate: Any, decay: Any, warmup: Any, b1: Any) -> Any:
            def schedule(step: Any) -> Any:
                rise, fall = (step + 1) / (warmup * steps + 1), (1 - step / steps) / (1 - warmup)
                return rate * jnp.minimum(rise, fall)

            shared = {"weight_decay": decay / (rate * steps), "stacked": "blocks/*"}
            tx = gradtx.adamw(schedule, b1, 0.95, exclude=gradtx.vectors, **shared)
            if method == "Muon":
                adam = {"adam_b1": b1, "adam_b2": 0.95, "exclude": ["embed", "head"]}
                tx = gradtx.muon(schedule, beta=b1, consistent_rms=0.2, **adam, **shared)
            return gradtx.chain(gradtx.clip_by_global_norm(1.0), tx)

        steps = self.steps
        if method == "Recipe":
            return gradtx.large_batch_optimizer(self.examples, steps)
        return optax.inject_hyperparams(tuned)(**FIRST[method], **SHARED)

    def _first_state(self, dp: Any, settings: Record) -> Any:
        def params() -> Any:
            draws = random_like(self.shapes, 0)
            norms = {name: jnp.ones_like(draws["blocks"][name]) for name in ("n1", "n2")}
            return draws | {"norm": jnp.ones_like(draws["norm"]), "blocks": draws["blocks"] | norms}

        state = dp.init(params, batch=self.training[: self.examples])
        numbers = {name: np.float32(value) for name, value in settings.items()}
        return (
            state._replace(opt_state=state.opt_state._replace(hyperparams=numbers))
            if numbers
            else state
        )

    def run(self, method: str, settings: Record) -> Record:
        """The validation loss and the seconds of training, without compiling, at each point."""
        if method not in self._trainers:
            mesh = jax.sharding.Mesh(jax.local_devices()[:1], "data")
            dp = gradtx.data_parallel(
                self.loss_fn, self._optimizer(method), mesh, skip_nonfinite=False
            )
            batch = self.training[: self.examples]
            jax.block_until_ready(
                dp.step(dp.step(self._first_state(dp, settings), batch)[0], batch)
            )
            self._trainers[method] = dp
        dp = self._trainers[method]
        state, seconds, record = jax.block_until_ready(self._first_state(dp, settings)), 0.0, {}
        batches = gradtx.minibatches(self.training, self.examples, steps=self.steps)
        for point in range(POINTS):
            start = time.perf_counter()
            for batch in itertools.islice(batches, self.steps // POINTS):
                state, _ = dp.step(state, batch)
            jax.block_until_ready(state)
            seconds += time.perf_counter() - start
            loss = dp.evaluate(state, [self.validation])
            record |= {f"loss_{point}": round(loss, 4), f"seconds_{point}": round(seconds, 2)}
        return record


def _rows(length: int, training: int, validation: int) -> tuple[np.ndarray, np.ndarray]:
    """From the standard library and JAX. One file in twenty is for validation."""
    folders = Path(sysconfig.get_path("stdlib")), Path(jax.__file__).parent
    files = [
        file
        for folder in folders
        for file in sorted(folder.rglob("*.py"))
        if "site-packages" not in file.relative_to(folder).parts
    ]
    shares = [x for n, x in enumerate(files) if n % 20], files[::20]

    def sample(files: list[Path], count: int) -> np.ndarray:
        text = np.frombuffer(b"".join(texts.read_documents(files)), np.uint8)
        rows = text[: len(text) - len(text) % (length + 1)].reshape(-1, length + 1)
        return np.random.default_rng(0).permutation(rows)[:count].astype(np.int32)

    return sample(shares[0], training), sample(shares[1], validation)


def _last_loss(record: Record) -> float:
    return np.nan_to_num(record[f"loss_{POINTS - 1}"], nan=math.inf)


def _candidates(method: str, runs: list[Record]) -> Iterator[Record]:
    """The first settings, and then the best run's neighbours, those in the learning rate first."""
    yield (first := FIRST[method] and FIRST[method] | SHARED)
    if first:
        best = {name: min(runs, key=_last_loss)[name] for name in first}
        for (name, factor), power in itertools.product(FACTORS.items(), (1, -1)):
            yield best | {name: float(f"{best[name] * factor**power:.3g}")}
        yield from (best | {"b1": b1} for b1 in (0.8, 0.9, 0.95))


def next_settings(method: str, runs: list[Record]) -> Record | None:
    """What to try next, or None once the best run is better than all its neighbours."""
    untried = (
        x for x in _candidates(method, runs) if not any(x.items() <= r.items() for r in runs)
    )
    return next((x for x in untried if x.get("warmup", 0) < 0.5), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("accelerator-study.csv"))
    parser.add_argument("--minutes", type=float, default=7, help="no trial starts after this")
    parser.add_argument("--trials", type=int, default=1 if is_small() else 99, help="at most")
    args, start = parser.parse_args(), time.monotonic()
    if not args.runs.exists():
        args.runs.write_text(",".join(COLUMNS) + "\n")
    ledger, study, here = Ledger(args.runs), Study(), machine()

    def runs_of(method: str) -> list[Record]:
        return [x for x in ledger.records() if (x["machine"], x["method"]) == (here, method)]

    for _, method in itertools.product(range(args.trials), reversed(FIRST)):
        settings = next_settings(method, runs_of(method))
        if settings is not None and time.monotonic() - start < 60 * args.minutes:
            key = {"machine": here, "method": method} | settings
            ledger.once(key, lambda m=method, s=settings: study.run(m, s))
    rows = []
    for method in filter(runs_of, FIRST):
        best = min(runs := runs_of(method), key=_last_loss)
        cells = [f"{best[f'loss_{n}']:.3f} in {best[f'seconds_{n}']:.1f} s" for n in range(POINTS)]
        rows.append([method, str(len(runs)), *cells])
    steps = (f"Step {study.steps * n // POINTS}" for n in range(1, POINTS + 1))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(study.shapes))
    print(f"Validation loss of {parameters:,} parameters on {here}\n")
    print(table(["Method", "Trials", *steps], rows))


if __name__ == "__main__":
    main()
