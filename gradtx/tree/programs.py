"""Searching traced programs."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.tree.leaves(list(eqn.params.values())):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def any_value(jaxpr: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether `jaxpr` computes, at any depth, an array whose type is wanted."""
    types = (var.aval for eqn in _equations(jaxpr) for var in eqn.outvars)
    return any(hasattr(each, "dtype") and wanted(each) for each in types)


def names_axes(jaxpr: Any, axes: Collection[Any]) -> bool:
    """Whether any sharding in `jaxpr` names one of these mesh axes, or a mesh of real devices."""
    for eqn in _equations(jaxpr):
        for value in jax.tree.leaves(list(eqn.params.values())):
            spec = getattr(value, "spec", value)
            if isinstance(spec, jax.P) and (
                set(jax.tree.leaves(tuple(spec))) & set(axes)
                or isinstance(getattr(value, "mesh", None), jax.sharding.Mesh)
            ):
                return True
    return False


def constant_outputs(jaxpr: Any) -> list[bool]:
    """For each output, whether it is certain to depend on no input."""
    varying = set(jaxpr.jaxpr.invars)
    for eqn in jaxpr.eqns:
        if any(not hasattr(var, "val") and var in varying for var in eqn.invars):
            varying.update(eqn.outvars)
    return [hasattr(var, "val") or var not in varying for var in jaxpr.jaxpr.outvars]
