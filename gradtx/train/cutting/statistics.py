"""What one operation does to batch statistics.

A value whose shape grows with the batch belongs to single examples. One that is reduced from such
values is a batch statistic, and a mean is linear in those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting.dependence import Dependence, Doubt, first_of, inherited, is_float

_SUMS = {"reduce_sum", "dot_general", "scatter-add", "scatter_add"}
_EXTREMES = {"reduce_max": "max", "reduce_or": "max", "max": "max"}
_EXTREMES |= {"reduce_min": "min", "reduce_and": "min", "min": "min"}
_MOVES = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy"}
_RISING = {"concatenate", "stack", "sqrt", "log", "exp", "mul", "div", "add"}
_CURVED = {"sqrt", "rsqrt", "cbrt", "log", "log1p", "log2", "exp", "exp2", "expm1", "pow", "abs"}
_CURVED |= {"integer_pow", "square", "tanh", "logistic", "erf", "sin", "cos", "reduce_prod"}
_CURVED |= {"cholesky", "eigh", "lu", "svd"}
_CUT_OFF = {"max", "min", "clamp", "sign", "lt", "le", "gt", "ge"}
_CUT_OFF |= {"reduce_max", "reduce_min", "sort", "top_k"}
_ARITHMETIC = {"sub", "div", "mul"}
EXTREME = "takes a maximum or minimum over the batch"


def result_of(
    eqn: Any, given: Sequence[Dependence], grown: Sequence[bool], out: Any, grows: bool
) -> Dependence:
    """That of an output, which `grows` with the batch or not, from inputs that are `grown`."""
    name, dtype = eqn.primitive.name, getattr(out.aval, "dtype", np.dtype(bool))
    is_small = all(var.aval.size == 1 for var in eqn.invars if hasattr(var.aval, "size"))
    kept = [each for each in given if not (grows and each.statistic)]
    value = inherited(given)
    value = value._replace(
        smooth=value.smooth and is_float(out) and name != "stop_gradient",
        degree=0 if dtype == np.bool_ else _degree(name, given, is_small),
        divisors=_divisors(name, given, kept),
        curved=first_of(each.curved for each in kept),
    )
    if name == "ne" and eqn.invars[0] is eqn.invars[1]:  # NaN comes from the data, as in nanmean
        value = value._replace(trained=False)
    if _is_layer(eqn, given):
        value = value._replace(doubts=value.doubts - {Doubt.FED_BACK})
    if grows and name == "slice" and not grown[0] and not value.data:  # a table's first rows
        return value.doubting(Doubt.BY_PLACE)
    if grows:
        return _of_examples(eqn, given, value)
    if is_float(out) and dtype.itemsize < 4 and (any(grown) or any(x.statistic for x in given)):
        value = value._replace(rounded=True)
    if not any(grown):
        return _of_statistics(eqn, given, value)
    if name in _SUMS:
        degree = None if value.degree is None else value.degree + 1
        return value._replace(statistic="sum", degree=degree)
    if name in _EXTREMES:
        return value._replace(statistic=_EXTREMES[name], curved=EXTREME if value.trained else None)
    if name in ("slice", "split") and given[0].owners is not None:
        return value  # a remainder, perhaps. Its owners show whether the rest joins it again
    value = value._replace(degree=None)
    return value.doubting(Doubt.PADDED) if name in ("pad", "concatenate") else value


def _is_layer(eqn: Any, given: Sequence[Dependence]) -> bool:
    """Whether examples meet an array of weights. What was normalised before that is a BatchNorm."""
    pairs = zip(given, eqn.invars, strict=True)
    has_weights = any(x.trained and not x.data and var.aval.size > 1 for x, var in pairs)
    return has_weights and not any(each.statistic for each in given)


def _of_examples(eqn: Any, given: Sequence[Dependence], value: Dependence) -> Dependence:
    name = eqn.primitive.name
    for position, (each, var) in enumerate(zip(given, eqn.invars, strict=True)):
        if not (each.statistic and each.data and is_float(var)):
            continue
        if each.statistic == "sum" and each.trained and name in _ARITHMETIC:
            value = value._replace(normalised=True)
        is_divisor = (name, position) == ("div", 1) or (name, each.degree) == ("mul", -1)
        if is_divisor and each.statistic == "sum" and not each.trained:
            value = value._replace(divisors=value.divisors | {each.data})
        else:
            value = value.doubting(Doubt.FED_BACK)
    return value


def _of_statistics(eqn: Any, given: Sequence[Dependence], value: Dependence) -> Dependence:
    name, statistics = eqn.primitive.name, {each.statistic for each in given if each.statistic}
    if not statistics:
        return value
    # Scaled or shifted by a constant, a maximum is still one.
    is_rising = (
        name in _RISING
        and given[0].statistic
        and not any(np.any(getattr(var, "val", 0) < 0) for var in eqn.invars)
        and (name in ("concatenate", "stack") or not any(each.data for each in given[1:]))
    )
    is_kept = name in _MOVES or _EXTREMES.get(name) in statistics or is_rising
    if is_kept and statistics in ({"max"}, {"min"}):
        (statistic,) = statistics
    elif not value.trained and (name in _CURVED or statistics != {"sum"}):
        statistic = "other"  # and so no count
    else:
        statistic = "sum"
    return value._replace(statistic=statistic, curved=value.curved or _curving(name, given))


def _degree(name: str, given: Sequence[Dependence], is_small: bool) -> int | None:
    degrees: list[Any] = [each.degree for each in given]
    if None in degrees or (name in _CURVED and any(degrees)):
        return None
    kinds = {each.trained for each in given if each.data}
    if name in ("stack", "concatenate") and is_small and len(kinds) > 1:
        return None  # a sum beside its count, which cannot be told apart again
    if name in ("mul", "dot_general", "div"):
        return degrees[0] - degrees[1] if name == "div" else sum(degrees)
    # Constants, such as an epsilon or a penalty on the weights, leave the degree alone.
    terms = given[1:] if name == "select_n" else given
    found: set[Any] = {each.degree for each in terms if each.data or each.degree} or {0}
    return max(found, key=abs) if len(found) == 1 or name in ("add", "sub") else None


def _divisors(
    name: str, given: Sequence[Dependence], kept: Sequence[Dependence]
) -> frozenset[frozenset[int]]:
    """The counts that the inputs are means over, and the one that this operation divides by."""
    found = frozenset().union(*(each.divisors for each in kept))
    if name in ("add", "sub") and len({x.divisors for x in kept if x.data and x.trained}) > 1:
        return found | {frozenset()} if len(found) == 1 else found
    if name not in ("div", "mul") or not any(each.trained for each in given):
        return found
    factors, degree = (given[1:], 1) if name == "div" else (given, -1)
    counts = {x.data for x in factors if x.statistic and x.data and not x.trained}
    is_ratio = name == "div" and (given[1].statistic == "sum" or len(kept) == len(given))
    if counts and (is_ratio or all(each.statistic for each in given)):
        # In a ratio of two means, the number of examples cancels.
        return found - ({frozenset()} if name == "div" else set()) | counts
    sizes = {each.data for each in factors if not each.trained and each.degree == degree}
    return found | (sizes - {frozenset()} if any(found) else sizes)


def _curving(name: str, given: Sequence[Dependence]) -> str | None:
    trained = [bool(each.statistic and each.trained) for each in given]
    is_ratio = name == "div" and trained[1] and given[1].degree is not None
    if (name in ("mul", "dot_general") and all(trained)) or is_ratio:
        return "multiplies or divides batch statistics, as a balance or Dice loss does"
    has_penalty = name in ("add", "sub") and any(each.trained and not each.data for each in given)
    if has_penalty and any(each.statistic and each.degree == 1 for each in given):
        return "adds a penalty to a sum before it divides"
    if name in ("add", "sub") and any(trained) and any(x.statistic == "other" for x in given):
        return "adds a statistic of the data that is no mean"
    if name in _CUT_OFF and any(trained):
        return "clips or compares a batch statistic, as a VAE's free bits do"
    return f"takes the {name} of a batch statistic" if name in _CURVED and any(trained) else None
