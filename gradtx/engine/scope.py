"""The leaves that a transform works on."""

import contextvars
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import MaskedNode, PyTree
from gradtx.base.dtypes import is_array, is_trainable, real_dtype, wide_dtype, widen
from gradtx.base.extras import is_optax_probe
from gradtx.engine.storage import Place, Quantized, Storage, elements
from gradtx.tree.axes import Axes
from gradtx.tree.paths import FlatTree, Keys, unbox
from gradtx.tree.selection import Selection
from gradtx.tree.shards import MeshAxes, Split, mesh_axes_of, sum_over_devices, whole_shape

# Carries the leaves' splits through another library's wrapper to the gradtx transforms inside.
OUTER_SPLITS: contextvars.ContextVar[Mapping[Keys, Split]] = contextvars.ContextVar("splits")


@dataclasses.dataclass(frozen=True)
class Scope:
    """Some of the leaves of a tree. A rule's `init` builds its moments with one."""

    # All the parameters in `init` and all the gradients in `update`: what selections see.
    tree: FlatTree
    active: tuple[int, ...]
    # In `init`, the parameter at each position, or this device's shard of it.
    params: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    splits: Mapping[int, Split] = dataclasses.field(default_factory=dict)
    axes: Mapping[int, Axes] = dataclasses.field(default_factory=dict)
    storage: Storage = Storage()  # noqa: RUF009 (it is immutable)
    seed: jax.Array | None = None

    @classmethod
    def of(cls, tree: FlatTree, active: Iterable[int], params: Mapping[int, Any]) -> "Scope":
        outer = OUTER_SPLITS.get({})
        splits = {tree.position[keys]: outer[keys] for keys in outer if tree.get(keys) is not None}
        return cls(tree, tuple(active), params).as_shards(splits)

    @classmethod
    def of_params(cls, params: PyTree) -> "Scope":
        tree = FlatTree(params)
        trained = {index: leaf for index, leaf in enumerate(tree.leaves) if is_trainable(leaf)}
        return cls.of(tree, trained, trained)

    def as_shards(self, splits: Mapping[int, Split]) -> "Scope":
        """This scope, knowing that the tree's leaves are shards with these splits."""
        tree = copy.copy(self.tree)
        tree.shapes = list(tree.shapes)
        for index, split in splits.items():
            tree.shapes[index] = whole_shape(jnp.shape(tree.leaves[index]), split)
        return dataclasses.replace(self, tree=tree, splits={**self.splits, **splits})

    def split(self, index: int) -> Split:
        return self.splits.get(index) or ((),) * len(self.tree.shapes[index])

    def place(self, index: int, shard: Any) -> Place:
        return Place(self.tree.shapes[index], jnp.shape(shard), self.split(index))

    def mesh_axes(self) -> list[MeshAxes]:
        """The mapped axes over which each active leaf is split."""
        return [mesh_axes_of(self.split(index)) for index in self.active]

    def only(self, positions: Iterable[int]) -> "Scope":
        return dataclasses.replace(self, active=tuple(positions))

    def chosen(self, selection: Selection) -> "Scope":
        return self.only(selection.pick(self.tree, self.active))

    def apart_from(self, positions: Iterable[int]) -> "Scope":
        left_out = set(positions)
        return self.only(index for index in self.active if index not in left_out)

    def tree_of(self, values: Mapping[int, Any]) -> PyTree:
        """A tree with `values` at the active positions and holes for all other arrays."""
        active = set(self.active)
        return self.tree.rebuild(
            values[index] if index in active else MaskedNode() if is_array(leaf) else _hole(leaf)
            for index, leaf in enumerate(self.tree.leaves)
        )

    def map(self, function: Callable[[jax.Array], jax.Array]) -> PyTree:
        """A tree of `function(param)`, with each parameter in at least float32."""
        return self.tree_of({index: function(widen(self.params[index])) for index in self.active})

    def full(
        self,
        value: Any,
        dtype: Any = None,
        *,
        real: bool = False,
        quantize: bool | None = None,
        without: Callable[[tuple[int, ...], Axes], Sequence[int] | None] = lambda shape, axes: (),
    ) -> PyTree:
        """A moment: a tree like the parameters, filled with `value`.

        Args:
            value: The first value of every element.
            dtype: How to store it. By default as the parameter, but in at least float32.
            real: Whether the moment is real even for a complex parameter, as a square is.
            quantize: Whether `narrow_moments(bits=8)` stores it in 8 bits; by default unless it
                has a `dtype`. If False, it keeps its precision there.
            without: A function from a leaf's whole shape and declared `Axes` to the axes along
                which the moment has size 1, or to None if that leaf has no such moment.
        """
        storage = self.storage
        if storage.has_scales and quantize is not None:
            dtype, storage = (None, storage) if quantize else (dtype, Storage())
        moments, factored = {}, set()
        for index in self.active:
            like, over = self.params[index], without(self.tree.shapes[index], self.axes[index])
            stored = real_dtype(wide_dtype(like)) if real else wide_dtype(like)
            asked = dtype is not None and jnp.issubdtype(stored, jnp.floating)
            if over:
                # Summed, and not just reshaped, so that it keeps the sharding of the other axes.
                like = jnp.zeros_like(like).sum(tuple(over), keepdims=True)
                mapped = mesh_axes_of([self.split(index)[axis] for axis in over])
                (like,) = sum_over_devices([like], [mapped])
            if over is not None:
                first = jnp.full_like(like, value, dtype if asked else stored)
                place = None if over else self.place(index, like)
                moments[index] = first if asked else storage.first(first, value, place)
                factored |= {id(moments[index])} if over else set()
        tree = self.only(moments).tree_of({index: elements(x) for index, x in moments.items()})
        # A Flax box's sharding names would not fit a factor, or scales.
        tree = unbox(tree, lambda array: id(array) in factored) if factored else tree
        scales = {index: x.scales for index, x in moments.items() if isinstance(x, Quantized)}
        if dtype is None and storage.has_scales:
            # A plain leaf has Optax's probe pass over the scales, whose shapes are their own.
            of_all = unbox(self.only(scales).tree_of(scales))
            return Quantized(tree, 0 if is_optax_probe(self.tree.tree) else of_all)
        return tree


def _hole(leaf: Any) -> Any:
    """Holes stay as they are, and what is not an array, such as an activation, becomes None."""
    return leaf if isinstance(leaf, MaskedNode) else None
