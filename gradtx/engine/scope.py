"""The leaves that a transform works on."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base.dtypes import is_array, is_trainable, real_dtype, wide_dtype, widen
from gradtx.base.protocol import MaskedNode, PyTree
from gradtx.tree.paths import FlatTree
from gradtx.tree.selection import Selection


@dataclasses.dataclass(frozen=True)
class Scope:
    """Some of the leaves of a tree. A rule's `init` builds its moments with one."""

    # The whole parameters in `init` and the whole gradients in `update`: what selections see.
    tree: FlatTree
    active: tuple[int, ...]
    # In `init`, the parameter at each position, or this device's piece of it.
    params: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    # Set by `narrow_moments`: moments are stored in bfloat16, and rounded with this seed.
    rounding_seed: jax.Array | None = None

    @classmethod
    def of_params(cls, params: PyTree) -> "Scope":
        tree = FlatTree(params)
        trained = {index: leaf for index, leaf in enumerate(tree.leaves) if is_trainable(leaf)}
        return cls(tree, tuple(trained), trained)

    def only(self, positions: Iterable[int]) -> "Scope":
        return dataclasses.replace(self, active=tuple(positions))

    def chosen(self, selection: Selection, stacked_axes: Mapping[int, int]) -> "Scope":
        return self.only(selection.pick(self.tree, self.active, stacked_axes))

    def without(self, selection: Selection, stacked_axes: Mapping[int, int]) -> "Scope":
        return self.apart_from(selection.pick(self.tree, self.active, stacked_axes))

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

    def full(self, value: Any, dtype: Any = None, *, real: bool = False) -> PyTree:
        """A moment: a tree like the parameters, filled with `value`.

        Args:
            value: The first value of every element.
            dtype: How to store it. By default as the parameter, but in at least float32.
            real: Whether the moment is real even for a complex parameter, as a square is.
        """

        def fill(param: Any) -> jax.Array:
            stored = real_dtype(wide_dtype(param)) if real else wide_dtype(param)
            if jnp.issubdtype(stored, jnp.floating) and dtype is not None:
                stored = dtype
            elif self.rounding_seed is not None and stored == jnp.float32:
                stored = jnp.dtype(jnp.bfloat16)
            return jnp.full_like(param, value, stored)

        return self.tree_of({index: fill(self.params[index]) for index in self.active})


def _hole(leaf: Any) -> Any:
    """Holes stay as they are, and what is not an array, such as an activation, becomes None."""
    return leaf if isinstance(leaf, MaskedNode) else None
