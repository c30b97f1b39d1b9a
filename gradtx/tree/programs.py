"""Searching traced programs."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "cond", "scan")


def called_by(eqn: Any) -> list[Any]:
    """The programs inside an operation."""
    return [each for each in jax.tree.leaves(list(eqn.params.values())) if hasattr(each, "eqns")]


def traced_shape(var: Any) -> tuple[int, ...]:
    """That of a variable or a literal. One that is no array, such as a token, has none."""
    return getattr(var.aval, "shape", ())


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in called_by(eqn):
            yield from _equations(inner)


def flops(jaxpr: Any) -> int:
    """Those of matrix products and convolutions, over all devices. A `while` loop counts once."""
    total = 0
    for eqn in jaxpr.eqns:
        name, params, inner = eqn.primitive.name, eqn.params, list(map(flops, called_by(eqn)))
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


def carried_inputs(loop: Any) -> list[int]:
    """The positions of a loop's carry among its body's inputs. It comes first among the outputs."""
    if loop.primitive.name == "while":
        first = len(loop.params["body_jaxpr"].in_avals) - len(loop.outvars)
        return list(range(first, first + len(loop.outvars)))
    body = getattr(loop.params["jaxpr"], "jaxpr", loop.params["jaxpr"])
    inputs, outputs = (
        sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))
        for outer, inner in ((loop.invars, body.invars), (loop.outvars, body.outvars))
    )
    return list(range(inputs - outputs, inputs))


def accumulation(jaxpr: Any, positions: Collection[int], output: int) -> str | None:
    """Whether an output is an input's "sum", "max" or "min" with values that do not depend on it.

    It is "" if the output is that input, and None for anything else.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    kinds: dict[Any, str | None] = {jaxpr.invars[position]: "" for position in positions}
    for eqn in jaxpr.eqns:
        uses = [i for i, var in enumerate(eqn.invars) if not hasattr(var, "val") and var in kinds]
        for index, var in enumerate(eqn.outvars if uses else ()):
            found = {*(kinds[eqn.invars[i]] for i in uses), *_steps(eqn, uses, index)} - {""}
            kinds[var] = None if len(found) > 1 else next(iter(found), "")
    result = jaxpr.outvars[output]
    return None if hasattr(result, "val") else kinds.get(result)


def _steps(eqn: Any, uses: list[int], output: int) -> list[str | None]:
    """What an operation may do to the running value, which it gets at the positions `uses`."""
    name, bodies = eqn.primitive.name, called_by(eqn)
    if name == "convert_element_type" or (name == "select_n" and uses == [1, 2]):
        return [""]
    if len(uses) == 1 and name in ("add", "max", "min"):
        return ["sum" if name == "add" else name]
    if uses == [0] and name in ("sub", "scatter-add", "scatter_add"):
        return ["sum"]
    positions = [position - ("branches" in eqn.params) for position in uses]
    if positions[0] < 0 or name not in _CALLS:
        return [None]
    return [accumulation(body, positions, output) for body in bodies]


def draws_random_numbers(jaxpr: Any) -> bool:
    return any(eqn.primitive.name.startswith(("random_", "rng_")) for eqn in _equations(jaxpr))
