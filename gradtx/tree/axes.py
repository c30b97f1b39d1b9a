"""What one leaf's axes mean."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gradtx.base import checks

type Kind = Literal["matrix", "embedding", "head", "tied", "vector"]
_KINDS = get_args(Kind.__value__)
_GROUPS = ("layers", "experts", "inputs", "outputs")


@dataclasses.dataclass(frozen=True)
class Axes:
    """What a leaf's axes mean. Say only what gradtx cannot find: `find_axes` shows the rest.

    The first four take an axis or several, which may count from the end. Given only `inputs` or
    only `outputs`, the other is all the remaining axes. Given both, the rest count layers.

    Attributes:
        layers: The axes that count scanned layers. Each layer is treated by itself.
        experts: Those that count experts. They are treated like layers, but may be sharded.
        inputs: Those that a matrix sums over, with a convolution's window.
        outputs: Those of its result.
        parts: For a fused matrix, such as QKV, the sizes of its parts along the first output
            axis, or the number of equal parts. Each part is treated by itself.
        kind: Matrix optimizers leave a "vector" to Adam, whatever its rank.
            `large_batch_optimizer` also has rules for an "embedding", the output "head", and an
            embedding that is "tied" to serve as both.
    """

    layers: Any = ()
    experts: Any = ()
    inputs: Any = ()
    outputs: Any = ()
    parts: Any = ()
    kind: Kind | None = None

    def __post_init__(self) -> None:
        for name in (*_GROUPS, "parts"):
            if (given := getattr(self, name)).__class__ is tuple and not given:
                continue  # most are empty, and a large model has thousands
            numbers = tuple(given) if isinstance(given, Sequence | np.ndarray) else (given,)
            if not all(isinstance(n, int | np.integer) and type(n) is not bool for n in numbers):
                raise TypeError(f"Axes: {name} must be one or more integers, not {given!r}.")
            object.__setattr__(self, name, tuple(map(operator.index, numbers)))
        if min(self.parts, default=1) < 1 or self.kind not in (None, *_KINDS):
            with checks.blaming("Axes"):
                checks.require(min(self.parts, default=1) > 0, "parts must be above 0.")
                checks.one_of("kind", self.kind, _KINDS)

    def __repr__(self) -> str:
        return f"Axes({', '.join(f'{name}={value!r}' for name, value in self._said().items())})"

    def _said(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def __or__(self, other: "Axes") -> "Axes":
        """This, with `other` filling in what it leaves unsaid."""
        own, more = self._said(), other._said()
        return self if more.keys() <= own.keys() else Axes(**more | own)

    @property
    def stack(self) -> tuple[int, ...]:
        """The axes along which the leaf holds separate layers or experts."""
        return tuple(sorted(self.layers + self.experts))

    def own(self, rank: int) -> tuple[int, ...]:
        """The axes of one layer."""
        return tuple(axis for axis in range(rank) if axis not in self.stack)

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        """A matrix's numbers of inputs and of outputs, over all parts."""
        return math.prod(shape[a] for a in self.inputs), math.prod(shape[a] for a in self.outputs)

    def fused_axis(self, rank: int) -> int:
        """The axis that `parts` divides."""
        own = self.own(rank)
        return self.outputs[0] if self.outputs else own[0 if self.kind == "vector" else -1]

    def part_sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        size = shape[self.fused_axis(len(shape))]
        return (size // self.parts[0],) * self.parts[0] if len(self.parts) == 1 else self.parts

    def fitted(self, rank: int) -> "Axes | None":
        """With axes counted from the front and a matrix's filled in, or None if they do not fit."""
        named = [axis for name in _GROUPS for axis in getattr(self, name)]
        rest = tuple(axis for axis in range(rank) if axis not in named and axis - rank not in named)
        if len(named) + len(rest) != rank:
            return None
        groups: Any = {name: tuple(axis % rank for axis in getattr(self, name)) for name in _GROUPS}
        if self.inputs or self.outputs:
            unsaid = (
                "layers"
                if self.inputs and self.outputs
                else "inputs"
                if self.outputs
                else "outputs"
            )
            groups[unsaid] += rest
            if not (groups["inputs"] and groups["outputs"]):
                return None
        return dataclasses.replace(self, **groups)


class Role(NamedTuple):
    """What a traced loss shows about a leaf.

    Attributes:
        tokens: How many pass through its matrix, for a batch or for one example.
        has_statistics: Whether the model state keeps statistics of its results, as with BatchNorm.
    """

    axes: Axes
    tokens: float
    has_statistics: bool = False
