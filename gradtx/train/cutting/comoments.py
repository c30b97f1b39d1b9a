"""Finding the sum in a variance or a covariance: that of `(x - mean(x)) * (y - mean(y))`.

It needs the whole batch's means. But those of the parts, and their sizes, give the correction.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradtx.train.cutting.dependence import Dependence
from gradtx.train.cutting.formula import Origins, Turn
from gradtx.tree.programs import traced_shape


class Factor(NamedTuple):
    """The way from the sum back to `x`, and the operation that sums `x` for its mean."""

    turns: tuple[Turn, ...]
    summing: Any


@dataclasses.dataclass(frozen=True)
class ComomentFinder:
    origins: Origins
    read: Callable[[Any], Dependence]

    def factors(self, eqn: Any) -> list[Factor]:
        """Both factors, if `eqn` is such a sum."""
        if eqn.primitive.name != "reduce_sum":
            return []
        var, turns, found = eqn.invars[0], [("reduce_sum", 0)], []
        while _copies(made := self.origins.of(var)):  # jnp.sum widens low precision first
            var, turns = made.invars[0], [*turns, (made.primitive.name, 0)]
        product = self._made_by(var, "square", "mul", "integer_pow")
        if not product or product.params.get("y", 2) != 2:
            return []
        for position in (0, len(product.invars) - 1):
            centred = self.origins.of(self.origins.unplaced(product.invars[position]))
            is_centred = centred and centred.primitive.name == "sub"
            if not (is_centred and traced_shape(centred.invars[0]) == traced_shape(var)):
                return []
            route = *turns, (product.primitive.name, position), ("sub", 0)
            found.append(Factor(route, self._summing(*centred.invars)))
        first, second = (each.summing and set(each.summing.params["axes"]) for each in found)
        return found if first and first == second and first <= set(eqn.params["axes"]) else []

    def _summing(self, x: Any, mean: Any) -> Any:
        division = self._made_by(mean, "div", past_shapes=True)
        summing = division and self._made_by(division.invars[0], "reduce_sum", past_shapes=True)
        if not (summing and self._are_same(summing.invars[0], x)):
            return None
        axes, count = summing.params["axes"], x.aval.size / summing.outvars[0].aval.size
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(traced_shape(x)))
        is_mean = self.read(division.outvars[0]).degree == 0
        is_mean &= self.read(division.invars[1]).number == count
        return summing if is_mean and traced_shape(mean) in (kept, ()) else None

    def _are_same(self, a: Any, b: Any) -> bool:
        """`x[:, 0]`, written twice, is traced twice."""
        first, second = (self._made_by(var, "slice", "squeeze", "reshape") for var in (a, b))
        if (
            first
            and second
            and (first.primitive, first.params) == (second.primitive, second.params)
        ):
            return self._are_same(first.invars[0], second.invars[0])
        return self._original(a) is self._original(b)

    def _original(self, var: Any, past_shapes: bool = False) -> Any:
        shaping = ("broadcast_in_dim", "reshape") if past_shapes else ()
        while made := self.origins.of(var := self.origins.unplaced(var)):
            if not (_copies(made) or made.primitive.name in shaping):
                break
            var = made.invars[0]
        return var

    def _made_by(self, var: Any, *names: str, past_shapes: bool = False) -> Any:
        made = self.origins.of(self._original(var, past_shapes))
        return made if made and made.primitive.name in names else None


def _copies(eqn: Any) -> bool:
    """Whether an operation keeps its input's values, up to rounding."""
    if not eqn or eqn.primitive.name not in ("convert_element_type", "stop_gradient"):
        return False
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    is_complex = jnp.issubdtype(old, jnp.complexfloating)
    return old == new or (jnp.issubdtype(new, jnp.floating) and not is_complex)
