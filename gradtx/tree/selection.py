"""Choosing leaves: by glob, by tree, by function, or with `vectors`."""

import copy
import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import is_array
from gradtx.base.protocol import PyTree
from gradtx.tree.paths import FlatTree, is_hole

# A glob, several globs, `vectors`, a (prefix) tree of booleans, or a function that gives the tree.
Choice: TypeAlias = Any


def vectors(params: PyTree) -> PyTree:
    """Choose the leaves of rank 0 or 1: biases and norm scales.

    Beside a `stacked` argument, the stacked axes do not count towards the rank.

    Examples:
        >>> gradtx.vectors({"bias": jnp.ones(3), "kernel": jnp.ones((3, 3))})
        {'bias': True, 'kernel': False}
    """
    if isinstance(params, jax.Array) and params.ndim == 0 and params.dtype == jnp.int32:
        raise TypeError(
            "vectors: called with a step count, as if it were a schedule. With "
            'optax.inject_hyperparams, name the argument, as in static_args="exclude".'
        )
    return jax.tree.map(lambda leaf: jnp.ndim(leaf) <= 1, params)


def values_by_leaf(subject: str, spec: Any, tree: FlatTree, among: Sequence[int]) -> dict[int, Any]:
    """Read a prefix tree, or a function that gives one, at the positions `among`."""
    # An Equinox model full of labels is callable too, but its leaves are not.
    if callable(spec) and all(callable(leaf) for leaf in jax.tree.leaves(spec)):
        spec = spec(tree.tree)
    given = FlatTree(spec)
    values = {}
    for index in among:
        found = given.covering(tree.keys[index])
        if found is None or is_hole(given.leaves[found]):
            raise ValueError(
                f'{subject} has no entry for "{tree.paths[index]}". '
                "Give it the structure of the parameters, or of their upper levels."
            )
        values[index] = given.leaves[found]
    return values


def matching(subject: str, glob: str, tree: FlatTree) -> set[int]:
    """The positions whose path matches `glob`. Holes count: an outer mask may have made them."""
    found = {index for index, path in enumerate(tree.paths) if fnmatch.fnmatchcase(path, glob)}
    if not found:
        closest = difflib.get_close_matches(glob, tree.paths, n=1, cutoff=0)[0]
        raise ValueError(f'{subject}="{glob}" matches no parameter. Closest path: "{closest}".')
    return found


class Selection:
    """A user's choice of leaves, with the function and argument to blame if it is wrong."""

    def __init__(self, argument: str, choice: Choice, caller: str | None = None) -> None:
        self._subject = f"{caller or checks.caller()}: {argument}"
        if isinstance(choice, str):
            choice = [choice]
        self._choice = choice
        self._spared: Selection | None = None
        self._is_globs = isinstance(choice, list | tuple | set | frozenset) and all(
            isinstance(item, str) for item in choice
        )

    @classmethod
    def of(cls, argument: str, choice: Choice, *, default: bool) -> "Selection":
        """`choice` as a Selection, if it is not one yet. None means `default` for every leaf."""
        if isinstance(choice, cls):
            return choice
        return cls(argument, default if choice is None else choice)

    def but_not(self, other: "Selection") -> "Selection":
        """This choice without the leaves of `other`."""
        narrowed = copy.copy(self)
        narrowed._spared = other
        return narrowed

    def pick(
        self, tree: FlatTree, among: Sequence[int], stacked_axes: Mapping[int, int] | None = None
    ) -> list[int]:
        """The chosen ones of the positions `among`."""
        if self._spared is not None:
            spared = set(self._spared.pick(tree, among, stacked_axes))
            among = [index for index in among if index not in spared]
        if self._choice is vectors:
            axes = stacked_axes or {}
            return [i for i in among if jnp.ndim(tree.leaves[i]) - axes.get(i, 0) <= 1]
        return [index for index, value in self._values(tree, among).items() if value]

    def stacked_axes(self, tree: FlatTree, among: Sequence[int]) -> dict[int, int]:
        """Read the choice as `stacked`: how many leading axes of each leaf count layers."""
        axes = self._values(tree, among)
        for index, count in axes.items():
            if count > jnp.ndim(tree.leaves[index]):
                raise ValueError(
                    f'{self._subject} chooses "{tree.paths[index]}", whose shape '
                    f"{jnp.shape(tree.leaves[index])} has no axis for layers. Leave it out."
                )
        return axes

    def _values(self, tree: FlatTree, among: Sequence[int]) -> dict[int, int]:
        if not among:
            return {}
        if self._is_globs:
            found = set().union(*(matching(self._subject, glob, tree) for glob in self._choice))
            return {index: int(index in found) for index in among}
        values = values_by_leaf(self._subject, self._choice, tree, among)
        for index, value in values.items():
            if checks.is_traced(value) or not is_array(value) or np.ndim(value) != 0:
                raise TypeError(
                    f'{self._subject} must give a plain True or False for "{tree.paths[index]}", '
                    f"not {value!r}. Choose whole leaves, by path or shape and not by value."
                )
        return {index: int(value) for index, value in values.items()}
