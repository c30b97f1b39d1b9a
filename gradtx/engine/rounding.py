"""Rounding to bfloat16 that is right on average."""

import jax
import jax.numpy as jnp
import numpy as np


def scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer. Unlike `jax.random`, it fuses into the loop that uses it."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def round_stochastically(x: jax.Array, seed: jax.Array) -> jax.Array:
    """One of the two bfloat16 neighbours of `x`, the nearer being the likelier."""
    x = x.astype(jnp.float32)
    position = jnp.zeros_like(x, jnp.uint32)
    for axis, size in enumerate(x.shape):
        position = position * size + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    noise = scramble(position + scramble(seed)) >> 16
    # bfloat16 is the upper half of a float32, so a carry out of the lower half rounds up.
    bits = (jax.lax.bitcast_convert_type(x, jnp.uint32) + noise) & np.uint32(0xFFFF0000)
    rounded = jax.lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(jnp.isfinite(x), rounded, x).astype(jnp.bfloat16)
