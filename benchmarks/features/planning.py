"""Setting up a run of some length, watching it, and plotting it."""

import functools
import io
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import gradtx
from benchmarks.features.cases import Pair, jitted


def _shared_schedules(library: Any, steps: int) -> list[Any]:
    cycle = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 9, "decay_steps": steps // 2}
    parts = [library.constant_schedule(1.0), library.linear_schedule(1.0, 0.0, steps)]
    return [
        library.join_schedules(parts, [9]),
        library.polynomial_schedule(1.0, 0.0, 2, steps),
        library.piecewise_constant_schedule(1.0, {steps // 2: 0.1}),
        library.exponential_decay(1.0, steps, 0.1),
        library.cosine_decay_schedule(1.0, steps),
        library.cosine_onecycle_schedule(steps, 1.0),
        library.warmup_constant_schedule(0.0, 1.0, 9),
        library.sgdr_schedule([cycle, cycle]),
    ]


def _schedules(steps: int) -> Pair:
    ours = [
        *_shared_schedules(gradtx, steps),
        gradtx.with_warmup(gradtx.inverse_power_schedule(1.0), 9),
        gradtx.step_decay_schedule(1.0, steps // 4),
        gradtx.cyclic_schedule(0.0, 1.0, 8),
    ]
    theirs = [
        *_shared_schedules(optax, steps),
        lambda t: jnp.where(t < 9, t / 9, (t - 8.0) ** -0.5),
        lambda t: 0.1 ** (t // (steps // 4)),
        lambda t: 1 - jnp.abs(t % 8 / 4 - 1),
    ]
    sums = [jax.vmap(lambda t, own=own: sum(each(t) for each in own)) for own in (ours, theirs)]
    return jitted(sums, jnp.arange(steps))


def _imports(steps: int) -> Pair:
    ours, theirs = (
        functools.partial(subprocess.run, [sys.executable, "-c", line], check=True)
        for line in ("from gradtx import optax", "import optax")
    )
    return ours, theirs


def _listing(steps: int) -> Pair:
    folder = tempfile.TemporaryDirectory()
    for step in range(0, steps, 1000):
        gradtx.save(folder.name, {"w": np.ones(2)}, step=step, keep=None)
    gradtx.wait_for_saves(release=True)
    return (
        lambda: gradtx.list_checkpoints(folder.name),
        lambda: sorted(Path(folder.name).glob("*/manifest")),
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
    "`from gradtx import optax`, in a new process": ("`import optax`", _imports),
    "All schedules, at every step": ("Optax's, or their formulas", _schedules),
    "`list_checkpoints`, of 1 and 100": ("`glob`", _listing),
    "`rescale`": ("Three powers", _rescaled),
    "`grow_by_schedule`": ("NumPy's search", _growth),
    "`grow_by_noise`, every 50 steps": ("An `if`", _doubling),
    "`preempted`, at every step": ("An `Event`", _notices),
    "`plot.schedules`": ("Matplotlib", _schedule_plot),
    "`plot.noise_scale`": ("Matplotlib", _noise_plot),
    "`plot.loss_slices`, 31 and 1,030 positions": ("Matplotlib", _slice_plot),
    "`plot.layer_ratios`, 8 and 208 layers": ("Matplotlib", _ratio_plot),
}
