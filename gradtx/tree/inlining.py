"""A traced program with its jitted calls written out, so that their variables can be reached."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax


@dataclasses.dataclass(eq=False)
class Variable:
    aval: Any


@dataclasses.dataclass
class Inlined:
    """It is read like a jaxpr."""

    invars: Sequence[Any]
    constvars: list[Any] = dataclasses.field(default_factory=list)
    consts: list[Any] = dataclasses.field(default_factory=list)
    eqns: list[Any] = dataclasses.field(default_factory=list)
    outvars: Sequence[Any] = ()

    def _add(self, jaxpr: Any, inputs: Sequence[Any], scope: Any) -> list[Any]:
        # Calls share their jaxpr, so each gets variables of its own.
        own = {var: Variable(var.aval) for var in jaxpr.constvars}
        self.constvars += own.values()
        self.consts += jaxpr.consts
        own |= zip(jaxpr.invars, inputs, strict=True)

        def renamed(variables: Sequence[Any]) -> list[Any]:
            return [var if hasattr(var, "val") else own[var] for var in variables]

        for eqn in jaxpr.eqns:
            given, names = renamed(eqn.invars), eqn.source_info.name_stack
            names = names if scope is None else scope + names
            if _is_plain_call(eqn):
                results = self._add(eqn.params["jaxpr"], given, names)
            else:
                results = [Variable(var.aval) for var in eqn.outvars]
                source = eqn.source_info.replace(name_stack=names)
                self.eqns.append(eqn.replace(invars=given, outvars=results, source_info=source))
            own |= zip(eqn.outvars, results, strict=True)
        return renamed(jaxpr.outvars)


def inlined(jaxpr: Any) -> Inlined:
    """Loops, branches, remats and calls that name a sharding stay as they are."""
    result = Inlined(jaxpr.invars)
    result.outvars = result._add(jaxpr, jaxpr.invars, None)
    return result


def _is_plain_call(eqn: Any) -> bool:
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(each, jax.sharding.Sharding) for each in shardings)
