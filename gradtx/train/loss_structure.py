"""How each output of a loss depends on the batch, read from its traces at two batch sizes.

A value whose shape doubles with the batch belongs to single examples. One that is reduced from such
values is a batch statistic. Only certain findings are reported: an unknown operation yields none.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradtx.train.example_order import Operand, Order, mixing, order_of
from gradtx.tree.programs import accumulation, called_by, carried_inputs

_SUMS = {"reduce_sum", "dot_general", "scatter-add", "scatter_add"}
_EXTREMES = {
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "min",
    "max": "max",
    "min": "min",
}
_MOVES = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy"}
_RISING = {"concatenate", "stack", "sqrt", "log", "exp", "mul", "div", "add"}
_CURVED = {"sqrt", "rsqrt", "log", "log1p", "exp", "pow", "integer_pow", "square", "abs", "tanh"}
_ARITHMETIC = {"sub", "div", "mul"}
_EXTREME = "takes a maximum or minimum over the batch"
_COLLECTIVES = ("all_gather", "psum", "ppermute", "all_to_all", "pmax", "pmin")


class Dependence(NamedTuple):
    """What is known of one value.

    Attributes:
        data: The leaves of the batch that it depends on.
        trained: Whether it depends on the parameters.
        smooth: Whether a gradient reaches it, as none does through an integer such as an argmax.
        degree: It grows like this power of the batch size: 0 for a mean, 1 for a sum.
        statistic: For a batch statistic, "sum", "max" or "min".
        divisors: For each count that it is a mean over, the leaves of the batch that give it.
        curved: How it is not linear in batch statistics. Returning to the examples clears this,
            as in BatchNorm.
        mixed: How one example's part in it depends on other examples.
        order: Which examples it holds.
        normalised: Whether a trained batch statistic returned to the examples.
        rounded: Whether a batch statistic in it was rounded to low precision.
        gathered: Whether a collective brought it other devices' examples, which was asked for.
    """

    data: frozenset[int] = frozenset()
    trained: bool = False
    smooth: bool = False
    degree: int | None = 0
    statistic: str | None = None
    divisors: frozenset[frozenset[int]] = frozenset()
    curved: str | None = None
    mixed: str | None = None
    order: Order = Order()
    normalised: bool = False
    rounded: bool = False
    gathered: bool = False


def dependences(
    small: Any, large: Any, inputs: Sequence[Dependence], n: int
) -> list[Dependence] | None:
    """Those of a jaxpr's outputs, at `n` examples, given its twin at `2n`. None if they differ."""
    small, large = (getattr(jaxpr, "jaxpr", jaxpr) for jaxpr in (small, large))
    outlines = [[(e.primitive, len(e.invars)) for e in jaxpr.eqns] for jaxpr in (small, large)]
    if outlines[0] != outlines[1] or len(small.invars) != len(inputs):
        return None
    known = dict(zip(small.invars, inputs, strict=True))

    def read(var: Any, twin: Any) -> Dependence:
        if not hasattr(var, "val"):
            return known.get(var, Dependence())
        if not hasattr(twin, "val") or np.array_equal(var.val, twin.val, equal_nan=True):
            return Dependence()
        ratios = (power for power in (1, -1) if np.allclose(twin.val, float(var.val) * 2.0**power))
        return Dependence(degree=next(ratios, None))

    for eqn, twin in zip(small.eqns, large.eqns, strict=True):
        given = list(map(read, eqn.invars, twin.invars))
        bodies = [_bodies(each) for each in (eqn, twin)]
        if bodies[0]:
            found = _through(eqn, twin, given, list(zip(*bodies, strict=True)), n)
        else:
            grown = [_growth(*pair) > 1 for pair in zip(eqn.invars, twin.invars, strict=True)]
            outputs = zip(eqn.outvars, map(_growth, eqn.outvars, twin.outvars), strict=True)
            found = [_result(eqn, given, grown, *output) for output in outputs]
            if operands := _operands(eqn, twin, given):
                cause = mixing(eqn, operands, n)
                for index, pair in enumerate(zip(eqn.outvars, twin.outvars, strict=True)):
                    order = order_of(eqn, operands, n, index, _growth(*pair) > 1)
                    found[index] = found[index]._replace(
                        mixed=found[index].mixed or cause, order=order
                    )
        known |= zip(eqn.outvars, found, strict=True)
    return list(map(read, small.outvars, large.outvars))


