"""Following a weight's axes through reshapes, transposes, slices and broadcasts.

A `View` says which axes of a leaf make up each dimension of an array. After a kernel of shape
(8, 4, 2) is reshaped to (8, 8), its second dimension has two factors: axis 1 and then axis 2.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradtx.jaxprs.graph import Node, Scan, Value


class Factor(NamedTuple):
    """A part of a dimension.

    Attributes:
        axis: The leaf's axis that it runs along, or None if the leaf does not vary along it.
        step: How far along that axis one step goes, or 0 if that is not known. A flip negates it.
    """

    axis: int | None
    size: int
    step: int = 0


type Dimension = tuple[Factor, ...]
# Which entry of a dimension is taken: a fixed one, each in turn by a scan, or None if not known.
type Pick = int | Scan | None


class View(NamedTuple):
    """An array that is made of one leaf, or that is the result of a product with it.

    Attributes:
        picks: The dimensions of which the array has one entry, as in a scan, and which entry.
        experts: The leaf's axes along which the data picks an entry.
        inner: Those that a product with another weight has summed, as LoRA's rank is.
    """

    leaf: int
    dimensions: tuple[Dimension, ...]
    picks: tuple[tuple[Dimension, Pick], ...] = ()
    experts: frozenset[int] = frozenset()
    inner: frozenset[int] = frozenset()

    @classmethod
    def of(cls, leaf: int, shape: Sequence[int]) -> "View":
        return cls(leaf, tuple((Factor(axis, size, 1),) for axis, size in enumerate(shape)))

    def axes(self, dimensions: Iterable[int]) -> frozenset[int]:
        """The leaf's axes in these dimensions."""
        factors = (factor for index in dimensions for factor in self.dimensions[index])
        return frozenset(factor.axis for factor in factors if factor.axis is not None)

    @property
    def layers(self) -> frozenset[int]:
        """The leaf's axes of which the array has one entry."""
        return frozenset(x.axis for own, _ in self.picks for x in own if x.axis is not None)

    @property
    def long(self) -> list[int]:
        """The dimensions along which the leaf varies."""
        return [
            index
            for index, factors in enumerate(self.dimensions)
            if any(factor.axis is not None and factor.size > 1 for factor in factors)
        ]

    def repeats_along(self, dimensions: Iterable[int]) -> bool:
        factors = (factor for index in dimensions for factor in self.dimensions[index])
        return any(factor.axis is None and factor.size > 1 for factor in factors)

    def placed(self, places: dict[int, int], shape: Sequence[int]) -> "View":
        """In an array of this shape, whose dimension `i` is this view's dimension `places[i]`."""
        own = (self.dimensions[places[i]] if i in places else () for i in range(len(shape)))
        return self._replace(dimensions=tuple(map(_resized, own, shape)))

    def fitted(self, shape: Sequence[int]) -> "View":
        """After a broadcast, a padding or any other change of lengths."""
        if [math.prod([x.size for x in own]) for own in self.dimensions] == list(shape):
            return self
        return self.placed({i: i for i in range(len(self.dimensions))}, shape)

    def one_of(self, picks: Mapping[int, Pick]) -> "View":
        """With one entry taken along these dimensions, whose axes therefore count layers."""
        kept = tuple(() if i in picks else own for i, own in enumerate(self.dimensions))
        picked = tuple((self.dimensions[index], pick) for index, pick in picks.items())
        return self._replace(dimensions=kept, picks=self.picks + picked)


def _resized(factors: Dimension, size: int) -> Dimension:
    if (own := math.prod(factor.size for factor in factors)) == size:
        return factors
    if own == 1:
        return (*factors, Factor(None, size))
    first, *others = (factor for factor in factors if factor.size > 1)
    return (Factor(first.axis, size), *(Factor(factor.axis, 1) for factor in others))


def _reshaped(view: View, shape: Sequence[int]) -> View:
    waiting, dimensions = [factor for own in view.dimensions for factor in own], []
    for size in shape:
        taken: list[Factor] = []
        while waiting and (size > 1 or (not taken and waiting[0].size == 1)):
            axis, length, step = waiting.pop(0)
            used = math.gcd(length, size) if size % length == 0 or length % size == 0 else size
            taken.append(Factor(axis, used, step * (length // used) * (length % used == 0)))
            waiting[:0] = [Factor(axis, -(-length // used), step)] * (used < length)
            size //= used
        dimensions.append(tuple(taken))
    return view._replace(dimensions=tuple(dimensions)).fitted(shape)


def moved(node: Node, view: View, result: Value) -> View | None:
    """The view of one of a node's results, or None if the node's layout is not known."""
    params, rank, shape = node.eqn.params, len(view.dimensions), result.shape
    match node.name:
        case "reshape" if params["dimensions"] is None:
            return _reshaped(view, shape)
        case "transpose":
            return view.placed(dict(enumerate(params["permutation"])), shape)
        case "broadcast_in_dim":
            return view.placed(
                {new: old for old, new in enumerate(params["broadcast_dimensions"])}, shape
            )
        case "stack":
            return view.placed({old + (old >= params["axis"]): old for old in range(rank)}, shape)
        case "squeeze" | "unstack":
            gone = params["dimensions"] if node.name == "squeeze" else [params["axis"]]
            kept = [index for index in range(rank) if index not in gone]
            picks = {index: node.outputs.index(result) for index in gone if index in view.long}
            return view.one_of(picks).placed(dict(enumerate(kept)), shape)
        case "slice" | "dynamic_slice":
            starts = params.get("start_indices") or dict.fromkeys(range(rank))
            return view.one_of({i: starts[i] for i in view.long if shape[i] == 1}).fitted(shape)
        case "rev":
            return view._replace(
                dimensions=tuple(
                    tuple(x._replace(step=-x.step) for x in own)
                    if i in params["dimensions"]
                    else own
                    for i, own in enumerate(view.dimensions)
                )
            )
    return view.fitted(shape) if rank in (0, len(shape)) else None
