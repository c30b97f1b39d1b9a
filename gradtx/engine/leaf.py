"""What a rule sees of one leaf."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import widen
from gradtx.base.numerics import safe_sqrt
from gradtx.engine.storage import Place
from gradtx.tree.axes import Axes
from gradtx.tree.norms import sum_of_squares
from gradtx.tree.shards import Split

# Takes this shard's sums over some of the leaf's axes, and returns those of the whole leaf.
Total = Callable[[jax.Array, tuple[int, ...]], jax.Array]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The parameter that a rule is updating, of which the rule may be given a shard.

    Attributes:
        param: Its value in at least float32, or None if `update` was given no parameters.
        dtype: The dtype in which it is stored, or its gradient's if there are no parameters.
        shape: Its whole shape.
        axes: What the user has declared of its axes. `axes.stack` count layers and experts.
        marks: The names of the rule's `marks` that choose this leaf.
    """

    param: Any
    dtype: np.dtype
    shape: tuple[int, ...]
    axes: Axes
    marks: frozenset[str]
    _shard_shape: tuple[int, ...]
    _split: Split
    _total: Total

    def norms(self, *arrays: jax.Array) -> list[jax.Array]:
        """The Euclidean norm of each array, shaped to broadcast against it.

        Each layer, expert and fused part has its own. A shard gets the norm of the whole, so ask
        for all norms in one call: each call costs one collective a step.
        """
        sums = jnp.stack([sum_of_squares(x, self._inner_axes) for x in arrays])
        return list(safe_sqrt(self._over_layer(sums, mean=False)))

    def mean(self, array: jax.Array, axis: int | Sequence[int] | None = None) -> jax.Array:
        """The mean over the whole leaf's `axis`, which is kept with size 1.

        By default it is the mean of each layer, expert and fused part. `array` has the leaf's
        rank, and may have size 1 along any axis. Each call costs one collective a step.
        """
        over = self._inner_axes if axis is None else np.arange(len(self.shape))[np.ravel(axis)]
        over = tuple(map(int, over))
        count = math.prod(self._shard_shape[a] for a in over)
        sums = count * jnp.mean(widen(array), over, keepdims=True)[None]
        if axis is None:
            return self._over_layer(sums, mean=True)[0]
        return self._total(sums, over)[0] / float(math.prod(self.shape[a] for a in over))

    def _per_layer(self, value: jax.Array) -> jax.Array:
        """A result of `norms`, with only the axes that count layers, and then one for parts."""
        layers = [self._shard_shape[axis] for axis in self.axes.stack]
        if not self.axes.parts:
            return value.reshape(layers)
        totals = self._total(self._by_part(value[None]), (self._fused,))[:, 0]
        sizes = self.axes.part_sizes(self.shape)
        return jnp.stack([t.reshape(layers) / n for t, n in zip(totals, sizes, strict=True)], -1)

    @property
    def _place(self) -> Place:
        return Place(self.shape, self._shard_shape, self._split)

    @property
    def _fused(self) -> int:
        return self.axes.fused_axis(len(self.shape))

    @property
    def _inner_axes(self) -> tuple[int, ...]:
        own = self.axes.own(len(self.shape))
        return tuple(axis for axis in own if not self.axes.parts or axis != self._fused)

    def _over_layer(self, sums: jax.Array, *, mean: bool) -> jax.Array:
        """Finish sums over the inner axes, stacked along axis 0: over shards, and part by part."""
        own = self.axes.own(len(self.shape))
        count = float(math.prod(self.shape[axis] for axis in self._inner_axes))
        if not self.axes.parts:
            return self._total(sums, own) / count if mean else self._total(sums, own)
        totals, sizes = self._total(self._by_part(sums), own), self.axes.part_sizes(self.shape)
        parts = zip(self._part_masks(), totals, sizes, strict=True)
        return sum(jnp.where(m, t / (count * n) if mean else t, 0) for m, t, n in parts)  # type: ignore[return-value]

    def _by_part(self, stacked: jax.Array) -> jax.Array:
        masked = jnp.stack([jnp.where(mask, stacked, 0) for mask in self._part_masks()])
        return masked.sum(self._fused + 2, keepdims=True)

    def _part_masks(self) -> list[jax.Array]:
        size, mesh_axes = self._shard_shape[self._fused], self._split[self._fused]
        place = jnp.arange(size, dtype=jnp.int32)
        place += size * jax.lax.axis_index(mesh_axes) if mesh_axes else 0
        place = place.reshape(1, *(size if a == self._fused else 1 for a in range(len(self.shape))))
        edges = itertools.accumulate(self.axes.part_sizes(self.shape), initial=0)
        return [(start <= place) & (place < end) for start, end in itertools.pairwise(edges)]