def _operands(eqn: Any, twin: Any, given: list[Dependence]) -> list[Operand]:
    """The inputs that depend on this device's examples."""
    return [
        Operand(i, x.order, a.aval.shape, b.aval.shape, _is_float(a), x.trained, x.smooth)
        for i, (x, a, b) in enumerate(zip(given, eqn.invars, twin.invars, strict=True))
        if x.data and not x.gathered and hasattr(a.aval, "shape")
    ]


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)


def _bodies(eqn: Any) -> list[Any]:
    """The functions that an operation calls. A scatter's is only how it combines."""
    return [] if eqn.primitive.name.startswith("scatter") else called_by(eqn)


def _through(
    eqn: Any, twin: Any, given: list[Dependence], bodies: list[Any], n: int
) -> list[Dependence]:
    """The outputs of a call, a loop or a branch."""
    unknown, is_branch = _joined(given)._replace(degree=None), "branches" in eqn.params
    pairs = bodies if is_branch or len(bodies) == 1 else []
    found: list[Any] = [dependences(small, large, given[is_branch:], n) for small, large in pairs]
    if not found or any(each is None or len(each) != len(eqn.outvars) for each in found):
        return [unknown] * len(eqn.outvars)
    if eqn.params.get("length") != twin.params.get("length"):
        return _over_examples(eqn, pairs[0], found[0], unknown, n)
    results = []
    for choices in zip(*found, strict=True):
        varying = [each for each in choices if each.data or each.trained] or choices
        results.append(varying[0] if len(set(varying)) == 1 else unknown)
    return results


def _over_examples(
    scan: Any, bodies: Any, first: list[Dependence], unknown: Dependence, n: int
) -> list[Dependence]:
    """The outputs of a scan over examples or chunks of them, from those of its `first` round."""
    small, large = bodies
    carried, results = carried_inputs(scan), list(first)
    # Each input stands in for a leaf of the batch, to see which outputs it reaches.
    marks = [Dependence(frozenset([index])) for index in range(len(scan.invars))]
    reach = [each.data for each in dependences(small, large, marks, n) or ()]
    learnt = {
        index
        for index, new, var in zip(carried, first, scan.outvars, strict=False)
        if new.data and _is_float(var) and (new.smooth or not new.trained)
    }
    for output, index in enumerate(carried):
        value, how = first[output], accumulation(small, [index], output)
        if not how or value.degree is None or reach[output] & learnt - {index}:
            results[output] = unknown
        else:
            degree, is_extreme = value.degree + (how == "sum"), how != "sum" and value.trained
            curved = _EXTREME if is_extreme else value.curved
            results[output] = value._replace(
                statistic=how, degree=degree, curved=curved, order=Order()
            )
    # With more examples to a round it may be a pipeline, whose stages keep them apart.
    for output in range(len(carried), len(first)) if scan.params["length"] == n else ():
        if reach[output] & learnt:
            cause = "carries a value from one example to the next in a loop"
            results[output] = first[output]._replace(mixed=cause)
    return results


def _growth(var: Any, twin: Any) -> float:
    sizes = [math.prod(getattr(each.aval, "shape", ())) for each in (var, twin)]
    return sizes[1] / max(sizes[0], 1)


def _first(values: Iterable[str | None]) -> str | None:
    return next(filter(None, values), None)


def _joined(given: Sequence[Dependence]) -> Dependence:
    return Dependence(
        data=frozenset().union(*(each.data for each in given)),
        trained=any(each.trained for each in given),
        smooth=any(each.smooth for each in given),
        mixed=_first(each.mixed for each in given),
        normalised=any(each.normalised for each in given),
        rounded=any(each.rounded for each in given),
        gathered=any(each.gathered for each in given),
    )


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


