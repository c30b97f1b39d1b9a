"""Plots of schedules and measurements. They need the `plot` extra (matplotlib).

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gradtx.base import Schedule, checks
from gradtx.base.dtypes import as_float
from gradtx.base.extras import import_extra
from gradtx.diagnostics.layer_report import LayerReport
from gradtx.diagnostics.loss_landscape import LossSlice

__all__ = ["layer_ratios", "loss_slices", "noise_scale", "schedules"]

_MOST_POINTS = 2000


def _axes(ax: Any, height: float = 3.5) -> Any:
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=(6.5, height), layout="constrained")[1]


def _by_name(curves: Any) -> Mapping[str, Any]:
    return curves if isinstance(curves, Mapping) else {"": curves}


def _name_lines(ax: Any, lines: list[Any], names: Mapping[str, Any]) -> None:
    if any(names):
        for text in ax.legend(lines, list(names)).get_texts():
            text.set_parse_math(False)


@checks.checked
def schedules(
    schedule: Schedule | Mapping[str, Schedule], steps: checks.Count, ax: Any = None
) -> Any:
    """Draw a schedule, or a dict of them by name, from step 0 to `steps`.

    Examples:
        >>> ax = gradtx.plot.schedules(gradtx.linear_schedule(1.0, 0.0, 4), steps=4)
        >>> ax.lines[0].get_ydata().tolist()
        [1.0, 0.75, 0.5, 0.25, 0.0]
    """
    places = np.unique(np.linspace(0, steps, _MOST_POINTS).round())
    ax, lines = _axes(ax), []
    for each in _by_name(schedule).values():
        checks.function("schedule", each)
        lines += ax.plot(places, np.asarray(jax.vmap(each)(as_float(places))))
    ax.set(xlabel="step", ylabel="learning rate")
    _name_lines(ax, lines, _by_name(schedule))
    return ax


def layer_ratios(report: LayerReport, ax: Any = None) -> Any:
    """Draw each layer's `‖w‖/‖g‖`, with the limiting layer in red. A zero norm gets no dot.

    Examples:
        >>> ax = gradtx.plot.layer_ratios(gradtx.layer_report({"a": 3.0}, {"a": 2.0}))
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['a']
    """
    ax = _axes(ax, height=1.2 + 0.22 * len(report))
    ratios = [row["ratio"] if 0 < row["ratio"] < math.inf else math.nan for row in report]
    colours = ["tab:red" if row["limiting"] else "tab:blue" for row in report]
    ax.scatter(ratios, range(len(report)), c=colours, zorder=2)
    ax.set_yticks(range(len(report)), [row["name"] for row in report], parse_math=False)
    ax.set(
        xscale="log",
        xlabel="‖w‖ / ‖g‖ (red limits the learning rate)",
        ylim=(len(report) - 0.5, -0.6),
    )
    ax.grid(axis="y", alpha=0.3)
    return ax


def noise_scale(history: Sequence[Any], batch_size: Any = None, ax: Any = None) -> Any:
    """Draw the noise scale over training.

    Args:
        history: Each step's metrics, or just its noise scale.
        batch_size: The batch size to draw beside it: one number, or one for each step.
        ax: Where to draw.

    Examples:
        >>> ax = gradtx.plot.noise_scale([{"noise_scale": 10.0}, {"noise_scale": 40.0}], 32)
        >>> ax.lines[0].get_ydata().tolist()
        [10.0, 40.0]
    """
    if any(isinstance(x, Mapping) and "noise_scale" not in x for x in history):
        raise ValueError("noise_scale: the metrics have none. Give data_parallel noise_scale=True.")
    scales = [x["noise_scale"] if isinstance(x, Mapping) else x for x in history]
    values = np.fromiter(map(float, scales), float)
    ax, steps = _axes(ax), np.arange(1, len(values) + 1)
    ax.plot(steps, np.where((values > 0) & (values < np.inf), values, np.nan), label="noise scale")
    if batch_size is not None:
        sizes = np.broadcast_to(batch_size, values.shape)
        ax.plot(steps, sizes, color="gray", linestyle="--", label="batch size")
    ax.set(xlabel="step", ylabel="examples", yscale="log")
    ax.legend()
    return ax


def loss_slices(slices: LossSlice | Mapping[str, LossSlice], ax: Any = None) -> Any:
    """Draw what `loss_slice` returned, or a dict of such by name, and mark the two ends.

    Examples:
        >>> line = gradtx.loss_slice(lambda w, x: jnp.mean((w - x) ** 2), 0.0, 2.0, np.ones(4))
        >>> len(gradtx.plot.loss_slices({"training": line}).lines[0].get_xdata())
        31
    """
    ax = _axes(ax)
    lines = [line for each in _by_name(slices).values() for line in ax.plot(*each)]
    for end in (0, 1):
        ax.axvline(end, color="gray", linestyle=":")
    ax.set(xlabel="position: 0 is the start and 1 the end", ylabel="loss")
    _name_lines(ax, lines, _by_name(slices))
    return ax
