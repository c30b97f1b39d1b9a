"""Reading what a user says of each leaf: by glob, by prefix tree or by function."""

import difflib
import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import is_array
from gradtx.tree.paths import FlatTree, is_hole

# A glob, several globs, `vectors`, a (prefix) tree of booleans, or a function that gives the tree.
type Choice = Any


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
    # Brackets are first taken to be part of a name, and only then as a set of characters.
    for pattern in (glob.replace("[", "[[]"), glob):
        if found := {i for i, path in enumerate(tree.paths) if fnmatch.fnmatchcase(path, pattern)}:
            return found
    closest = difflib.get_close_matches(glob, tree.paths, n=1, cutoff=0)[0]
    raise ValueError(f'{subject}="{glob}" matches no parameter. Closest path: "{closest}".')


def counts_by_leaf(
    subject: str, choice: Choice, tree: FlatTree, among: Sequence[int]
) -> dict[int, int]:
    """0 for each leaf that `choice` passes over, and for the others 1 or the number it gives."""
    if not among:
        return {}
    globs = [choice] if isinstance(choice, str) else choice
    if isinstance(globs, list | tuple | set | frozenset) and all(isinstance(g, str) for g in globs):
        found = set().union(*(matching(subject, glob, tree) for glob in globs))
        return {index: int(index in found) for index in among}
    values = values_by_leaf(subject, choice, tree, among)
    for index, value in values.items():
        if checks.is_traced(value) or not is_array(value) or np.ndim(value) != 0:
            raise TypeError(
                f'{subject} must give a plain True or False for "{tree.paths[index]}", '
                f"not {value!r}. Choose whole leaves, by path or shape and not by value."
            )
    return {index: int(value) for index, value in values.items()}
