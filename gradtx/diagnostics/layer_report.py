"""A report of each layer's norms."""

import functools
import html
import math
from typing import Any

import jax
import numpy as np

from gradtx.base import PyTree, checks
from gradtx.base.tables import table_text
from gradtx.engine import Flow, Leaf, Moments
from gradtx.engine.leaf_step import LeafStep, RuleCall, run_rules
from gradtx.sharding.hosts import from_all_processes
from gradtx.tree import Axes, AxesByGlob, AxisSpec, Choice, Selection

_HEADER = ["layer", "‖w‖", "‖g‖", "‖w‖/‖g‖", ""]


class LayerReport(list[dict[str, Any]]):
    """A list with a dict for each layer, which prints as a table.

    The keys are `name`, `path`, `layer` (the indices along a leaf's layers, experts and parts),
    `weight_norm`, `grad_norm`, `ratio` and `limiting`.
    """

    @property
    def limiting(self) -> dict[str, Any] | None:
        """The row of the layer that limits the learning rate, or None if none has a ratio."""
        return next((row for row in self if row["limiting"]), None)

    def _cells(self) -> list[list[str]]:
        return [
            [
                row["name"] if row["name"].isprintable() else repr(row["name"]),
                *(f"{row[key]:.3g}" for key in ("weight_norm", "grad_norm", "ratio")),
                "← limits the learning rate" if row["limiting"] else "",
            ]
            for row in self
        ]

    def __repr__(self) -> str:
        return table_text([_HEADER, *self._cells()], "<>>><")

    def _repr_html_(self) -> str:
        def line(tag: str, name: str, others: list[str]) -> str:
            cells = "".join(f"<{tag}>{cell}</{tag}>" for cell in others)
            return f'<tr><{tag} style="text-align: left">{name}</{tag}>{cells}</tr>'

        # Notebooks typeset what stands between dollar signs, except inside <code>.
        body = "".join(
            line("td", f"<code>{html.escape(name)}</code>", rest) for name, *rest in self._cells()
        )
        head = line("th", _HEADER[0], _HEADER[1:])
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _measure(g: jax.Array, leaf: Leaf) -> tuple[jax.Array, Moments]:
    return g, {"norms": leaf.norms(g)[0]}


@functools.partial(jax.jit, static_argnames="axes")
def _norms(x: jax.Array, axes: Axes) -> jax.Array:
    """Like leaves share one program. It returns only the norms, so it copies no leaf."""
    calls = [RuleCall(_measure, axes=axes, record="norms")]
    return run_rules(LeafStep(calls, x, None, x.shape, ((),) * x.ndim)).moments[0]["norms"]


def _on_host(norms: jax.Array) -> np.ndarray:
    whole = norms.is_fully_addressable
    return np.asarray(norms if whole else from_all_processes(norms, tiled=True))


def _row(path: str, layer: tuple[int, ...], weight_norm: float, grad_norm: float) -> dict[str, Any]:
    return {
        "name": f"{path}{list(layer) or ''}",
        "path": path,
        "layer": list(layer),
        "weight_norm": weight_norm,
        "grad_norm": grad_norm,
        "ratio": weight_norm / grad_norm if grad_norm else math.inf,
        "limiting": False,
    }


@checks.checked
def layer_report(
    params: PyTree,
    grads: PyTree,
    *,
    stacked: Choice = None,
    axes: AxesByGlob = None,
    exclude: Choice = None,
) -> LayerReport:
    """Each layer's `‖w‖`, `‖g‖` and their ratio. Call it outside `jit`.

    An SGD step at the learning rate `‖w‖/‖g‖` is as large as the layer, so the least ratio limits
    the learning rate. That layer is marked as limiting. A layer with a norm of 0 is never marked,
    and one whose norm is not finite always is.

    Args:
        params: The parameters.
        grads: Their gradient.
        stacked: The leaves whose leading axis counts layers, each with a row of its own.
        axes: `Axes` by glob, for layers along other axes, experts and fused matrices.
        exclude: Leaves to leave out, such as `gradtx.vectors`: a bias that started at zero has a
            small ratio, and seldom matters.

    Examples:
        >>> gradtx.layer_report({"a": 3.0, "b": 8.0}, {"a": 2.0, "b": 0.5})
        layer  ‖w‖  ‖g‖  ‖w‖/‖g‖
        a        3    2      1.5  ← limits the learning rate
        b        8  0.5       16
    """
    checks.require(params is not None, "params is None. Call layer_report(params, grads).")
    checks.require(
        not checks.is_traced(*jax.tree.leaves((params, grads))),
        "it cannot run under jit. Return the gradient from the jitted function, and call it there.",
    )
    flow, spec = Flow("layer_report", grads, params, {}), AxisSpec.of(stacked, axes)
    tree, declared = flow.tree, spec.declared(flow.tree, flow.scope.active)
    excluded = Selection.of("exclude", exclude, spec, default=False).pick(tree, flow.scope.active)
    norms = {
        tree.paths[index]: [_norms(x, declared[index]) for x in (flow.params[index], grad)]
        for index, grad in flow.values(flow.scope.apart_from(excluded)).items()
    }
    report = LayerReport()
    for path, pair in norms.items():
        w, g = map(_on_host, pair)
        report += [_row(path, at, float(w[at]), float(g[at])) for at in np.ndindex(w.shape)]
    broken = [row for row in report if not math.isfinite(row["weight_norm"] + row["grad_norm"])]
    moving = [row for row in report if row["weight_norm"] and row["grad_norm"]]
    for row in (broken or sorted(moving, key=lambda row: row["ratio"]))[:1]:
        row["limiting"] = True
    return report
