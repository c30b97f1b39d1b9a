"""What one operation does to batch statistics.

A value whose shape grows with the batch belongs to single examples. One that is reduced from such
values is a batch statistic, and a mean is linear in those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting.dependence import Dependence, Doubt, first_of, inherited, is_float

# Operations that only move their inputs' elements about, or name them.
MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "unstack", "tile"}
MOVES |= {"concatenate", "stack", "select_n", "convert_element_type", "reduce_precision", "copy"}
MOVES |= {"stop_gradient", "name", "sharding_constraint", "reshard", "stage", "real"}
LINEAR = MOVES | {"add", "add_any", "sub", "neg", "mul", "div", "pad", "rev", "cumsum", "gather"}
_SUMS = {"reduce_sum", "dot_general", "scatter-add"}
EXTREMES = dict.fromkeys(("max", "reduce_max", "pmax", "reduce_or", "or", "scatter-max"), "max")
EXTREMES |= dict.fromkeys(("min", "reduce_min", "pmin", "reduce_and", "and", "scatter-min"), "min")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "abs": 1, "sign": 0}
_CURVED = {*_POWERS, "integer_pow", "pow", "log", "log1p", "exp", "expm1", "tanh", "logistic"}
_CUT_OFF = {"max", "min", "clamp", "lt", "le", "gt", "ge", "reduce_max", "reduce_min"}
_RISING = {"sqrt", "log", "exp", "add", "sub", "mul", "div", "gt", "ge", "gather"}
_RISING |= {"log1p", "tanh", "logistic", "ceil", "floor", "round", "max", "min", "clamp"}
_FALLING = {"neg", "not", "lt", "le"}
EXTREME = "takes a maximum or minimum over the batch"
_BY_SIZE: frozenset[int] = frozenset()


def result_of(
    eqn: Any, given: Sequence[Dependence], grown: Sequence[bool], out: Any, grows: bool
) -> Dependence:
    """That of an output, which `grows` with the batch or not, from inputs that are `grown`."""
    name, dtype = eqn.primitive.name, getattr(out.aval, "dtype", np.dtype(bool))
    if name in ("eq", "ne", "is_finite") and given[0].statistic and given[0].smooth:
        return Dependence()  # a guard against NaN
    kept = [each for each in given if not (grows and each.statistic)]
    value = inherited(given)
    value = value._replace(
        # Where a value is NaN depends on the data, as in nanmean.
        trained=value.trained and not (name == "ne" and eqn.invars[0] is eqn.invars[1]),
        smooth=value.smooth and is_float(out) and name != "stop_gradient",
        degree=0 if dtype == np.bool_ else _degree(eqn, given),
        divisors=_divisors(eqn, given, grows, kept),
        curved=first_of(each.curved for each in kept),
        is_total=name != "div" and {x.is_total for x in given if x.data or x.shared} == {True},
    )
    if name == "div" and _is_short(*given):
        value = value.doubting(Doubt.SHORT)
    has_devices = any(each.is_scaled_up and not each.data for each in given)
    if has_devices and name in ("mul", "convert_element_type"):
        value = value._replace(is_scaled_up=True, doubts=value.doubts - {Doubt.SHORT})
    if _is_layer(eqn, given):
        value = value._replace(doubts=value.doubts - {Doubt.FED_BACK})
    if grows:
        return _of_examples(eqn, given, value)
    if is_float(out) and dtype.itemsize < 4 and (any(grown) or any(x.statistic for x in given)):
        value = value._replace(rounded=True)
    return _reduced(name, given, value) if any(grown) else _of_statistics(eqn, given, value)


def branched(value: Dependence, index: Dependence) -> Dependence:
    """A value that a statistic chose is in doubt, unless that guards a division by a count."""
    is_chosen = value.trained and index.statistic and index.data
    return (
        value.doubting(Doubt.BRANCHED) if is_chosen and index.data not in value.divisors else value
    )


def _is_short(part: Dependence, count: Dependence) -> bool:
    is_own = part.data and not (part.is_total or part.is_scaled_up)
    return bool(is_own and count.is_total and not count.trained)


def _is_layer(eqn: Any, given: Sequence[Dependence]) -> bool:
    """Whether examples meet an array of weights. What was normalised before that is a BatchNorm."""
    pairs = zip(given, eqn.invars, strict=True)
    has_weights = any(x.trained and not x.data and var.aval.size > 1 for x, var in pairs)
    return has_weights and not any(each.statistic for each in given)


def _of_examples(eqn: Any, given: Sequence[Dependence], value: Dependence) -> Dependence:
    name = eqn.primitive.name
    for position, (each, var) in enumerate(zip(given, eqn.invars, strict=True)):
        if not (each.statistic and each.data):
            continue
        is_divisor = (name, position) == ("div", 1) or (name, each.degree) == ("mul", -1)
        if not is_float(var):
            value = value.doubting(Doubt.ROUTED)
        elif is_divisor and each.statistic == "sum" and not each.trained:
            value = value._replace(divisors=value.divisors | _counts(each, var))
        else:
            is_mean = each.statistic in ("sum", "other") and name in ("sub", "div", "mul")
            value = value._replace(normalised=value.normalised or is_mean).doubting(Doubt.FED_BACK)
    return value


def _reduced(name: str, given: Sequence[Dependence], value: Dependence) -> Dependence:
    """A value of one size, from values that grow."""
    if name in _SUMS:
        degree = None if value.degree is None else value.degree + 1
        return value._replace(statistic="sum", degree=degree)
    if name == "scatter" and given[0].number == 0 and (given[2].number or 0) > 0:
        name = "scatter-max"  # it marks the classes that occur
    if name in EXTREMES:
        return value._replace(statistic=EXTREMES[name], curved=EXTREME if value.trained else None)
    if name in ("slice", "split") and given[0].owners is not None:
        return value  # a remainder, perhaps. Its owners show whether the rest joins it again
    value = value._replace(degree=None)
    return value.doubting(Doubt.PADDED) if name in ("pad", "concatenate") else value


def _of_statistics(eqn: Any, given: Sequence[Dependence], value: Dependence) -> Dependence:
    name = eqn.primitive.name
    if name in ("stack", "concatenate"):
        value = _stacked(given, value, eqn.outvars[0].aval.size == len(given))
    if name == "select_n":
        value, given = branched(value, given[0]), given[1:]
    statistics = {each.statistic for each in given if each.statistic}
    if not statistics:
        return value
    is_known = any(name in names for names in (LINEAR, _SUMS, _CURVED, _CUT_OFF))
    if not is_known and value.smooth and not name.startswith(("dynamic_", "psum", "all_")):
        value = value._replace(degree=None)
    is_sum = statistics == {"sum"} and name not in _CURVED
    statistic = "sum" if is_sum else _extreme(eqn, given) or "other"
    return value._replace(statistic=statistic, curved=value.curved or _curving(name, given))


def _stacked(given: Sequence[Dependence], value: Dependence, of_scalars: bool) -> Dependence:
    """Unlike statistics, such as a sum and its count, cannot be told apart again."""
    varying = [each for each in given if each.data]
    if len({(each.statistic, each.degree) for each in varying}) > 1:
        return value._replace(degree=None).doubting(Doubt.STACKED)
    is_unlike = len({each.trained for each in varying}) > 1 and (of_scalars or varying[0].statistic)
    return value.doubting(Doubt.STACKED) if is_unlike else value


def _extreme(eqn: Any, given: Sequence[Dependence]) -> str | None:
    """A monotonic function of a maximum is a maximum or a minimum."""
    name, kinds = eqn.primitive.name, [each.statistic for each in given if each.data]
    if set(kinds) not in ({"max"}, {"min"}):
        return None
    if name in MOVES or EXTREMES.get(name) == kinds[0]:
        return kinds[0]
    if len(kinds) > 1 or name not in _RISING | _FALLING:
        return None
    if name in ("mul", "div") and not (given[1].number or (name == "mul" and given[0].number)):
        return None  # the sign is not known
    is_second = not given[0].data and name in ("sub", "gt", "ge", "lt", "le")
    is_negated = name in ("mul", "div") and any((each.number or 0) < 0 for each in given)
    falls = (name in _FALLING) ^ is_second ^ is_negated
    return "max" if (kinds[0] == "max") ^ falls else "min"


def _degree(eqn: Any, given: Sequence[Dependence]) -> float | None:
    name = eqn.primitive.name
    degrees: list[Any] = [each.degree for each in given]
    if None in degrees:
        return None
    if name in _POWERS or name == "integer_pow":
        return degrees[0] * eqn.params.get("y", _POWERS.get(name))
    if name in _CURVED and any(degrees):
        return None
    if name in ("mul", "dot_general", "div"):
        return degrees[0] - degrees[1] if name == "div" else sum(degrees)
    # Constants, such as an epsilon or a penalty on the weights, leave the degree alone.
    index = 0 if name == "select_n" else 1 if name.startswith(("gather", "scatter")) else None
    terms = [each for position, each in enumerate(given) if position != index]
    found: set[Any] = {each.degree for each in terms if each.data or each.degree} or {0}
    return max(found, key=abs) if len(found) == 1 or name in ("add", "sub") else None


def _counts(count: Dependence, var: Any) -> set[frozenset[int]]:
    """An array of counts is more than one."""
    return {count.data} if var.aval.size == 1 else {count.data, _BY_SIZE}


def _divisors(
    eqn: Any, given: Sequence[Dependence], grows: bool, kept: Sequence[Dependence]
) -> frozenset[frozenset[int]]:
    """The counts that the inputs are means over, and the one that this operation divides by."""
    name, found = eqn.primitive.name, frozenset().union(*(each.divisors for each in kept))
    if name in ("add", "sub") and len({x.divisors for x in kept if x.data and x.trained}) > 1:
        return found | {_BY_SIZE} if len(found) == 1 else found
    if name not in ("div", "mul") or not any(each.trained for each in given):
        return found
    for position, (each, var) in enumerate(zip(given, eqn.invars, strict=True)):
        if each.trained or (name, position) == ("div", 0):
            continue
        if (
            name == "div"
            and each.statistic
            and each.data
            and (each.statistic == "sum" or not grows)
        ):
            # In a ratio of two means, the number of examples cancels.
            return found - {_BY_SIZE} | _counts(each, var)
        if each.data and all(x.statistic for x in given):
            # A mean times its count is a sum again.
            return found ^ {each.data} if each.degree == 1 else found | {each.data}
        if each.degree == (1 if name == "div" else -1):
            count = each.data if each.statistic else _BY_SIZE
            return found | {count} if count or not any(found) else found
    return found


def _curving(name: str, given: Sequence[Dependence]) -> str | None:
    trained = [bool(each.statistic and each.trained) for each in given]
    is_ratio = name == "div" and trained[1] and Doubt.STACKED not in given[1].doubts
    if (name in ("mul", "dot_general") and all(trained)) or is_ratio:
        return "multiplies or divides batch statistics, as a balance or Dice loss does"
    if name in ("add", "sub"):
        has_penalty = any(each.trained and not (each.data or each.shared) for each in given)
        if has_penalty and any(each.statistic and each.degree == 1 for each in given):
            return "adds a penalty to a sum before it divides"
        if any(trained) and any(each.statistic == "other" for each in given):
            return "adds a statistic of the data that is no mean"
    if name in _CUT_OFF and any(trained):
        return "clips or compares a batch statistic, as a VAE's free bits do"
    return f"takes the {name} of a batch statistic" if name in _CURVED and any(trained) else None
