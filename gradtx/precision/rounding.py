"""Stochastic rounding, with draws that follow from an element's place in the whole leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.numerics import divide_or
from gradtx.engine.storage import Place
from gradtx.tree.shards import as_varying


def scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer. Unlike `jax.random`, it fuses into the loop that uses it."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def bits_of(x: jax.Array) -> jax.Array:
    """A float32's bits. For magnitudes, they rise with the value."""
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def float_of(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def draws(like: jax.Array, place: Place, seed: jax.Array, bits: int) -> jax.Array:
    """A uniform integer below `2**bits` for each element of a leaf's shard, or of its factor."""
    position = jnp.zeros_like(like, jnp.uint32)
    for axis, (size, shard, axes) in enumerate(zip(*place, strict=True)):
        # A factor is the same on all devices that share the axis which it lacks.
        if like.shape[axis] == shard and (shard > 1 or as_varying(like, axes) is like):
            position = position * size + jax.lax.broadcasted_iota(jnp.uint32, like.shape, axis)
            position += shard * jax.lax.axis_index(axes).astype(jnp.uint32) if axes else 0
    return (scramble(position + scramble(seed)) >> (32 - bits)).astype(jnp.int32)


def rounded_at_random(x: jax.Array, place: Place, seed: jax.Array, dropped: int) -> jax.Array:
    """A float32 without its last bits: one of two neighbours, the nearer being the likelier."""
    # A carry out of the dropped bits rounds the magnitude up.
    bits = (bits_of(x) + draws(x, place, seed, dropped)) & -(2**dropped)
    return jnp.where(jnp.isfinite(x), float_of(bits), x)


def narrowed_at_random(x: jax.Array, dtype: Any, place: Place, seed: jax.Array) -> jax.Array:
    """`x` in this dtype, with stochastic rounding if that is bfloat16."""
    if dtype == jnp.bfloat16:
        x = rounded_at_random(x.astype(jnp.float32), place, seed, 16)
    return x.astype(dtype)


def added_at_random(x: jax.Array, change: jax.Array, place: Place, seed: jax.Array) -> jax.Array:
    """`x + change`, right on average even where `change` is too small to alter a float32 `x`."""
    if x.dtype == jnp.complex64:
        parts = (added_at_random(of(x), of(change), place, seed) for of in (jnp.real, jnp.imag))
        return jax.lax.complex(*parts)
    nearest = x + change
    if x.dtype != jnp.float32:
        return nearest
    spacing = float_of(bits_of(jnp.maximum(jnp.abs(x), jnp.abs(nearest))) & (255 << 23)) * 2.0**-23
    chance = draws(x, place, seed, 24).astype(jnp.float32) * 2.0**-24
    steps = divide_or(0, change, spacing)
    whole = jnp.floor(steps)
    rounded = x + spacing * jnp.where(chance < steps - whole, whole + 1, whole)
    # The derivative stays that of the sum.
    return nearest + jax.lax.stop_gradient(jnp.where(jnp.isfinite(nearest), rounded - nearest, 0))
