"""How a moment is kept between steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable, widen
from gradtx.tree.paths import FlatTree, Keys
from gradtx.tree.shards import Split


class Quantized(NamedTuple):
    """A moment in 8 bits: one leaf's two arrays, or a tree of each.

    In trees, a leaf that keeps its precision stands in `codes` as it is, and has no `scales`.
    """

    codes: Any
    scales: Any


class Place(NamedTuple):
    """A leaf's whole shape, the shape of this device's shard, and how it is split."""

    shape: tuple[int, ...]
    shard: tuple[int, ...]
    split: Split

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Place":
        return cls(shape, shape, ((),) * len(shape))


class Rounding(NamedTuple):
    """What a narrow format needs to round one moment.

    Attributes:
        seed: For stochastic rounding. It differs for each array and step.
        scales: The new scales of an 8-bit moment, if they are known already.
        is_divisor: Whether the rule divides by this moment, so that it must not be rounded to 0.
    """

    seed: Any
    scales: jax.Array | None
    is_divisor: bool


def elements(stored: Any) -> Any:
    """The array that has a stored moment's shape."""
    return stored.codes if isinstance(stored, Quantized) else stored


class MomentTree:
    """A state's field, from which each parameter's moment comes as an array or as `Quantized`."""

    def __init__(self, field: PyTree) -> None:
        self._values = FlatTree(elements(field))
        self._scales = FlatTree(field.scales) if isinstance(field, Quantized) else None

    def get(self, keys: Keys) -> Any:
        scales = None if self._scales is None else self._scales.get(keys)
        return (
            self._values.get(keys) if scales is None else Quantized(self._values.get(keys), scales)
        )

    def moments(self) -> dict[Keys, Any]:
        return {keys: self.get(keys) for keys in self._values.arrays()}

    def replace(self, changes: Mapping[Keys, Any]) -> PyTree:
        values = self._values.replace({keys: elements(x) for keys, x in changes.items()})
        if self._scales is None:
            return values
        scales = {keys: x.scales for keys, x in changes.items() if isinstance(x, Quantized)}
        return Quantized(values, self._scales.replace(scales))


@dataclasses.dataclass(frozen=True)
class Storage:
    """The default format: a moment keeps its dtype, and is rounded to the nearest value."""

    has_scales: ClassVar[bool] = False

    def first(self, moment: jax.Array, value: Any, place: Place | None) -> Any:
        """A moment full of `value` that asks for no dtype, as stored. A factor has no place."""
        return moment

    def has_correction(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        """Whether such a parameter's master weight is one byte, and not a float32 copy."""
        return False

    def load(self, stored: Any, place: Place) -> Any:
        if isinstance(stored, Quantized):
            raise TypeError(
                "per_leaf: this state has 8-bit moments, so the optimizer must be inside "
                "narrow_moments(tx, bits=8). To change the format, use gradtx.adopt_state."
            )
        return widen(stored) if is_trainable(stored) else stored

    def store(self, value: jax.Array, old: Any, place: Place, rounding: Rounding) -> Any:
        """`value` in the format of `old`."""
        return value.astype(old.dtype)
