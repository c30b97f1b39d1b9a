"""Finding the states of single transforms inside an optimizer's state, and what they report."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradtx.base.protocol import PyTree


def find_states(
    opt_state: PyTree, wanted: Callable[[Any], bool]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each wanted NamedTuple, at any depth, with the `partition` labels that lead to it."""

    def search(tree: PyTree, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=wanted):
            if wanted(node):
                keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
                labels = above + tuple(
                    b for a, b in itertools.pairwise(keys) if a == "inner_states"
                )
                yield labels, node
                yield from search(tuple(node), labels)

    return search(opt_state, ())


def unboxed(value: Any) -> jax.Array:
    """The array in a field of a state. NNX keeps each in a box."""
    (array,) = jax.tree.leaves(value)
    return array


def _reports(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "reported")


def _injects_rate(node: Any) -> bool:
    return isinstance(node, tuple) and "learning_rate" in getattr(node, "hyperparams", ())


def reported_values(opt_state: PyTree) -> dict[str, jax.Array]:
    """What every state with a `reported()` method has to say, under distinct names."""
    found = collections.defaultdict(list)
    for labels, state in find_states(opt_state, _reports):
        for name, value in state.reported().items():
            found[name].append((labels, unboxed(value)))
    if "learning_rate" not in found:
        for labels, state in find_states(opt_state, _injects_rate):
            found["learning_rate"].append((labels, unboxed(state.hyperparams["learning_rate"])))
    values: dict[str, jax.Array] = {}
    for name, entries in found.items():
        seen: collections.Counter[str] = collections.Counter()
        for labels, value in entries:
            key = "/".join((name, *labels)) if len(entries) > 1 else name
            seen[key] += 1
            values[key if seen[key] == 1 else f"{key}/{seen[key]}"] = value
    return values
