"""Finding the sum in a variance or a covariance: that of `(x - mean(x)) * (y - mean(y))`.

It needs the whole batch's means. But those of the parts, and their sizes, give the correction.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from gradtx.train.cutting.formula import Origins, Turn
from gradtx.tree.programs import traced_shape

_COPYING = ("convert_element_type", "stop_gradient")
_SHAPING = (*_COPYING, "broadcast_in_dim", "reshape")


class Factor(NamedTuple):
    """The way from the sum back to `x`, and the sum of `x` that its mean was made from."""

    turns: tuple[Turn, ...]
    total: Any


def factors_of(eqn: Any, origins: Origins, number_of: Callable[[Any], Any]) -> list[Factor]:
    """Both factors, if `eqn` is such a sum. `number_of` gives a variable's value, if known."""

    def behind(var: Any, names: Collection[str]) -> Any:
        while (made := origins.of(var := origins.unplaced(var))) and made.primitive.name in names:
            var = made.invars[0]
        return var

    def made_by(var: Any, *names: str, past: Collection[str] = ()) -> Any:
        made = origins.of(behind(var, past))
        return made if made and made.primitive.name in names else None

    def are_same(a: Any, b: Any) -> bool:
        """`x[:, 0]`, written twice, is traced twice."""
        first, second = (
            made_by(var, "slice", "squeeze", "reshape", past=_COPYING) for var in (a, b)
        )
        if (
            first
            and second
            and (first.primitive, first.params) == (second.primitive, second.params)
        ):
            return are_same(first.invars[0], second.invars[0])
        return behind(a, _COPYING) is behind(b, _COPYING)

    def total_of(x: Any, mean: Any) -> Any:
        division = made_by(mean, "div", past=_SHAPING)
        summed = division and made_by(division.invars[0], "reduce_sum", past=_SHAPING)
        if not summed or not are_same(summed.invars[0], x):
            return None
        axes, (total,) = eqn.params["axes"], summed.outvars
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(traced_shape(x)))
        is_aligned = summed.params["axes"] == axes and traced_shape(mean) in (kept, ())
        is_mean = number_of(division.invars[1]) == x.aval.size / total.aval.size
        return total if is_aligned and is_mean else None

    name, found = eqn.primitive.name, []
    product = name == "reduce_sum" and made_by(
        eqn.invars[0], "square", "mul", "integer_pow", past=_COPYING
    )
    if not product or product.params.get("y", 2) != 2:
        return []
    casts, var = list[Turn](), eqn.invars[0]
    while (made := made_by(var, *_COPYING)) is not None:  # jnp.sum widens low precision first
        casts, var = [*casts, (made.primitive.name, 0)], made.invars[0]
    for position in (0, len(product.invars) - 1):
        centred = made_by(product.invars[position], "sub")
        is_whole = centred and traced_shape(centred.invars[0]) == traced_shape(var)
        if not is_whole or (total := total_of(*centred.invars)) is None:
            return []
        turns = (name, 0), *casts, (product.primitive.name, position), ("sub", 0)
        found.append(Factor(turns, total))
    return found
