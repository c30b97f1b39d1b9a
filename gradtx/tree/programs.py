"""Searching traced programs."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax


def _inside(eqn: Any) -> list[Any]:
    return [each for each in jax.tree.leaves(list(eqn.params.values())) if hasattr(each, "eqns")]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _inside(eqn):
            yield from _equations(inner)


def flops(jaxpr: Any) -> int:
    """Those of matrix products and convolutions, over all devices. A `while` loop counts once."""
    total = 0
    for eqn in jaxpr.eqns:
        name, params, inner = eqn.primitive.name, eqn.params, list(map(flops, _inside(eqn)))
        if name == "dot_general":
            left, (summed, _) = eqn.invars[0].aval, params["dimension_numbers"][0]
            total += 2 * eqn.outvars[0].aval.size * math.prod(left.shape[a] for a in summed)
        elif name == "ragged_dot_general":
            total += 2 * eqn.invars[0].aval.size * eqn.outvars[0].aval.shape[-1]
        elif name == "conv_general_dilated":
            kernel, outputs = eqn.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
            products = eqn.outvars[0].aval.size * kernel.size // kernel.shape[outputs]
            total += 2 * products // math.prod(params["lhs_dilation"])
        elif name == "shard_map":
            mesh = params["mesh"]
            total += sum(inner) * math.prod(mesh.shape[a] for a in params["newly_manual_axes"])
        else:
            total += max(inner) if name == "cond" else sum(inner) * params.get("length", 1)
    return total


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
