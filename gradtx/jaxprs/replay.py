"""Tracing a function once to call it several times."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from gradtx.base import PyTree
from gradtx.jaxprs.equations import has_side_effects
from gradtx.jaxprs.graph import Graph
from gradtx.jaxprs.interpreter import run_nodes


class Replay:
    """`function`, for arguments of these types. `jit` alone retraces one that holds tracers.

    Attributes:
        types: The types of its results.
    """

    def __init__(self, function: Callable[..., PyTree], *args: PyTree) -> None:
        self._program, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*args)
        self._structure: Any = jax.tree.structure(shapes)
        self.types = jax.tree.unflatten(self._structure, self._program.out_avals)

    def __call__(self, *args: PyTree) -> PyTree:
        return self._structure.unflatten(jaxpr_as_fun(self._program)(*jax.tree.leaves(args)))

    def without_effects(self, *args: PyTree) -> PyTree:
        """A call with no prints or callbacks but those that its result needs."""
        if not any(map(has_side_effects, self._program.eqns)):
            return self(*args)
        graph = Graph(self._program)
        given = dict(zip(graph.inputs, jax.tree.leaves(args), strict=True))
        return self._structure.unflatten(run_nodes(graph.body, given, graph.outputs))
