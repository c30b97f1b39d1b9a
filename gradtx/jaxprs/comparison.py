"""Comparing a function's traces at two batch sizes, to find each array's example axis.

An axis counts examples if its length is proportional to the batch size. The traces need not have
the same equations: a node with no twin in the smaller trace just cannot run on a microbatch. A twin
is only ever a resized copy of the whole batch's node, so a wrong match cannot change a result.
"""

import dataclasses
import difflib
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from gradtx.jaxprs.graph import Block, Graph, Marked, Node, Scan, Value

# The parameters that hold lengths, and so may grow with the batch.
_LENGTHS = ("shape", "new_sizes", "start_indices", "limit_indices", "slice_sizes", "sizes", "reps")
# These say where an array is, and not what it holds.
_PLACEMENTS = ("sharding", "out_sharding", "context_mesh", "dst_sharding", "concrete_mesh")


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Numbers of examples.

    Attributes:
        whole: In the larger trace.
        sample: In the smaller trace.
        part: In one microbatch.
        run: How many adjacent examples go to the same microbatch.
        is_final: False if `whole` only stands in for a batch size that is not known yet.
    """

    whole: int
    sample: int
    part: int
    run: int
    is_final: bool = True


def _aligned(first: Sequence[Node], second: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """The nodes that correspond, as the lines of two versions of a text do."""
    a, b = ([_signature(node) for node in nodes] for nodes in (first, second))
    runs = [(0, 0, len(a))] if a == b else difflib.SequenceMatcher(None, a, b).get_matching_blocks()
    for i, j, length in runs:
        yield from zip(first[i : i + length], second[j : j + length], strict=True)


def _signature(node: Node) -> Hashable:
    arrays = (*node.inputs, *node.outputs)
    return (
        node.name,
        len(node.inputs),
        *((len(x.shape), getattr(x.aval, "dtype", 0)) for x in arrays),
    )


class Comparison:
    """Two graphs of one function, matched up.

    Attributes:
        twins: For each node of the whole batch's graph, that of the smaller one, if there is one.
        axes: The example axis of each array that has exactly one.
        is_identical: Whether the graphs have the same nodes, which read the same arrays.
    """

    def __init__(self, whole: Graph, sample: Graph, sizes: Sizes) -> None:
        self.graph, self.sample, self.sizes = whole, sample, sizes
        self.twins: dict[Node, Node] = {}
        self.values: dict[Value, Value] = {}
        self.axes: dict[Value, int] = {}
        self._fitting: set[Value] = set()
        self.is_identical = len(whole.outputs) == len(sample.outputs)
        self._match_values(whole.inputs, sample.inputs)
        self._match_nodes(whole.body, sample.body)
        self._match_values(whole.outputs, sample.outputs)

    def _match_values(self, values: Sequence[Value], twins: Sequence[Value]) -> bool:
        """Whether the twins have the shapes that any earlier matches gave these arrays."""
        agree = len(values) == len(twins)
        for value, twin in zip(values, twins, strict=False):
            known = self.values.setdefault(value, twin)
            self.is_identical &= known is twin
            agree &= known.shape == twin.shape
            if known is twin and len(value.shape) == len(twin.shape):
                lengths = list(zip(value.shape, twin.shape, strict=True))
                growing = [axis for axis, (m, n) in enumerate(lengths) if m != n]
                if len(growing) == 1 and self._are_proportional(*lengths[growing[0]]):
                    self.axes[value] = growing[0]
                if not growing or value in self.axes:
                    self._fitting.add(value)
        return agree

    def _match_nodes(self, nodes: Sequence[Node], twins: Sequence[Node]) -> None:
        pairs = list(_aligned(nodes, twins))
        self.is_identical &= len(pairs) == len(nodes) == len(twins)
        for node, twin in pairs:
            agree = self._match_values(node.inputs, twin.inputs)
            if isinstance(node, Scan) and isinstance(twin, Scan):
                agree &= self._match_values(node.carries, twin.carries)
                agree &= self._match_values(node.slices, twin.slices)
                agree &= node.eqn.params["reverse"] == twin.eqn.params["reverse"]
            if isinstance(node, Block) and isinstance(twin, Block) and not isinstance(node, Marked):
                self._match_nodes(node.body, twin.body)
            if isinstance(node, Scan) and isinstance(twin, Scan):
                links = ([x.links[-1] for x in (*s.carries, *s.outputs)] for s in (node, twin))
                self._match_values(*links)
            if self._match_values(node.outputs, twin.outputs) and agree:
                self.twins[node] = twin
            else:
                self.is_identical = False

    def _are_proportional(self, whole: int, sample: int) -> bool:
        return whole * self.sizes.sample == sample * self.sizes.whole

    def fits(self, *values: Value) -> bool:
        """Whether each has one example axis, or else the same shape at any batch size."""
        return self._fitting.issuperset(values)

    def part_length(self, value: Value) -> Fraction:
        """The length of an array's example axis in a microbatch."""
        return Fraction(value.shape[self.axes[value]] * self.sizes.part, self.sizes.whole)

    def part_shape(self, value: Value) -> tuple[int, ...]:
        axis = self.axes.get(value)
        return tuple(
            int(self.part_length(value)) if a == axis else n for a, n in enumerate(value.shape)
        )

    def resized(self, node: Node) -> dict[str, Any] | None:
        """The parameters to change for a microbatch, or None if more than lengths differ."""
        own, others, changed = node.eqn.params, self.twins[node].eqn.params, {}
        for name in own.keys() - set(_PLACEMENTS):
            if _are_equal(own[name], others.get(name)):
                continue
            lengths = list(zip(own[name], others[name], strict=True)) if name in _LENGTHS else []
            if not lengths or not all(m == n or self._are_proportional(m, n) for m, n in lengths):
                return None
            part, whole = self.sizes.part, self.sizes.whole
            changed[name] = tuple(m if m == n else int(m) * part // whole for m, n in lengths)
        return changed

    def is_fixed(self, constant: Value) -> bool:
        """Whether a constant is the same at both batch sizes."""
        twin = self.values.get(constant)
        return twin is not None and _are_equal(constant.constant, twin.constant)

    def count_per_example(self, constant: Value) -> float | None:
        """The factor of a number that is proportional to the batch size, as a mean's divisor is."""
        twin = self.values.get(constant)
        if twin is None or constant.shape or not all(map(_is_number, (constant, twin))):
            return None
        whole, own = float(constant.constant) / self.sizes.whole, float(twin.constant)
        is_count = whole and np.isclose(whole, own / self.sizes.sample, rtol=1e-6, atol=0)
        return whole if is_count else None


def _is_number(value: Value) -> bool:
    is_real = any(jnp.issubdtype(value.aval.dtype, kind) for kind in (jnp.integer, jnp.floating))
    return is_real and value.constant is not None and not _is_abstract(value.constant)


def _is_abstract(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) or jnp.issubdtype(
        jax.typeof(array).dtype, jax.dtypes.extended
    )


def _are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Jaxpr | ClosedJaxpr):
        return str(a) == str(b) and _are_equal(getattr(a, "consts", ()), getattr(b, "consts", ()))
    if isinstance(a, tuple | list):
        return isinstance(b, tuple | list) and len(a) == len(b) and all(map(_are_equal, a, b))
    if hasattr(a, "__array__") and hasattr(b, "__array__") and not isinstance(a, type):
        if _is_abstract(a) or _is_abstract(b):
            return False
        a, b = np.asarray(a), np.asarray(b)
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return bool(a == b) or (a != a and b != b)
