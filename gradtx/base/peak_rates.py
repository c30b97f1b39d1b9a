"""How much longer a product takes than one in bfloat16, by an H100's peak rates."""

from typing import Any

import jax
import jax.numpy as jnp

# These peak at 990, 495 and 67 TFLOP/s. A float32 product is in TF32 unless it asks for more.
BFLOAT16, TF32, FLOAT32 = 1.0, 2.0, 990 / 67


def slowdown(dtype: Any, precision: Any) -> float:
    """For a product with operands of this dtype, and with this `precision` parameter."""
    if jnp.dtype(dtype).itemsize < 4:
        return BFLOAT16
    is_full = jax.lax.Precision.HIGHEST in jax.tree.leaves(precision)
    return FLOAT32 if is_full or dtype == jnp.float64 else TF32
