"""Telling parameters from the other things that a model's tree may hold."""

from typing import Any

import jax

from gradtx.base import PyTree
from gradtx.base.dtypes import is_array, is_key
from gradtx.tree import FlatTree
from gradtx.tree.paths import is_hole

_NOT_TRAINED = {"BatchStat", "RngState", "Cache"}


def _path_text(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def refuse_settings(caller: str, params: PyTree) -> None:
    """Refuse a Python number among a module's arrays, such as an Equinox dropout rate."""
    leaves = jax.tree.leaves_with_path(params)
    if not any(hasattr(leaf, "shape") for _, leaf in leaves):
        return
    for path, leaf in leaves:
        if isinstance(leaf, int | float) and isinstance(path[-1], jax.tree_util.GetAttrKey):
            raise TypeError(
                f'{caller}: "{_path_text(path)}" is the Python value {leaf}, which looks like a '
                "setting. Pass only the arrays, which equinox.partition(model, equinox.is_array) "
                "returns. If it is to be trained, make it an array."
            )


def refuse_model_state(caller: str, params: PyTree, way_out: str) -> None:
    """Refuse batch statistics and random keys, which would be decayed and never updated."""

    def is_state(node: Any) -> bool:
        return is_key(node) or any(base.__name__ in _NOT_TRAINED for base in type(node).__mro__)

    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_state):
        if is_state(node) or _path_text(path).startswith("batch_stats/"):
            raise TypeError(
                f'{caller}: "{_path_text(path)}" is model state, not a parameter. Split it off, as '
                f"with nnx.split(model, nnx.Param, ...), and {way_out}."
            )


def refuse_objects(caller: str, tree: PyTree) -> None:
    """Refuse leaves that are not arrays, and arrays that a step has used up."""
    flat = FlatTree(tree)
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        if not is_hole(leaf) and not is_array(leaf):
            raise TypeError(
                f'{caller}: "{path}" is a {type(leaf).__name__}, not an array. Pass only the '
                "arrays, which nnx.state or equinox.partition return."
            )
        refuse_donated(caller, leaf)


def refuse_donated(caller: str, leaf: Any) -> None:
    """JAX may crash outright on an array whose buffer has been reused."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return
    # On a CPU, a replica that NumPy has a view of is not donated with the others.
    if leaf.is_deleted() or any(shard.data.is_deleted() for shard in leaf.addressable_shards[1:]):
        raise ValueError(
            f"{caller}: this state was already given to a step, which reused its memory. Use the "
            "state that the step returned. To keep an old one, take jax.tree.map(jnp.copy, state)."
        )
