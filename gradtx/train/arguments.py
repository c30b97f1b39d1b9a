"""Making what users hand to `data_parallel` fit for a compiled step."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_array, is_key, typed_like
from gradtx.combinators.scaled_loss import LossScalingState
from gradtx.engine.declarations import declaration_of, find_states, instances
from gradtx.sharding.hosts import put
from gradtx.train.parameters import refuse_model_state, refuse_objects, refuse_settings
from gradtx.tree import FlatTree
from gradtx.tree.paths import require_alike


def shape_of(leaf: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    described = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    dtype = jax.dtypes.canonicalize_dtype(described.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(described.shape, dtype, sharding=sharding)


def checked_model(params: PyTree, model_state: PyTree, key: Any) -> tuple[PyTree, ...]:
    refuse_settings("data_parallel", params)
    refuse_model_state("data_parallel", params, "pass it to init as model_state=")
    refuse_objects("data_parallel", {"params": params, "model_state": model_state, "key": key})
    given = params, model_state, key
    return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf), given)


def in_place_of(params: PyTree, others: PyTree) -> PyTree:
    """`others`, with the boxes and dtypes of `params`."""
    refuse_objects("data_parallel", others)
    own, given = FlatTree(params), FlatTree(others)
    with checks.blaming("data_parallel"):
        trees = {"the state": own.arrays(), "params": given.arrays()}
        require_alike(trees, "Pass parameters of the state's model.")
    return typed_like(params, own.replace(given.arrays()))


def refuse_first_rate(opt_state: Any) -> None:
    """The optimizer's own check of its schedule could not run inside the compiled `init`."""
    for _, state in find_states(opt_state, declaration_of):
        for field in declaration_of(state).fields("learning_rate"):  # type: ignore[union-attr]
            if not checks.is_traced(rate := getattr(state, field)):
                with checks.blaming("data_parallel"):
                    checks.rate("the learning rate at step 0", np.asarray(rate))


def refuse_loss_scaling(opt_state: Any) -> None:
    if instances(opt_state, LossScalingState):
        raise ValueError(
            "data_parallel: tx has with_loss_scaling, but the step already scales the loss. Remove "
            "with_loss_scaling, and pass any settings as loss_scaling=."
        )


def _buffer(array: jax.Array) -> int:
    return (
        (jax.random.key_data(array) if is_key(array) else array)
        .addressable_data(0)
        .unsafe_buffer_pointer()
    )


def donatable(leaves: Sequence[Any], shardings: Sequence[NamedSharding]) -> list[Any]:
    """A state's arrays where they belong, each with a buffer of its own, as tied weights lack."""
    if checks.is_traced(*leaves):
        return list(leaves)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError(
            "data_parallel: this state has only shapes, as restore returns them if there is no "
            "checkpoint. Make one with init, from the parameters or a function that returns them."
        )
    placed, seen = [], set()
    for leaf, sharding in zip(leaves, shardings, strict=True):
        if not isinstance(leaf, jax.Array) or jax.typeof(leaf).weak_type:
            leaf = np.array(leaf, jax.typeof(leaf).dtype)
        leaf = put(leaf, sharding)
        if leaf.size and _buffer(leaf) in seen:
            leaf = jnp.copy(leaf)
        seen.add(_buffer(leaf))
        placed.append(leaf)
    return placed


def checked_keywords(loss_args: Any, tx_args: Any, mesh: Mesh, donated: Sequence[Any]) -> list[Any]:
    """Both as dicts of arrays on the mesh, none of which the step will use up."""
    if loss_args is None and tx_args is None:
        return [{}, {}]
    used_up = set(map(id, donated))

    def placed(path: Any, leaf: Any) -> Any:
        if not is_array(leaf):
            raise TypeError(
                f"data_parallel: {path[0].key}{jax.tree_util.keystr(path[1:])} is {leaf!r}, not a "
                "number or an array. Bind settings with functools.partial."
            )
        refuse_objects("data_parallel", leaf)
        if not isinstance(leaf, jax.Array) or checks.is_traced(leaf):
            return leaf
        if getattr(leaf.sharding, "mesh", None) != mesh:
            return put(leaf, NamedSharding(mesh, jax.P()))
        return jnp.copy(leaf) if id(leaf) in used_up else leaf

    given = {"loss_args": loss_args, "tx_args": tx_args}
    for name, keywords in given.items():
        if not isinstance(keywords, Mapping | None):
            raise TypeError(f"data_parallel: {name} must be a dict of keywords, not {keywords!r}.")
    given = jax.tree.map_with_path(placed, {name: dict(each or {}) for name, each in given.items()})
    return [given["loss_args"], given["tx_args"]]
