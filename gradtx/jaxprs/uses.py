"""What each weight's axes mean, read from how a traced loss uses it.

Each leaf starts with a `View`, which follows it through all that involves no data: casts, reshapes,
LoRA's sums, weight normalisation. Where a view meets the data, that is a use:

    x @ w                              a matrix, whose summed axes are its inputs
    w[ids], one_hot(ids) @ w, x + w    an embedding, if `w` has more than features
    x * w, or anything else            a vector

A matrix whose result reaches no later layer is a head. A product's result keeps a view of the
matrix's outputs for a few more steps, to see whether it is split into parts.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.equations import PRODUCTS, Program, primitives
from gradtx.jaxprs.graph import Graph, Node, Scan, Value, reachable
from gradtx.jaxprs.opaque import KERNELS
from gradtx.jaxprs.opened import OpenGraph
from gradtx.jaxprs.views import View, moved
from gradtx.tree.axes import Axes, Kind, Role

_LAYOUTS = primitives(
    """broadcast_in_dim convert_element_type copy name pvary reshape reshard sharding_constraint
    squeeze transpose"""
)
# A product's result may pass these, as with a bias or LoRA's sum, and still be split "at once".
_BEFORE_A_SPLIT = _LAYOUTS | {"add", "mul", "div"}


@dataclasses.dataclass(frozen=True)
class _Use:
    kind: Literal["product", "lookup", "vector"]
    view: View
    result: Value
    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()
    tokens: int = 0


class Operand(NamedTuple):
    """A product's dimensions in one operand. `places` has its dimension for those of the result."""

    value: Value
    summed: Sequence[int]
    batched: Sequence[int]
    places: dict[int, int]


class Product(NamedTuple):
    """A node that multiplies data by a weight or looks up its rows, with its view of the weight."""

    node: Node
    view: View
    weight: Operand
    data: Operand


def products_in(graph: Graph, weights: Iterable[int], batch: Iterable[int]) -> list[Product]:
    """Where the inputs at the positions `weights` meet the data, outside any opaque node."""
    return _Reader(graph, weights, batch).products


def roles_of(program: Program, weights: Iterable[int], batch: Iterable[int]) -> dict[int, Role]:
    """The roles of the inputs at the positions `weights`, but for those that it cannot read."""
    reader = _Reader(OpenGraph(program), weights, batch)
    return {leaf: reader.role(leaf) for leaf in sorted(reader.uses)}


