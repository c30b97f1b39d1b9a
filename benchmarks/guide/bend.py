"""Steps to a target against the batch size, beside the noise scale that should predict its bend."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import curve_fit
from tqdm import tqdm

import gradtx
from benchmarks.study.runs import Trainer
from benchmarks.study.workloads import WORKLOADS
from benchmarks.timing import table

TARGET = 0.45
SIZES = [8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
SEEDS = range(3)
MOST_STEPS = 20_000


class Race(NamedTuple):
    steps: float
    rate: float


def _optimizer(trainer: Trainer, rate: Any) -> Any:
    return gradtx.sgd(gradtx.with_warmup(rate, 10), 0.9)


def _steps_to_target(trainer: Trainer, rate: float, seed: int, at_most: float) -> float:
    """It looks at the validation loss every 2,048 examples or 4 steps."""
    settings, stride = {"rate": rate}, max(2048 // trainer.batch_size, 4)
    state, order = trainer.start(settings, seed), trainer.order(seed, int(at_most) + stride)
    for done in range(stride, len(order) + 1, stride):
        state, _ = trainer.advance(settings, state, order[done - stride : done])
        loss = trainer.scores(state, "validation")["loss"]
        if loss <= TARGET or not loss < 10:
            return done if loss <= TARGET else np.inf
    return np.inf


def _fastest(trainer: Trainer, before: Race) -> Race:
    """Tune the rate on one seed, around the best for half the batch, then average over all."""
    best = Race(2 * before.steps, before.rate)
    for rate in before.rate * np.array([2**0.5, 2, 1, 2**-0.5]):
        best = min(best, Race(_steps_to_target(trainer, rate, 0, best.steps), rate))
    others = [_steps_to_target(trainer, best.rate, seed, 4 * best.steps) for seed in SEEDS[1:]]
    return Race(float(np.median([best.steps, *others])), best.rate)


def bend(folder: Path, figure: Figure) -> str:
    """Steps to a target loss against the batch size, and the noise scale during one such run"""
    mlp, races = WORKLOADS["mlp"], [Race(MOST_STEPS, 0.002)]
    for size in tqdm(SIZES, desc="batch sizes", leave=False):
        races.append(_fastest(Trainer(mlp, folder, size, _optimizer), races[-1]))
    steps = np.array([race.steps for race in races[1:]])
    (least, critical), _ = curve_fit(
        lambda size, least, critical: np.log(least * (1 + critical / size)),
        SIZES,
        np.log(steps),
        (100, 100),
    )

    left, right = figure.subplots(1, 2)
    rows = []
    for size in (32, 128, 512):
        race = races[1 + SIZES.index(size)]
        trainer, settings = Trainer(mlp, folder, size, _optimizer, True), {"rate": race.rate}
        order = trainer.order(0, int(race.steps))
        scales = trainer.advance(settings, trainer.start(settings, 0), order)[1]["noise_scale"]
        # McCandlish et al. weight each step by the progress that it makes.
        progress = 1 / (1 + np.asarray(scales) / size)
        mean = size * (1 - progress).sum() / progress.sum()
        rows.append([str(size), f"{mean:.0f}", f"{scales[-1]:.0f}", f"{critical / mean:.1f}"])
        if size == 128:
            gradtx.plot.noise_scale(scales, size, right)
            left.axvline(mean, color="tab:green", label="mean noise scale")
    smooth = np.geomspace(SIZES[0], SIZES[-1])
    left.loglog(SIZES, steps, "o", label="measured")
    left.loglog(smooth, least * (1 + critical / smooth), color="gray", label="fit")
    left.axvline(critical, color="gray", linestyle=":", label="its bend")
    left.set(xlabel="batch size", ylabel=f"steps to validation loss {TARGET}")
    left.legend()
    header = ["Measured at batch", "Mean noise scale", "At the target", "Bend ÷ mean"]
    fit = f"The fit is `steps = {least:.0f}·(1 + {critical:.0f}/B)`: it bends at {critical:.0f}."
    return f"{fit}\n\n{table(header, rows)}"
