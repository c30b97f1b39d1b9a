"""Which of its moments a rule divides by, read from the rule's trace.

In 8 bits, a value far below its neighbours rounds to 0 or to the least code. A divisor such as
Adam's second moment must not reach 0, or the step explodes. A first moment must, or its weight
never comes to rest. Rules do not say which is which, so this walks back from each denominator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradtx.jaxprs.equations import with_nested
from gradtx.jaxprs.graph import Node, Value, reachable
from gradtx.jaxprs.interpreter import traced

# For each operation that is unbounded near 0, the position of that operand.
_DENOMINATORS = {"div": 1, "atan2": 1, "rsqrt": 0, "pow": 0, "integer_pow": 0, "log": 0}


def divisors(new_moments: Callable[[dict[str, Any]], Any], old: dict[str, jax.Array]) -> set[str]:
    """The moments whose old or new elements reach a denominator in `new_moments(old)`."""
    graph, _ = traced(new_moments, old)
    moments = [*zip(sorted(old) * 2, (*graph.inputs, *graph.outputs), strict=True)]
    # AdaBelief's divisor is made from its first moment, which does not make that one a divisor.
    ends = {value for _, value in moments}

    def sources(value: Value) -> Sequence[Value]:
        return () if value in ends or _sums_neighbours(value) else value.sources

    reached = reachable((x for node in graph.nodes for x in _denominators(node)), sources)
    return {name for name, value in moments if value in reached}


def _divides(eqn: Any) -> bool:
    return eqn.primitive.name in _DENOMINATORS and eqn.params.get("y", -1) < 0


def _denominators(node: Node) -> Sequence[Value]:
    if _divides(node.eqn):
        return [node.inputs[_DENOMINATORS[node.name]]]
    return node.inputs if any(map(_divides, with_nested(node.eqn))) else ()


def _sums_neighbours(value: Value) -> bool:
    """A sum along the last axis, such as a norm, includes each group's largest value."""
    node = value.node
    return (
        node is not None
        and node.name == "reduce_sum"
        and len(node.inputs[0].shape) - 1 in node.eqn.params["axes"]
    )
