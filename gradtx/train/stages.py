"""The stages of a split function, on given arrays: its data, and then the loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradtx.base import PyTree
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.split import Prepared, Split
from gradtx.train.accumulators import Part
from gradtx.train.loop import Loop, Sums
from gradtx.train.objective import Inputs
from gradtx.tree.shards import gathered


class Stages:
    """Runs the data's stage at once, and the loop as often as it is asked to.

    Attributes:
        arrays: The inputs of the whole batch's graph.
    """

    def __init__(self, loop: Loop, split: Split, inputs: Inputs, batch: PyTree) -> None:
        self._loop, self._split, self._inputs = loop, split, inputs
        self._axes, self._run = loop.objective.mapped_axes, split.zones.comparison.sizes.run
        # Under `pmap` or `shard_map`, the compiler drops the gathers that nothing reads.
        own = jax.tree.leaves(batch)
        whole = [gathered(leaf, self._axes, 0) if self._axes else leaf for leaf in own]
        self.arrays = jax.tree.leaves(inputs) + whole
        self._shared, rows = split.prepare(self.arrays)
        local = dict(zip(split.graph.inputs[-len(own) :], own, strict=True))
        self._rows = [
            self.microbatches_of(local[each.value])
            if each.value in local and each.form == 1
            else loop.spread(each.join, array, self._axes)
            for each, array in zip(split.rows, rows, strict=True)
        ]

    def microbatches_of(self, leaf: Any) -> jax.Array:
        return self._loop.spread(Join("rows", 0, self._run), leaf)

    def joined(self, stacked: dict[int, jax.Array]) -> dict[int, jax.Array]:
        """The whole batch's values of these crossings, from the microbatches'."""
        return {i: self._split.crossings[i].join.joined(x, self._axes) for i, x in stacked.items()}

    def forward(
        self, chosen: Sequence[int], wrap: Callable[[Any], Any] = lambda part: part
    ) -> dict[int, jax.Array]:
        """The whole batch's values of these crossings. `wrap` is applied to the loop's body."""
        stacked = self._looped(wrap(self._part((), chosen))).parts.others if chosen else ()
        return self.joined(dict(zip(chosen, stacked, strict=True)))

    def backward(self, cotangents: Sequence[Any], known: Any) -> tuple[Sums, dict[int, jax.Array]]:
        """The loop's sums, and the microbatches' values of the crossings that are not yet known."""
        crossings, live = self._split.crossings, self._split.live
        others = [i for i in range(len(crossings)) if i not in live and i not in known]
        pairs = zip(live, cotangents, strict=True)
        rows = [self._loop.spread(crossings[i].join, x, self._axes) for i, x in pairs]
        sums = self._looped(self._part(live, others), rows)
        stacked = zip([*live, *others], [*sums.parts.live, *sums.parts.others], strict=True)
        return sums, {index: parts for index, parts in stacked if index not in known}

    def _looped(self, part: Callable[..., Part], cotangents: Any = None) -> Sums:
        rows = self._rows, self._loop.numbers() * self._run
        return self._loop(part, self._inputs, self._shared, rows, cotangents)

    def _part(self, live: Sequence[int], others: Sequence[int]) -> Callable[..., Part]:
        def part(inputs: Inputs, data: Any) -> Part:
            shared, (rows, first) = data
            arrays, chosen = jax.tree.leaves(inputs), [*live, *others]
            results, carried = self._split.part(chosen, arrays, Prepared(shared, rows), first)
            state, structure = jax.tree.flatten(inputs.model_state)
            # Among a loss's outputs, the model state follows the terms.
            for position, leaf in zip(self._split.carried, carried, strict=True):
                state[position - len(self._split.loss.wanted)] = leaf
            return Part(
                results[: len(live)], results[len(live) :], jax.tree.unflatten(structure, state)
            )

        return part
