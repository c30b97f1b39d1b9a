"""Whether an operation on batch statistics leaves their parts to combine as before."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting.dependence import Dependence, is_float
from gradtx.train.cutting.statistics import EXTREMES, LINEAR, MOVES

_LINEAR = LINEAR | {"reduce_sum", "dot_general", "scatter-add", "scatter"}
_LINEAR |= {"dynamic_slice", "dynamic_update_slice", "psum", "psum_invariant"}


def with_linearity(
    eqn: Any, given: Sequence[Dependence], result: Dependence, grows: bool, n: int
) -> Dependence:
    """`result`, of a trace of `n` examples, with its `derived`, `number` and `elements`."""
    is_move = eqn.primitive.name in MOVES and len(given) == 1
    return result._replace(
        derived=not grows and (any(x.derived for x in given) or _derives(eqn, given, result)),
        number=given[0].number if is_move else None,
        elements=_elements(eqn, given, n),
    )


def _derives(eqn: Any, given: Sequence[Dependence], result: Dependence) -> bool:
    name, indices = eqn.primitive.name, _indices(eqn)
    if not any(each.statistic for each in given):
        if result.data:  # a start that is added to would count once for each part
            return name == "scatter-add" and result.statistic == "sum" and given[0].number != 0
        if name not in ("add", "sub"):
            return any(each.degree != 0 for each in given) and name not in MOVES | {"mul", "div"}
        return _are_unlike(given)
    varying = [position for position, each in enumerate(given) if each.data or each.statistic]
    if any(each.owners is not None for each in given):
        return False
    if set(varying) & set(indices):
        return True
    if result.statistic in ("max", "min"):
        return name not in MOVES and EXTREMES.get(name) != result.statistic
    if name not in _LINEAR or any(given[i].statistic not in ("sum", None) for i in varying):
        return True
    if name in ("mul", "dot_general"):
        return len(varying) > 1
    if name == "div":
        return varying != [0] or not is_float(eqn.outvars[0])
    if name == "convert_element_type" and not is_float(eqn.outvars[0]):
        return is_float(eqn.invars[0]) or eqn.outvars[0].aval.dtype == np.bool_
    return _are_unlike([each for position, each in enumerate(given) if position not in indices])


def _are_unlike(terms: Sequence[Dependence]) -> bool:
    return len({each.degree for each in terms if each.number != 0}) > 1


def _indices(eqn: Any) -> Sequence[int]:
    """The positions of the inputs that choose elements."""
    name = eqn.primitive.name
    if name.startswith("dynamic_"):
        return range(1 + (name == "dynamic_update_slice"), len(eqn.invars))
    return [0] if name == "select_n" else [1] if name.startswith(("gather", "scatter")) else []


def _elements(eqn: Any, given: Sequence[Dependence], n: int) -> float | None:
    name, found = eqn.primitive.name, {x.elements for x in given if x.data or x.statistic} or {1}
    elements = found.pop() if len(found) == 1 else None
    if elements is None or name not in ("mul", "div"):
        return elements
    value, factor = given if name == "div" or given[1].number else given[::-1]
    if not (factor.number and factor.degree is not None and (factor.degree or value.statistic)):
        return elements
    return elements * abs(factor.number / n**factor.degree) ** (1 if name == "div" else -1)
