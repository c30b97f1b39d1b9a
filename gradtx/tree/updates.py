"""Adding updates to parameters."""

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_array, is_trainable
from gradtx.tree.paths import FlatTree


@jax.jit
def _add(param: jax.Array, update: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return (param + update).astype(param.dtype)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`params + updates`, in the dtypes of `params`.

    Integer leaves, and leaves whose update is None, stay as they are.

    Examples:
        >>> float(gradtx.apply_updates({"w": 1.0}, {"w": -0.25})["w"])
        0.75
    """
    flat, steps = FlatTree(params), FlatTree(updates)
    for keys, path, step in zip(steps.keys, steps.paths, steps.leaves, strict=True):
        if is_array(step) and flat.get(keys) is None:
            raise ValueError(
                f'apply_updates: there is an update for "{path}" but no such parameter. '
                "Pass the first of the two results of update."
            )
    moved = {}
    for keys, path, param in zip(flat.keys, flat.paths, flat.leaves, strict=True):
        if not is_trainable(param):
            continue
        if steps.covering(keys) is None:
            raise ValueError(f'apply_updates: "{path}" has no update. Use None to keep a leaf.')
        step = steps.get(keys)
        if step is None or jnp.result_type(step) == jax.dtypes.float0:
            continue
        if jnp.shape(step) != jnp.shape(param):
            raise ValueError(
                f'apply_updates: the update of "{path}" has shape {jnp.shape(step)} but the '
                f"parameter has {jnp.shape(param)}. Make them equal."
            )
        moved[keys] = _add(param, step)
    return flat.replace(moved)
