"""Trees as flat lists of leaves, each with a path that is the same in every framework."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import jax

from gradtx.base.protocol import MaskedNode, PyTree

Keys: TypeAlias = tuple[str, ...]


def is_hole(node: Any) -> bool:
    """Whether `node` stands where a leaf is absent or hidden."""
    return node is None or isinstance(node, MaskedNode)


def _is_box(node: Any) -> bool:
    # Linen's metadata boxes and NNX's variables, told by their methods: gradtx never imports Flax.
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def _keys_of(tree: PyTree, *, boxed: bool = False) -> Iterator[Keys]:
    def stops_at(node: Any) -> bool:
        return is_hole(node) or (_is_box(node) and not (boxed and node is tree))

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=stops_at):
        # A box's own key, "value", is dropped: NNX boxes the leaves in `init` but not in `update`.
        keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in path[boxed:])
        if _is_box(node) and not jax.tree_util.all_leaves([node]):
            yield from (keys + inner for inner in _keys_of(node, boxed=True))
        else:
            yield keys


class FlatTree:
    """A tree's leaves and holes in order. Trees are matched by path, so boxes may differ."""

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree
        self.leaves, self._treedef = jax.tree.flatten(tree, is_leaf=is_hole)
        self.keys = list(_keys_of(tree))

    @functools.cached_property
    def paths(self) -> list[str]:
        return ["/".join(keys) for keys in self.keys]

    @functools.cached_property
    def position(self) -> dict[Keys, int]:
        return {keys: index for index, keys in enumerate(self.keys)}

    def get(self, keys: Keys) -> Any:
        """The leaf at `keys`, or None where there is a hole or nothing."""
        leaf = self.leaves[self.position[keys]] if keys in self.position else None
        return None if is_hole(leaf) else leaf

    def covering(self, keys: Keys) -> int | None:
        """The position of the leaf at `keys` or above them, if this is a prefix tree."""
        prefixes = (keys[:length] for length in range(len(keys), -1, -1))
        return next((self.position[p] for p in prefixes if p in self.position), None)

    def rebuild(self, leaves: Iterable[Any]) -> PyTree:
        return jax.tree.unflatten(self._treedef, leaves)

    def replace(self, changes: dict[Keys, Any]) -> PyTree:
        """This tree with some leaves changed."""
        return self.rebuild(
            changes.get(keys, leaf) for keys, leaf in zip(self.keys, self.leaves, strict=True)
        )


def leaf_paths(tree: PyTree) -> list[str]:
    """The path of each leaf, as patterns see it: its keys joined by `/`.

    Examples:
        >>> gradtx.leaf_paths({"blocks": [{"kernel": 1.0}], "bias": 0.0})
        ['bias', 'blocks/0/kernel']
    """
    flat = FlatTree(tree)
    return [path for path, leaf in zip(flat.paths, flat.leaves, strict=True) if not is_hole(leaf)]
