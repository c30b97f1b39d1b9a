"""Trees as flat lists of leaves, each with a path that is the same in every framework."""

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.base import MaskedNode, PyTree, checks
from gradtx.base.extras import is_instance

type Keys = tuple[str, ...]


def is_hole(node: Any) -> bool:
    """Whether `node` stands where a leaf is absent or hidden."""
    return node is None or isinstance(node, MaskedNode)


def is_box(node: Any) -> bool:
    """Whether `node` is one of Linen's metadata boxes or NNX's variables."""
    linen = is_instance(node, "flax.core.meta", "AxisMetadata")
    return linen or is_instance(node, "flax.nnx", "Variable")


def unbox(tree: PyTree, where: Callable[[Any], bool] = lambda array: True) -> PyTree:
    """`tree` with some or all of its arrays taken out of their boxes."""

    def content(node: Any) -> Any:
        inside = jax.tree.leaves(node)
        return inside[0] if len(inside) == 1 and where(inside[0]) else node

    return jax.tree.map(content, tree, is_leaf=is_box)


def keys_of(path: Iterable[Any]) -> Keys:
    """One of JAX's key paths as strings."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _leaf_keys(tree: PyTree, box: Any = None) -> Iterator[Keys]:
    found = jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: is_hole(node) or (node is not box and is_box(node))
    )
    # A box's one key is dropped, because NNX boxes the leaves in `init` but not in `update`.
    dropped = box is not None and len({path[0] for path, _ in found}) == 1
    for path, node in found:
        if is_box(node) and not jax.tree_util.all_leaves([node]):
            yield from (keys_of(path[dropped:]) + inner for inner in _leaf_keys(node, node))
        else:
            yield keys_of(path[dropped:])


class FlatTree:
    """A tree's leaves and holes in order. Trees are matched by path, so boxes may differ."""

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree
        self.leaves, self._treedef = jax.tree.flatten(tree, is_leaf=is_hole)
        self.keys = list(_leaf_keys(tree))
        self.paths = ["/".join(keys) for keys in self.keys]
        self.position = {keys: index for index, keys in enumerate(self.keys)}
        if len(set(self.paths)) < len(self.paths):
            ((path, _),) = collections.Counter(self.paths).most_common(1)
            raise ValueError(
                f'{checks.caller()}: two leaves have the path "{path}", as with the keys 1 and '
                '"1", or "a/b" and "a" then "b". Rename one of them.'
            )

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each leaf's shape. Where the leaves are shards, this is set to the whole shapes."""
        return [tuple(getattr(leaf, "shape", ())) for leaf in self.leaves]

    def get(self, keys: Keys) -> Any:
        """The leaf at `keys`, or None where there is a hole or nothing."""
        leaf = self.leaves[self.position[keys]] if keys in self.position else None
        return None if is_hole(leaf) else leaf

    def arrays(self) -> dict[Keys, Any]:
        """The leaves that are not holes."""
        return {
            k: leaf for k, leaf in zip(self.keys, self.leaves, strict=True) if not is_hole(leaf)
        }

    def enclosing(self, wanted: Callable[[Any], bool]) -> list[Any]:
        """For each leaf, the wanted node that holds it, or None."""
        nodes = jax.tree.leaves(self.tree, is_leaf=lambda node: is_hole(node) or wanted(node))
        return [
            n if wanted(n) else None for n in nodes for _ in jax.tree.leaves(n, is_leaf=is_hole)
        ]

    def undotted(self) -> "FlatTree":
        """This tree with a key such as "wte.weight" read as two, for what names can tell."""
        tree = copy.copy(self)
        tree.keys = [tuple(part for key in keys for part in key.split(".")) for keys in self.keys]
        tree.position = {keys: index for index, keys in enumerate(tree.keys)}
        return tree

    def covering(self, keys: Keys) -> int | None:
        """The position of the leaf at `keys` or above them, if this is a prefix tree."""
        prefixes = (keys[:length] for length in range(len(keys), -1, -1))
        return next((self.position[p] for p in prefixes if p in self.position), None)

    def rebuild(self, leaves: Iterable[Any]) -> PyTree:
        return jax.tree.unflatten(self._treedef, leaves)

    def replace(self, changes: Mapping[Keys, Any]) -> PyTree:
        """This tree with some leaves changed."""
        return self.rebuild(map(changes.get, self.keys, self.leaves))


def require_alike(trees: Mapping[str, Mapping[Keys, Any]], advice: str) -> None:
    """Refuse two named sets of leaves that differ in a path or a shape."""
    first, second = ({k: np.shape(x) for k, x in leaves.items()} for leaves in trees.values())
    for keys in first | second:
        if first.get(keys) != second.get(keys):
            one, other = trees
            raise ValueError(
                f'{checks.caller()}: "{"/".join(keys)}" has shape {first.get(keys)} in {one} but '
                f"{second.get(keys)} in {other}. {advice}"
            )


def leaf_paths(tree: PyTree) -> list[str]:
    """The path of each leaf, as patterns see it: its keys joined by `/`.

    Examples:
        >>> gradtx.leaf_paths({"blocks": [{"kernel": 1.0}], "bias": 0.0})
        ['bias', 'blocks/0/kernel']
    """
    return ["/".join(keys) for keys in FlatTree(tree).arrays()]
