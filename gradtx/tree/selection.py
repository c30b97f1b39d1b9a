"""Choosing leaves."""

import copy
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, checks
from gradtx.tree.axis_spec import AxisSpec
from gradtx.tree.paths import FlatTree
from gradtx.tree.patterns import Choice, counts_by_leaf

# Chooses what a matrix optimizer works on.
MATRICES = object()


def vectors(params: PyTree) -> PyTree:
    """Choose the leaves of rank 0 or 1: biases and norm scales.

    Beside `stacked` or `axes`, the axes of layers and experts do not count towards the rank,
    and a leaf declared a vector is one.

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


class Selection:
    """A user's choice of leaves, with the function and argument to blame if it is wrong."""

    def __init__(self, argument: str, choice: Choice, axes: AxisSpec) -> None:
        self._subject = f"{checks.caller()}: {argument}"
        self._choice = choice
        self._axes = axes
        self._spared: tuple[Selection, ...] = ()

    @classmethod
    def of(cls, argument: str, choice: Choice, axes: AxisSpec, *, default: bool) -> "Selection":
        """`choice` as a Selection, if it is not one yet. None means `default` for every leaf."""
        if isinstance(choice, cls):
            return choice
        return cls(argument, default if choice is None else choice, axes)

    def but_not(self, other: "Selection") -> "Selection":
        """This choice without the leaves of `other`."""
        smaller = copy.copy(self)
        smaller._spared = (*self._spared, other)
        return smaller

    def pick(self, tree: FlatTree, among: Sequence[int]) -> list[int]:
        """The chosen ones of the positions `among`."""
        spared = {index for other in self._spared for index in other.pick(tree, among)}
        among = [index for index in among if index not in spared]
        if self._choice is MATRICES:
            return list(self._axes.matrices(tree, among))
        if self._choice is vectors:
            declared = self._axes.declared(tree, among)
            ranks = {i: len(declared[i].own(len(tree.shapes[i]))) for i in among}
            return [i for i in among if ranks[i] <= 1 or declared[i].kind == "vector"]
        return [i for i, n in counts_by_leaf(self._subject, self._choice, tree, among).items() if n]
