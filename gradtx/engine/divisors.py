"""Which of its moments a rule divides by, read from the rule's trace.

In 8 bits, a value far below its neighbours rounds to 0 or to the least code. A divisor such as
Adam's second moment must not reach 0, or the step explodes. A first moment must, or its weight
never comes to rest. Rules do not say which is which, so this walks back from each denominator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradtx.tree.inlining import inlined
from gradtx.tree.programs import called_by

# For each operation that is unbounded near 0, the position of that operand.
_DENOMINATORS = {"div": 1, "atan2": 1, "rsqrt": 0, "pow": 0, "integer_pow": 0, "log": 0}


def divisors(new_moments: Callable[[dict[str, Any]], Any], old: dict[str, jax.Array]) -> set[str]:
    """The moments whose old or new elements reach a denominator in `new_moments(old)`."""
    jaxpr = inlined(jax.make_jaxpr(new_moments)(old))
    moments = [*zip(sorted(old) * 2, (*jaxpr.invars, *jaxpr.outvars), strict=True)]
    # AdaBelief's divisor is made from its first moment, which does not make that one a divisor.
    ends = {id(var) for _, var in moments}
    reached: set[int] = set()
    for eqn in reversed(jaxpr.eqns):
        reached.update(map(id, _denominators(eqn)))
        if (set(map(id, eqn.outvars)) & reached) - ends and not _sums_neighbours(eqn):
            reached.update(map(id, eqn.invars))
    return {name for name, var in moments if id(var) in reached}


def _denominators(eqn: Any) -> Sequence[Any]:
    if eqn.primitive.name in _DENOMINATORS and eqn.params.get("y", -1) < 0:
        return [eqn.invars[_DENOMINATORS[eqn.primitive.name]]]
    divides = any(_denominators(inner) for body in called_by(eqn) for inner in body.eqns)
    return eqn.invars if divides else ()


def _sums_neighbours(eqn: Any) -> bool:
    """A sum along the last axis, such as a norm, includes each group's largest value."""
    return eqn.primitive.name == "reduce_sum" and eqn.invars[0].aval.ndim - 1 in eqn.params["axes"]
