"""Whether an operation on batch statistics leaves their parts to combine as before."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting.dependence import Dependence, is_float
from gradtx.train.cutting.statistics import LINEAR

_LINEAR = LINEAR | {"reduce_sum", "dot_general", "scatter-add", "scatter"}
_LINEAR |= {"dynamic_slice", "dynamic_update_slice", "psum", "psum_invariant"}


def is_derived(
    eqn: Any, given: Sequence[Dependence], result: Dependence, grows: bool, in_loop: bool
) -> bool:
    """For `Dependence.derived`. In a loop, a constant may stand for what the loop carries."""
    if grows or any(each.derived for each in given):
        return not grows
    varying = [position for position, each in enumerate(given) if each.data or each.statistic]
    if not any(each.statistic for each in given) or any(x.owners is not None for x in given):
        return False
    name, indices = eqn.primitive.name, _indices(eqn)
    if set(varying) & set(indices):
        return True
    constants = {i: var for i, var in enumerate(eqn.invars) if i not in (*varying, *indices)}
    if result.statistic in ("max", "min"):  # a variable's sign is not known
        return name in ("mul", "div") and not all(hasattr(var, "val") for var in constants.values())
    if name not in _LINEAR or any(given[i].statistic not in ("sum", None) for i in varying):
        return True
    if name in ("mul", "dot_general"):
        return len(varying) > 1
    if name == "div":
        return varying != [0] or not is_float(eqn.outvars[0])
    if name == "convert_element_type" and not is_float(eqn.outvars[0]):
        return is_float(eqn.invars[0]) or eqn.outvars[0].aval.dtype == np.bool_
    degrees = {given[i].degree for i in varying}
    if not in_loop:  # a constant that is added to a sum would count once for each part
        degrees |= {given[i].degree for i, x in constants.items() if np.any(getattr(x, "val", 1))}
    return len(degrees) > 1


def _indices(eqn: Any) -> Sequence[int]:
    """The positions of the inputs that choose elements."""
    name = eqn.primitive.name
    if name.startswith("dynamic_"):
        return range(1 + (name == "dynamic_update_slice"), len(eqn.invars))
    return [0] if name == "select_n" else [1] if name.startswith(("gather", "scatter")) else []
