"""Which devices own the blocks of a sharded matrix, and so where the blocks' state lives."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradtx.base import PyTree
from gradtx.engine.declarations import declaration_of, find_states
from gradtx.sharding.mesh import size_of, split_further
from gradtx.tree import Axes, FlatTree, Keys
from gradtx.tree.shards import MeshAxes, Split


@dataclasses.dataclass(frozen=True)
class Owners:
    """The devices that hold shards of the same matrices, and divide their blocks among them.

    A leaf's blocks form a grid: its layers and experts, then rows and columns of blocks. A state
    has the grid's axes, and then its own.

    Attributes:
        axes: What the leaf's axes mean.
        split: How it is sharded.
    """

    axes: Axes
    split: Split

    @property
    def sides(self) -> tuple[Split, Split]:
        """How the inputs are sharded, and the outputs."""
        inputs, outputs = self.axes.inputs, self.axes.outputs
        return tuple(self.split[a] for a in inputs), tuple(self.split[a] for a in outputs)

    @property
    def cuts(self) -> MeshAxes:
        """The mesh axes that cut through a matrix."""
        return sum(self.sides[0] + self.sides[1], ())

    @property
    def separable(self) -> tuple[bool, bool]:
        """Whether rows of blocks, and columns of blocks, can go to different owners."""
        return not any(self.sides[0]), not any(self.sides[1]) and not self.axes.parts

    def _inherited(self, rank: int) -> Split:
        stack = tuple(self.split[axis] for axis in self.axes.stack)
        return stack + ((),) * (rank - len(stack))

    def home(self, grid: Sequence[int], sizes: Mapping[Any, int]) -> int | None:
        """An axis of the grid that divides among the owners, so that the state need not travel."""
        allowed = (True,) * len(self.axes.stack) + self.separable
        for axis, taken in enumerate(self._inherited(len(allowed))):
            if allowed[axis] and grid[axis] % size_of(taken + self.cuts, sizes) == 0:
                return axis
        return None

    def state_split(self, shape: Sequence[int], sizes: Mapping[Any, int]) -> Split:
        """A state with no home is sharded along its last axis, if that divides."""
        axis, has_own = self.home(shape, sizes), len(shape) > len(self.axes.stack) + 2
        if axis is None and has_own and shape[-1] % size_of(self.cuts, sizes) == 0:
            axis = len(shape) - 1
        return split_further(self._inherited(len(shape)), len(shape), axis, self.cuts)


def block_state_splits(
    opt_state: PyTree, owners: Mapping[Keys, Owners], sizes: Mapping[Any, int]
) -> Iterator[tuple[Keys, Split]]:
    """The split of each "block" array in a state of whole shapes, given each parameter's owners."""
    for place, state in find_states(opt_state, declaration_of):
        for field in declaration_of(state).fields("block"):  # type: ignore[union-attr]
            for keys, leaf in FlatTree(getattr(state, field)).arrays().items():
                # The parts of a fused matrix are one level down.
                own = owners.get(keys) or owners.get(keys[:-1])
                if own is not None and leaf.ndim >= len(own.axes.stack) + 2:
                    yield (*place, field, *keys), own.state_split(leaf.shape, sizes)
