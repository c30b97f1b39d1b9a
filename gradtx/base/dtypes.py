"""Which leaves are trained, and in what precision."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(value: Any) -> bool:
    """Whether JAX takes `value` as an array, or as the description of one."""
    return isinstance(value, int | float | complex) or (
        hasattr(value, "shape") and hasattr(value, "dtype")
    )


def is_trainable(value: Any) -> bool:
    """Floating and complex arrays are trained. Integers, keys and other objects are not."""
    return is_array(value) and _is_inexact(getattr(value, "dtype", value.__class__))


_is_inexact: Any = functools.cache(lambda dtype: jnp.issubdtype(dtype, jnp.inexact))


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_low_precision(value: Any) -> bool:
    """Whether `value` is a floating array with fewer bits than float32."""
    return is_trainable(value) and jnp.result_type(value).itemsize < 4


def wide_dtype(value: Any) -> np.dtype:
    """The dtype in which to compute with `value`: its own, but at least float32."""
    dtype = jnp.result_type(value)
    return dtype if is_trainable(value) and dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(value: Any) -> jax.Array:
    """`value` in at least float32."""
    return jnp.asarray(value, wide_dtype(value))


def widen_tree(tree: Any) -> Any:
    """`tree` with its low-precision leaves in float32, and all others as they are."""
    return jax.tree.map(lambda leaf: widen(leaf) if is_low_precision(leaf) else leaf, tree)


def typed_like(old: Any, new: Any) -> Any:
    """The tree `new` in the dtypes of `old`. Optax may widen a moment on its first step."""

    def cast(before: Any, after: Any) -> Any:
        same = jax.typeof(before).dtype == jax.typeof(after).dtype
        return after if same else jnp.asarray(after, jnp.result_type(before))

    return jax.tree.map(cast, old, new)


def real_dtype(dtype: Any) -> np.dtype:
    """The dtype of the magnitude of a floating or complex dtype."""
    return jnp.finfo(dtype).dtype


def common_dtype(*values: Any) -> np.dtype:
    """The dtype that holds all of `values`, also where the user has asked for strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*values)


def as_float(value: Any) -> jax.Array:
    """A scalar in float32, or in float64 where JAX has that enabled."""
    return jnp.asarray(value, jnp.result_type(float))
