"""Setting up a run of some length, watching it, and plotting it."""

import functools
import io
import threading
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import gradtx
from benchmarks.features.cases import (
    Pair,
)


def _rescaled(steps: int) -> Pair:
    settings = {"learning_rate": 1e-3, "weight_decay": 0.1, "total_steps": steps}
    powers = {"learning_rate": 0.5, "weight_decay": 0.5, "total_steps": -1}
    return (
        lambda: gradtx.rescale(settings, 64, 256),
        lambda: {key: value * 4 ** powers[key] for key, value in settings.items()},
    )


def _growth(steps: int) -> Pair:
    schedule, examples = optax.cosine_decay_schedule(1.0, 64 * steps), 64 * steps

    def by_hand() -> Any:
        rates = np.asarray(schedule(np.linspace(0, examples, 10_001)))
        return [np.argmax(rates * 2**doublings <= 1) for doublings in range(1, 5)]

    return lambda: gradtx.grow_by_schedule(schedule, examples, 64, 1024), by_hand


def _doubling(steps: int) -> Pair:
    scales = list(jnp.arange(steps // 50, dtype=float))
    return (
        lambda: [gradtx.grow_by_noise(64, scale, 1024) for scale in scales],
        lambda: [128 if float(scale) >= 128 else 64 for scale in scales],
    )


def _notices(steps: int) -> Pair:
    signalled = threading.Event()
    return (
        lambda: any(gradtx.preempted(step) for step in range(steps)),
        lambda: any(signalled.is_set() for _ in range(steps)),
    )


def _saved(*draws: Callable[[Any], Any]) -> Any:
    def save(draw: Callable[[Any], Any]) -> None:
        figure = Figure()
        draw(figure.subplots())
        figure.savefig(io.BytesIO())

    return tuple(functools.partial(save, draw) for draw in draws)


def _schedule_plot(steps: int) -> Pair:
    schedule = optax.cosine_decay_schedule(1.0, steps)
    return _saved(
        lambda ax: gradtx.plot.schedules(schedule, steps, ax),
        lambda ax: ax.plot(np.asarray(schedule(np.arange(steps)))),
    )


def _noise_plot(steps: int) -> Pair:
    history = [{"noise_scale": scale} for scale in map(jnp.asarray, np.linspace(1, 9, steps))]
    return _saved(
        lambda ax: gradtx.plot.noise_scale(history, 4, ax),
        lambda ax: ax.semilogy([float(each["noise_scale"]) for each in history]),
    )


def _slice_plot(steps: int) -> Pair:
    positions = np.linspace(0, 1, steps // 100 + 30)
    line = gradtx.loss_slice(
        lambda w, x: jnp.mean((w - x) ** 2), 0.0, 2.0, np.ones(1), positions=positions
    )
    return _saved(lambda ax: gradtx.plot.loss_slices(line, ax), lambda ax: ax.plot(*line))


def _ratio_plot(steps: int) -> Pair:
    params = list(np.arange(1.0, steps // 500 + 9))
    report = gradtx.layer_report(params, params[::-1])
    return _saved(
        lambda ax: gradtx.plot.layer_ratios(report, ax),
        lambda ax: ax.semilogx(*([row[key] for row in report] for key in ("ratio", "name")), "o"),
    )


FEATURES = {
    "`rescale`": ("Three powers", _rescaled),
    "`grow_by_schedule`": ("NumPy's search", _growth),
    "`grow_by_noise`, every 50 steps": ("An `if`", _doubling),
    "`preempted`, at every step": ("An `Event`", _notices),
    "`plot.schedules`": ("Matplotlib", _schedule_plot),
    "`plot.noise_scale`": ("Matplotlib", _noise_plot),
    "`plot.loss_slices`, 31 and 1,030 positions": ("Matplotlib", _slice_plot),
    "`plot.layer_ratios`, 8 and 208 layers": ("Matplotlib", _ratio_plot),
}
