"""A leaf as matrices, and a matrix as blocks."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.tree.axes import Axes, Role

# A block's side is a multiple of this, which matrix units like and most meshes divide.
_TILE = 128


class Side(NamedTuple):
    """The inputs or the outputs of a matrix: `size` of them, in `blocks` of `length` each."""

    size: int
    blocks: int
    length: int

    @classmethod
    def of(cls, size: int, block_size: int | None) -> "Side":
        if block_size is None or size <= block_size:
            return cls(size, 1, size)
        blocks = math.ceil(size / block_size)
        return cls(size, blocks, min(_TILE * math.ceil(size / blocks / _TILE), block_size))

    def cut(self, x: jax.Array, axis: int) -> jax.Array:
        """Make two axes of one, with zeros to fill the last block."""
        padding = [
            (0, (self.blocks * self.length - self.size) * (a == axis)) for a in range(x.ndim)
        ]
        shape = (*x.shape[:axis], self.blocks, self.length, *x.shape[axis + 1 :])
        return jnp.pad(x, padding).reshape(shape)


class Matrix(NamedTuple):
    """The matrix that a `per_matrix` rule is given, or of which it is given one block.

    Attributes:
        inputs: The whole matrix's number of rows.
        outputs: Its number of columns.
        blocks: Into how many blocks it is cut.
    """

    inputs: int
    outputs: int
    blocks: int


@dataclasses.dataclass(frozen=True)
class Matrices:
    """The matrices in a leaf of this whole shape: one for each layer, expert and fused part."""

    shape: tuple[int, ...]
    axes: Axes
    block_size: int | None

    def _size(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def rows(self) -> Side:
        return Side.of(self._size(self.axes.inputs), self.block_size)

    @property
    def columns(self) -> list[Side]:
        """Those of each part."""
        first, rest = self.shape[self.axes.outputs[0]], self._size(self.axes.outputs[1:])
        sizes = self.axes.part_sizes(self.shape) or (first,)
        return [Side.of(size * rest, self.block_size) for size in sizes]

    @property
    def parts(self) -> list[Matrix]:
        rows = self.rows
        return [Matrix(rows.size, side.size, rows.blocks * side.blocks) for side in self.columns]

    @property
    def grids(self) -> list[tuple[int, ...]]:
        """For each part, the shape of an array with one element for each block."""
        stack = [self.shape[axis] for axis in self.axes.stack]
        return [(*stack, self.rows.blocks, side.blocks) for side in self.columns]


def tokens_on_average(leaves: Iterable[tuple[Sequence[int], Role]]) -> float:
    """How many tokens are multiplied by an element of the matrices among these leaves."""
    kinds = ("matrix", "head", "tied")
    sizes = [(math.prod(shape), role.tokens) for shape, role in leaves if role.axes.kind in kinds]
    return sum(size * tokens for size, tokens in sizes) / max(sum(size for size, _ in sizes), 1)


def sample_tokens(leaves: Iterable[Matrices]) -> int:
    """How many tokens measure the covariance of the longest side of a block well enough."""
    return 8 * max(side.length for each in leaves for side in (each.rows, *each.columns))