class _Reader:
    def __init__(self, graph: Graph, leaves: Iterable[int], batch: Iterable[int]) -> None:
        self.products: list[Product] = []
        self.uses: dict[int, list[_Use]] = collections.defaultdict(list)
        self._weights = weights = {leaf: graph.inputs[leaf] for leaf in leaves}
        self._data = graph.descendants(graph.inputs[index] for index in batch)
        self._trained = graph.descendants(weights.values())
        self._views = {value: [View.of(leaf, value.shape)] for leaf, value in weights.items()}
        self._results: dict[Value, list[View]] = {}
        self._users: dict[Value, list[Node]] = collections.defaultdict(list)
        self._parts: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._into_layers: list[Value] = []
        for node in graph.nodes:
            for value in node.inputs:
                self._users[value].append(node)
        for value in graph.values:
            if value.links:
                self._follow_link(value)
            elif value.node and value is value.node.outputs[0]:
                self._read(value.node)
        for value, views in itertools.chain(self._views.items(), self._results.items()):
            self._find_parts(value, views)
        self._before_layers = reachable(
            self._into_layers, lambda value: (x for x in value.sources if is_trainable(x.aval))
        )

    def _follow_link(self, value: Value) -> None:
        scan, views = value.node, self._views.get(value.links[0], [])
        if isinstance(scan, Scan) and value in scan.slices:
            places = {index: index + 1 for index in range(len(value.shape))}
            self._views[value] = [
                view.one_of({0: scan}).placed(places, value.shape) for view in views
            ]
        elif value not in self._data and value.shape == value.links[0].shape:
            self._views[value] = views

    def _views_of(self, node: Node, index: int, among: Mapping[Value, list[View]]) -> list[View]:
        """Inside a `shard_map`, only the equation has the shape that it sees."""
        views = among.get(node.inputs[index], [])
        return [view.fitted(node.eqn.invars[index].aval.shape) for view in views]  # type: ignore[attr-defined]

    def _read(self, node: Node) -> None:
        if node.name in PRODUCTS:
            return self._product(node)
        is_by_data = node.name == "dynamic_slice" and not self._data.isdisjoint(node.inputs[1:])
        if (node.name == "gather" or is_by_data) and self._views.get(node.inputs[0]):
            return self._lookup(node)
        indices = range(len(node.inputs))
        views = [view for index in indices for view in self._views_of(node, index, self._views)]
        data = [
            i
            for i in indices
            if node.inputs[i] in self._data and not self._views.get(node.inputs[i])
        ]
        if not data:
            for value in node.outputs if views else ():
                found = (moved(node, view, value) for view in views)
                self._views[value] = list(dict.fromkeys(filter(None, found)))
            return None
        results = [view for index in data for view in self._views_of(node, index, self._results)]
        for view in views if not node.name.startswith(KERNELS) else ():
            self._elementwise(node, view, results)
        if node.name in _BEFORE_A_SPLIT:
            # An array with several users, such as the residual stream, is no one layer's result.
            own = [i for i in data if len(self._users[node.inputs[i]]) == 1]
            kept = views + [view for i in own for view in self._views_of(node, i, self._results)]
            found = (moved(node, view, node.outputs[0]) for view in kept)
            self._results[node.outputs[0]] = list(filter(None, found))
        return None

    def _elementwise(self, node: Node, view: View, results: Sequence[View]) -> None:
        """A bias runs along the features of the layer before it. A table runs along more."""
        features = {index for each in results for index in each.long}
        is_added = node.name in ("add", "concatenate") and not view.inner
        if is_added and len(view.long) > 1 and not features.issuperset(view.long):
            rows, columns = view.axes(view.long[:-1]), view.axes(view.long[-1:])
            self.uses[view.leaf].append(_Use("lookup", view, node.outputs[0], rows, columns))
            return
        # The bias of an expert has the axis of the experts too.
        routed = [i for each in results for i in each.long if each.axes([i]) <= each.experts]
        experts = view.experts | view.axes(set(routed) & set(view.long))
        self.uses[view.leaf].append(_Use("vector", view._replace(experts=experts), node.outputs[0]))

    def _lookup(self, node: Node) -> None:
        (table, *indices), (result,), gone = node.inputs, node.outputs, set[int]()
        indexed: Sequence[int] = range(len(table.shape))
        offsets = indexed
        if is_gather := node.name == "gather":
            numbers = node.eqn.params["dimension_numbers"]
            gone = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
            indexed, offsets = numbers.start_index_map, numbers.offset_dims
        # `table[i]` for one token at a time has an index for every axis, also for whole ones.
        sizes = node.eqn.params["slice_sizes"]
        indexed = [i for i in indexed if i in gone or sizes[i] < table.shape[i]]
        rows = math.prod(indices[0].shape[:-1])
        for view in self._views_of(node, 0, self._views):
            kept = [index for index in range(len(view.dimensions)) if index not in gone]
            places = dict(zip(offsets, kept, strict=True))
            picked = view.axes(indexed)
            if len(indices[0].shape) == 1 and indices[0] not in self._data:  # one layer
                own = view.one_of(dict.fromkeys(gone)).placed(places, result.shape)
                self._views.setdefault(result, []).append(own)
                continue
            places = {new: old for new, old in places.items() if old not in indexed}
            own = view.placed(places, result.shape)
            self._add("lookup", view, result, picked, view.axes(kept) - picked, rows)
            self._results.setdefault(result, []).append(own)
            is_one_row = len(indexed) == 1 and sizes[indexed[0]] == 1 and gone <= {*indexed}
            if is_gather and is_one_row and indices[0] in self._data:
                operands = Operand(table, indexed, (), places), Operand(indices[0], (), (), {})
                self.products.append(Product(node, view, *operands))
            if len(own.long) > 1:  # each token may be picking an expert's matrix
                self._views.setdefault(result, []).append(
                    own._replace(experts=own.experts | picked)
                )

    def _product(self, node: Node) -> None:
        operands, result = _operands(node), node.outputs[0]
        views = [self._views_of(node, index, self._views) for index in (0, 1)]
        whole = [
            [view for view in own if _is_matrix(view, operand)]
            for own, operand in zip(views, operands, strict=True)
        ]
        if all(any(len(view.long) > 1 for view in own) for own in whole):  # as LoRA's factors are
            self._views[result] = [
                view._replace(inner=view.inner | view.axes(operand.summed)).placed(
                    operand.places, result.shape
                )
                for own, operand in zip(whole, operands, strict=True)
                for view in own
            ]
            return
        for index, (own, other) in enumerate((operands, operands[::-1])):
            is_weight = whole[index] or own.value not in self._data
            if is_weight and own.summed and sum(size > 1 for size in own.value.shape) > 1:
                self._into_layers += [other.value] * (not _is_one_hot(other.value))
            for view in views[index]:
                if view in whole[index] and not any(
                    len(x.long) > len(view.long) for x in whole[1 - index]
                ):
                    self._multiply(node, view, own, other)
                else:
                    self.uses[view.leaf].append(_Use("vector", view, result))

    def _multiply(self, node: Node, view: View, own: Operand, other: Operand) -> None:
        result, summed = node.outputs[0], view.axes(own.summed)
        free = view.axes(set(own.places.values()) - set(own.batched)) - summed
        view = view._replace(experts=(view.experts | view.axes(own.batched)) - summed - free)
        sizes = [[x.value.shape[index] for index in x.summed] for x in (own, other)]
        rows = math.prod(other.value.shape) // max(math.prod(sizes[1]), 1)
        if node.name == "conv_general_dilated":
            rows = math.prod(result.shape) // max(result.shape[next(iter(own.places))], 1)
        rows //= max(math.prod(own.value.shape[index] for index in own.batched), 1)
        kind: Literal["product", "lookup"] = "lookup" if _is_one_hot(other.value) else "product"
        self._add(kind, view, result, summed, free, rows)
        if other.value in self._data:
            self.products.append(Product(node, view, own, other))
        self._results.setdefault(result, []).append(view.placed(own.places, result.shape))

    def _add(
        self,
        kind: Literal["product", "lookup"],
        view: View,
        result: Value,
        inputs: frozenset[int],
        outputs: frozenset[int],
        rows: int,
    ) -> None:
        shape = self._weights[view.leaf].shape
        calls = math.prod(result.stacked_shape[: len(result.scans)])
        tokens = rows * max(calls // max(math.prod(shape[axis] for axis in view.layers), 1), 1)
        if not inputs:  # the second factor of a product of weights, which takes the first's result
            kind, inputs = "product", view.inner
        elif not outputs and view.inner:  # the first factor, which is never the head
            outputs, result = view.inner, self._weights[view.leaf]
        self.uses[view.leaf].append(_Use(kind, view, result, inputs, outputs, tokens))

    def _find_parts(self, value: Value, views: Sequence[View]) -> None:
        if not views or not (cut := _cut(value, self._users.get(value, []))):
            return
        dimension, sizes, pieces = cut
        # A rotary embedding splits a result too, but only to multiply both halves by constants.
        if all(map(self._is_only_scaled, pieces)):
            return
        for view in views:
            first = next((x for x in view.dimensions[dimension] if x.size > 1), None)
            if first is None or first.axis is None:
                continue
            within = value.shape[dimension] // first.size
            parts = tuple(size // within * first.step for size in sizes)
            if sum(parts) == self._weights[view.leaf].shape[first.axis] and all(parts):
                self._parts.setdefault(view.leaf, (first.axis, parts))

    def _is_only_scaled(self, value: Value) -> bool:
        return all(
            self._is_only_scaled(node.outputs[0])
            if node.name in _LAYOUTS
            else node.name == "mul" and not self._trained.issuperset(node.inputs)
            for node in self._users.get(value, [])
        )

    def role(self, leaf: int) -> Role:
        uses, shape = self.uses[leaf], self._weights[leaf].shape
        matrices = [use for use in uses if use.inputs and use.outputs]
        # Spectral normalisation multiplies a weight by vectors that are no data.
        matrices = [x for x in matrices if x.result in self._data or x.kind == "lookup"] or matrices
        products = [use for use in matrices if use.kind == "product"]
        tables = [
            use
            for use in matrices
            if use.kind == "lookup" and not any(use.inputs <= x.view.experts for x in products)
        ]
        use = (tables or products or uses)[0]
        experts = use.view.experts - use.inputs
        layers = use.view.layers - use.inputs - use.outputs - experts
        stack = Axes(layers=sorted(layers), experts=sorted(experts))
        if not matrices:
            return Role(stack | Axes(kind="vector"), 0)
        kind: Kind = "tied" if products else "embedding"
        if not tables:
            kind = "matrix" if any(self._feeds_layer(x) for x in products) else "head"
        fused, parts = self._parts.get(leaf, (-1, ()))
        # A reshape does not show to which side an axis of length 1 belongs.
        own = {axis for axis in use.outputs if shape[axis] > 1} or use.outputs
        outputs = sorted(own, key=lambda axis: (axis != fused, axis))
        inputs = sorted(set(range(len(shape))) - own - layers - experts)
        parts = parts if fused in outputs and kind == "matrix" else ()
        axes = stack | Axes(inputs=inputs, outputs=outputs, parts=parts, kind=kind)
        return Role(axes, sum(each.tokens for each in products or tables))

    def _feeds_layer(self, use: _Use) -> bool:
        return use.result in self._before_layers or use.result is self._weights[use.view.leaf]


def _operands(node: Node) -> tuple[Operand, Operand]:
    left, right = node.inputs[:2]
    numbers: Any = node.eqn.params.get("dimension_numbers")
    if node.name == "conv_general_dilated":
        (outputs, *inputs), features = numbers.rhs_spec, numbers.out_spec[1]
        return Operand(left, (), (), {}), Operand(right, inputs, (), {features: outputs})
    groups = ()
    if node.name == "ragged_dot_general":
        ragged = node.eqn.params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    operands, start = [], len(numbers[1][0])
    for value, summed, batched, grouped in zip((left, right), *numbers, ((), groups), strict=True):
        free = [i for i in range(len(value.shape)) if i not in (*summed, *batched, *grouped)]
        places = dict(enumerate(batched)) | dict(enumerate(free, start))
        operands.append(Operand(value, summed, (*batched, *grouped), places))
        start += len(free)
    return operands[0], operands[1]


def _is_matrix(view: View, operand: Operand) -> bool:
    """Whether the operand is this weight, and not just scaled by it or made of copies of it."""
    own = set(range(len(view.dimensions))) - set(operand.batched)
    return bool(operand.summed) and (bool(view.inner) or not view.repeats_along(own))


def _is_one_hot(value: Value) -> bool:
    def origin(value: Value) -> Value:
        return origin(value.sources[0]) if value.is_made_by(*_LAYOUTS) else value

    test = origin(value)
    return test.is_made_by("eq") and any(origin(x).is_made_by("iota") for x in test.sources)


def _cut(value: Value, users: Sequence[Node]) -> tuple[int, Sequence[int], list[Value]] | None:
    """If these nodes only cut an array into pieces: the dimension, their sizes, and the pieces."""
    if len(users) == 1 and users[0].name in ("split", "unstack"):
        (node,) = users
        return (
            node.eqn.params["axis"],
            node.eqn.params.get("sizes") or [1] * len(node.outputs),
            node.outputs,
        )
    if len(users) < 2 or any(node.name != "slice" for node in users):
        return None
    pieces = [node.outputs[0] for node in users]
    changed = {i for x in pieces for i, size in enumerate(x.shape) if size != value.shape[i]}
    if len(changed) != 1:
        return None
    (axis,) = changed
    spans = sorted({(x.eqn.params["start_indices"][axis], x.outputs[0].shape[axis]) for x in users})
    starts, sizes = zip(*spans, strict=True)
    return (
        (axis, sizes, pieces)
        if starts == tuple(itertools.accumulate(sizes[:-1], initial=0))
        else None
    )
