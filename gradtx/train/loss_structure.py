"""How each output of a loss depends on the batch, read from its traces at two batch sizes.

A value whose shape doubles with the batch belongs to single examples. One that is reduced from such
values is a batch statistic. Only certain findings are reported: an unknown operation yields none.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_SUMS = {"reduce_sum", "dot_general", "scatter-add", "scatter_add"}
_EXTREMES = {"reduce_max": "max", "reduce_min": "min", "max": "max", "min": "min"}
_MOVES = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy"}
_CURVED = {"sqrt", "rsqrt", "log", "log1p", "exp", "pow", "integer_pow", "square", "abs", "tanh"}
_COLLECTIVES = ("all_gather", "psum", "ppermute", "all_to_all", "pmax", "pmin")


class Dependence(NamedTuple):
    """What is known of one value.

    Attributes:
        data: The leaves of the batch that it depends on.
        trained: Whether it depends on the parameters.
        degree: It grows like this power of the batch size: 0 for a mean, 1 for a sum.
        statistic: For a batch statistic, "sum", "max" or "min".
        divisors: For each count that it is a mean over, the leaves of the batch that give it.
        curved: How it is not linear in batch statistics. Returning to the examples clears this,
            as in BatchNorm.
        mixed: How one example's part in it depends on other examples.
        gathered: Whether a collective brought it other devices' examples, which was asked for.
    """

    data: frozenset[int] = frozenset()
    trained: bool = False
    degree: int | None = 0
    statistic: str | None = None
    divisors: frozenset[frozenset[int]] = frozenset()
    curved: str | None = None
    mixed: str | None = None
    gathered: bool = False


def dependences(small: Any, large: Any, inputs: Sequence[Dependence]) -> list[Dependence] | None:
    """Those of a jaxpr's outputs, given its twin at twice the batch. None if they differ."""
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
        bodies = [[v for v in e.params.values() if hasattr(v, "eqns")] for e in (eqn, twin)]
        if bodies[0] or "branches" in eqn.params:
            # A loop over the examples hides them, and so does a branch.
            is_plain = len(bodies[0]) == 1 and eqn.params.get("length") == twin.params.get("length")
            found = dependences(bodies[0][0], bodies[1][0], given) if is_plain else None
            if found is None or len(found) != len(eqn.outvars):
                found = [_joined(given)._replace(degree=None)] * len(eqn.outvars)
        else:
            grown = [_growth(*pair) > 1 for pair in zip(eqn.invars, twin.invars, strict=True)]
            outputs = zip(eqn.outvars, map(_growth, eqn.outvars, twin.outvars), strict=True)
            found = [_result(eqn, given, grown, *output) for output in outputs]
        known |= zip(eqn.outvars, found, strict=True)
    return list(map(read, small.outvars, large.outvars))


def _growth(var: Any, twin: Any) -> float:
    sizes = [math.prod(getattr(each.aval, "shape", ())) for each in (var, twin)]
    return sizes[1] / max(sizes[0], 1)


def _first(values: Iterable[str | None]) -> str | None:
    return next(filter(None, values), None)


def _joined(given: Sequence[Dependence]) -> Dependence:
    return Dependence(
        data=frozenset().union(*(each.data for each in given)),
        trained=any(each.trained for each in given),
        mixed=_first(each.mixed for each in given),
        gathered=any(each.gathered for each in given),
    )


def _degree(name: str, given: Sequence[Dependence]) -> int | None:
    degrees: list[Any] = [each.degree for each in given]
    if None in degrees or (name in _CURVED and any(degrees)):
        return None
    if name in ("mul", "dot_general", "div"):
        return degrees[0] - degrees[1] if name == "div" else sum(degrees)
    # Constants, such as an epsilon or a penalty on the weights, leave the degree alone.
    terms = given[1:] if name == "select_n" else given
    found: set[Any] = {each.degree for each in terms if each.data or each.degree} or {0}
    return max(found) if len(found) == 1 or name in ("add", "sub") else None


def _result(
    eqn: Any, given: list[Dependence], grown: list[bool], out: Any, growth: float
) -> Dependence:
    name, dtype = eqn.primitive.name, getattr(out.aval, "dtype", bool)
    value = _joined(given)._replace(degree=0 if dtype == np.bool_ else _degree(name, given))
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
        return value._replace(mixed=value.mixed or _mixing(eqn, given, grown, value, growth))
    if any(grown):
        if name in _SUMS:
            degree = None if value.degree is None else value.degree + 1
            return value._replace(statistic="sum", degree=degree)
        if name in _EXTREMES:
            curved = "takes a maximum or minimum over the batch" if value.trained else None
            return value._replace(statistic=_EXTREMES[name], curved=curved)
        return value._replace(degree=None)
    statistics = {each.statistic for each in given if each.statistic}
    if not statistics:
        return value
    is_kept = len(statistics) == 1 and (name in _MOVES or _EXTREMES.get(name) in statistics)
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
    if (name in ("mul", "dot_general") and all(trained)) or (name == "div" and trained[1]):
        return "multiplies or divides batch statistics, as a balance or Dice loss does"
    return f"takes the {name} of a batch statistic" if name in _CURVED and trained[0] else None


def _mixing(
    eqn: Any, given: list[Dependence], grown: list[bool], value: Dependence, growth: float
) -> str | None:
    if growth >= 4 and value.trained and value.data and not value.gathered:
        is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
        return "compares examples with each other, as a contrastive loss does" if is_float else None
    if eqn.primitive.name == "gather" and grown[0] and eqn.invars[0].aval.ndim == 1:
        table, indices = given
        if table.data and indices.data and not (value.trained or table.data & indices.data):
            return "looks values up in a leaf of the batch, which belongs in loss_args"
    return None
