"""Leaves seen as stacks of matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class MatrixAxes:
    """Which axes of a leaf form its matrices' rows and columns. The others count matrices."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def of_layer(cls, shape: Sequence[int], stacked_axes: int) -> "MatrixAxes":
        """A layer's first axis or its last, whichever is longer, against all its other axes.

        This finds the channels of a convolution and the features of an attention kernel, whichever
        end a framework puts them at.
        """
        cut = stacked_axes + 1 if shape[stacked_axes] > shape[-1] else len(shape) - 1
        return cls(tuple(range(stacked_axes, cut)), tuple(range(cut, len(shape))))

    @classmethod
    def named(cls, rows: Any, columns: Any, rank: int) -> "MatrixAxes | None":
        """From an axis or a sequence of axes each, or None if they do not fit a leaf of `rank`."""
        given = [np.atleast_1d(axes).tolist() for axes in (rows, columns)]
        if not all(axes and all(-rank <= axis < rank for axis in axes) for axes in given):
            return None
        found = cls(*(tuple(axis % rank for axis in axes) for axes in given))
        return found if len(set(found.rows + found.columns)) == sum(map(len, given)) else None

    def _groups(self, rank: int) -> list[tuple[int, ...]]:
        others = tuple(axis for axis in range(rank) if axis not in self.rows + self.columns)
        return [others, self.rows, self.columns]

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of matrices, and the rows and columns of each."""
        return tuple(math.prod(shape[a] for a in axes) for axes in self._groups(len(shape)))

    def stack_of(self, leaf: jax.Array) -> jax.Array:
        return leaf.transpose(sum(self._groups(leaf.ndim), ())).reshape(self.sizes(leaf.shape))

    def leaf_of(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = sum(self._groups(len(shape)), ())
        return stack.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def holds_matrices(shape: Sequence[int], stacked_axes: int) -> bool:
    """Whether a layer is a matrix or a kernel. A bias of shape `(n, 1, 1)` is neither."""
    layer = shape[stacked_axes:]
    return 0 not in shape and (len(layer) == 2 or sum(size > 1 for size in layer) >= 2)
