"""Which outputs of a function are sums or extremes over its examples.

This serves only where the user has asked for the mean of the parts' values, as with
`loss_per_microbatch`. A sum must still be added up there, and not averaged. The two differ in their
*degree*: the power of the batch size with which they grow. A sum over the examples raises the
degree by 1, a mean's divisor has degree 1, and a product adds its factors' degrees.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_key, is_trainable
from gradtx.jaxprs.comparison import Comparison
from gradtx.jaxprs.equations import named_axes, primitives
from gradtx.jaxprs.graph import Node, Scan, Value
from gradtx.jaxprs.positions import is_zero

_SUMS = ("reduce_sum", "dot_general", "scatter-add", "psum", "psum_invariant")
_MAXIMA, _MINIMA = (
    ("reduce_max", "reduce_or", "scatter-max"),
    ("reduce_min", "reduce_and", "scatter-min"),
)
# These only move values, or pick among them.
_MOVING = primitives(
    """all_gather broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather name
    pmax pmin pvary reshape reshard select_n sharding_constraint slice squeeze stack
    stop_gradient transpose"""
)
_RISING = primitives("""add and ceil clamp div exp floor log max min mul or round sqrt sub""")
_OF_SAME_DEGREE = _MOVING | {*_SUMS, *_MAXIMA, *_MINIMA, "add", "add_any", "sub", "neg", "abs"}
_OF_SAME_DEGREE |= {"max", "min", "clamp"}


@dataclasses.dataclass(frozen=True)
class Growth:
    """What is known of an array.

    Attributes:
        degree: The power of the batch size with which it grows.
        has_examples: Whether it still has entries for single examples.
        extreme: 1 for a maximum over the examples, -1 for a minimum, or else 0.
        is_padded: Whether it is a sum over an axis that did not grow, as a padded one may not.
        spans_devices: Whether it already covers the examples of all devices.
    """

    degree: float = 0
    has_examples: bool = False
    extreme: int = 0
    is_padded: bool = False
    spans_devices: bool = False


def joins_of_outputs(comparison: Comparison, axes: Collection[object]) -> list[tuple[str, bool]]:
    """For each output, its kind of `Join`, and whether it covers the devices along `axes`."""
    graph, reader = comparison.graph, _Reader(comparison, axes)
    for node in graph.nodes:
        reader.add(node)

    def kind(value: Value) -> str:
        growth = reader[value]
        if reader.grows(value):
            return "rows"
        if is_key(value.aval) or (value not in reader.varying and not growth.degree):
            return "first"
        if growth.extreme or value.aval.dtype == jnp.bool_:
            return "min" if growth.extreme < 0 else "max"
        is_sum = round(growth.degree, 1) == 1 and not growth.has_examples
        return "sum" if is_sum or not is_trainable(value.aval) else "mean"

    return [(kind(value), reader[value].spans_devices) for value in graph.outputs]


class _Reader:
    def __init__(self, comparison: Comparison, axes: Collection[object]) -> None:
        self._comparison, self._axes = comparison, set(axes)
        self._known: dict[Value, Growth] = {}
        graph = comparison.graph
        own = (node for node in graph.nodes if node.name.startswith(("random_", "axis_index")))
        drawn = (value for node in own for value in node.outputs)
        # What may differ between the parts.
        self.varying = graph.descendants([*filter(self.grows, graph.values), *drawn])

    def grows(self, value: Value) -> bool:
        twin = self._comparison.values.get(value)
        return twin is not None and twin.shape != value.shape

    def __getitem__(self, value: Value) -> Growth:
        if value not in self._known:
            growth = self._of_link(value) if value.links else Growth(self._degree_of(value))
            self._known[value] = dataclasses.replace(
                growth, has_examples=growth.has_examples or self.grows(value)
            )
        return self._known[value]

    def _degree_of(self, constant: Value) -> float:
        twin, sizes = self._comparison.values.get(constant), self._comparison.sizes
        if twin is None or twin.shape != constant.shape or self._comparison.is_fixed(constant):
            return 0
        if not all(hasattr(x.constant, "__float__") for x in (constant, twin)):
            return 0
        whole, sample = (np.abs(np.asarray(x.constant, float)).sum() for x in (constant, twin))
        return math.log(whole / sample, sizes.whole / sizes.sample) if whole and sample else 0

    def _of_link(self, value: Value) -> Growth:
        scan, first = value.node, value.links[0]
        assert isinstance(scan, Scan)
        twin = self._comparison.twins.get(scan)
        is_over_examples = twin and twin.eqn.params["length"] != scan.eqn.params["length"]
        if first not in scan.carries or value in scan.carries:
            return self[first]
        last = first.links[1]
        if not is_over_examples or last.node is None:
            return self[last]
        extreme = {"max": 1, "or": 1, "min": -1, "and": -1}.get(last.node.name, 0)
        return Growth(float(last.is_made_by("add", "scatter-add")), extreme=extreme)

    def add(self, node: Node) -> None:
        name, inputs = node.name, [self[x] for x in node.inputs]
        has_examples = any(each.has_examples for each in inputs)
        is_growing = any(map(self.grows, node.inputs))
        reduces = has_examples and name in (*_SUMS, *_MAXIMA, *_MINIMA)
        reduces &= not any(self.grows(x) or (x.shape and not is_growing) for x in node.outputs)
        growth = Growth(
            degree=self._degree(node, inputs) + (reduces and name in _SUMS),
            has_examples=has_examples and not reduces,
            extreme=(name in _MAXIMA) - (name in _MINIMA) if reduces else self._extreme(node),
            is_padded=(reduces and not is_growing) or any(each.is_padded for each in inputs),
            spans_devices=bool(named_axes(node.eqn) & self._axes and name != "axis_index")
            or (
                (not is_growing or len(inputs) == 1) and any(each.spans_devices for each in inputs)
            ),
        )
        for value in node.outputs:
            grows = growth.has_examples or self.grows(value)
            self._known[value] = dataclasses.replace(growth, has_examples=grows)

    def _degree(self, node: Node, inputs: Sequence[Growth]) -> float:
        degrees = [each.degree for each in inputs]
        if node.name in ("mul", "dot_general", "div"):
            # The length of a padded axis did not grow either, so it looks like any other number.
            is_mean = inputs[0].is_padded and node.inputs[1].constant is not None
            return 0 if is_mean else degrees[0] + (-1 if node.name == "div" else 1) * degrees[1]
        terms = [d for x, d in zip(node.inputs, degrees, strict=True) if not is_zero(x)]
        terms = terms[node.name == "select_n" :][
            : 1 if node.name in ("gather", "dynamic_slice") else None
        ]
        return max(terms, default=0) if node.name in _OF_SAME_DEGREE else 0

    def _extreme(self, node: Node) -> int:
        """An extreme stays one under any function that only rises or only falls."""
        operands = node.inputs[node.name == "select_n" :]
        varying = [x for x in operands if x in self.varying]
        signs = {self[x].extreme for x in varying}
        if len(signs) != 1 or node.name not in _MOVING | _RISING | {"neg", "not"}:
            return 0
        (sign,) = signs
        if len(varying) > 1:
            agrees = {"max": 1, "or": 1, "min": -1, "and": -1}.get(node.name) == sign
            return sign if agrees or node.name in _MOVING else 0
        is_negated = node.name in ("sub", "div") and varying[0] is operands[1]
        if node.name in ("mul", "div"):
            (other,) = (x for x in operands if x is not varying[0])
            if not isinstance(other.constant, float | int | np.generic | np.ndarray):
                return 0
            is_negated ^= bool(np.all(np.less(other.constant, 0)))
        return -sign if is_negated or node.name in ("neg", "not") else sign