def _result(
    eqn: Any, given: list[Dependence], grown: list[bool], out: Any, growth: float
) -> Dependence:
    name, dtype = eqn.primitive.name, getattr(out.aval, "dtype", bool)
    is_small = all(var.aval.size == 1 for var in eqn.invars if hasattr(var.aval, "size"))
    value = _joined(given)._replace(
        degree=0 if dtype == np.bool_ else _degree(name, given, is_small)
    )
    is_float = _is_float(out)
    value = value._replace(smooth=value.smooth and is_float and name != "stop_gradient")
    if name == "dynamic_slice" and grown[0]:  # a loop's `x[i]`
        return given[0]
    if name.startswith(_COLLECTIVES):
        return value._replace(degree=None, gathered=True)
    kept = [each for each in given if growth <= 1 or not each.statistic]
    value = value._replace(
        divisors=frozenset().union(*(each.divisors for each in kept), _divisors(name, given)),
        curved=_first(each.curved for each in kept),
    )
    if name == "div" and given[0].trained and _is_count(given[1]):
        value = value._replace(divisors=frozenset([given[1].data]))
    if growth > 1:
        if any(
            each.statistic == "sum" and each.trained and is_float and name in _ARITHMETIC
            for each in given
        ):
            value = value._replace(normalised=True)
        return value._replace(mixed=value.mixed or _mixing(eqn, given, grown, value, growth))
    if is_float and dtype.itemsize < 4 and (any(grown) or any(each.statistic for each in given)):  # type: ignore[union-attr]
        value = value._replace(rounded=True)
    if any(grown):
        if name in _SUMS:
            degree = None if value.degree is None else value.degree + 1
            return value._replace(statistic="sum", degree=degree)
        if name in _EXTREMES:
            curved = _EXTREME if value.trained else None
            return value._replace(statistic=_EXTREMES[name], curved=curved)
        return value._replace(degree=None)
    statistics = {each.statistic for each in given if each.statistic}
    if not statistics:
        return value
    # Scaled or shifted by a constant, a maximum is still one.
    is_rising = (
        name in _RISING
        and given[0].statistic
        and not any(np.any(getattr(v, "val", 0) < 0) for v in eqn.invars)
    )
    is_rising = is_rising and (
        name in ("concatenate", "stack") or not any(each.data for each in given[1:])
    )
    is_kept = len(statistics) == 1 and (
        name in _MOVES or _EXTREMES.get(name) in statistics or is_rising
    )
    statistic = statistics.pop() if is_kept else "sum"
    return value._replace(statistic=statistic, curved=value.curved or _curving(name, given))


def _is_count(value: Dependence) -> bool:
    return bool(value.statistic and value.data and not value.trained)


def _divisors(name: str, given: Sequence[Dependence]) -> list[frozenset[int]]:
    """The count that this operation divides a trained value by, if it does."""
    if name not in ("div", "mul") or not any(each.trained for each in given):
        return []
    factors, degree = (given[1:], 1) if name == "div" else (given, -1)
    return [each.data for each in factors if not each.trained and each.degree == degree]


def _curving(name: str, given: Sequence[Dependence]) -> str | None:
    trained = [bool(each.statistic and each.trained) for each in given]
    is_ratio = name == "div" and trained[1] and given[1].degree is not None
    if (name in ("mul", "dot_general") and all(trained)) or is_ratio:
        return "multiplies or divides batch statistics, as a balance or Dice loss does"
    has_penalty = name in ("add", "sub") and any(each.trained and not each.data for each in given)
    if has_penalty and any(each.statistic and each.degree == 1 for each in given):
        return "adds a penalty to a sum before it divides"
    return f"takes the {name} of a batch statistic" if name in _CURVED and trained[0] else None


def _mixing(
    eqn: Any, given: list[Dependence], grown: list[bool], value: Dependence, growth: float
) -> str | None:
    if growth >= 4 and value.trained and value.data and not value.gathered:
        is_float = _is_float(eqn.outvars[0])
        return "compares examples with each other, as a contrastive loss does" if is_float else None
    if eqn.primitive.name == "gather" and grown[0] and eqn.invars[0].aval.ndim == 1:
        table, indices = given
        if table.data and indices.data and not (value.trained or table.data & indices.data):
            return "looks values up in a leaf of the batch, which belongs in loss_args"
    return None
