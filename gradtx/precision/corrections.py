"""A bfloat16 parameter's master weight in one more byte: the next 8 bits of its mantissa."""

import jax
import jax.numpy as jnp

from gradtx.engine.storage import Place
from gradtx.precision.rounding import bits_of, float_of, rounded_at_random


def is_correction(master: jax.Array) -> bool:
    return master.dtype == jnp.int8


def corrected(param: jax.Array, correction: jax.Array) -> jax.Array:
    """The master weight, which is within half a spacing of the parameter, whoever has set that."""
    param = param.astype(jnp.float32)
    weight = float_of(bits_of(param) + (correction.astype(jnp.int32) << 8))
    return jnp.where(jnp.isfinite(param) & (bits_of(jnp.abs(param)) != 0), weight, param)


def correction_of(weight: jax.Array, param: jax.Array) -> jax.Array:
    """What brings the parameter closest to the weight. Both are in float32."""
    return jnp.clip((bits_of(weight) - bits_of(param) + 128) >> 8, -128, 127).astype(jnp.int8)


def split_weight(weight: jax.Array, place: Place, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weight, rounded at random to 24 bits, and the nearest bfloat16. Both are in float32."""
    weight = rounded_at_random(weight, place, seed, 8)
    param = float_of((bits_of(weight) + 2**15) & -(2**16))
    return weight, jnp.where(jnp.isfinite(weight), param, weight)
