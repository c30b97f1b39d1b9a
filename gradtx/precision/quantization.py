"""Moments as 8-bit floats, in groups that share a power of two.

A code has four bits of mantissa, and three of exponent beside a sign. In a group with no negative
value, the sign's bit extends the exponent. So a new scale moves the range but not the grid, and a
value that has not changed is not rounded again.

Signs are read from the bits. XLA would share a float32 zero of the leaf's shape with the start of
a sum over microbatches, and keep it in memory.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.checks import is_traced
from gradtx.engine.storage import Place, Quantized
from gradtx.precision.rounding import bits_of, draws, float_of
from gradtx.tree.shards import Split, as_varying, spec_of, split_of, with_auto_axes, zeros_of

GROUP = 32
_DROPPED = 19  # of float32's 23 bits of mantissa
_BINADE = 2**23
_ONE, _EIGHT, _INFINITY = 127 * _BINADE, 130 * _BINADE, 255 * _BINADE
_LARGEST = _INFINITY - 2**_DROPPED


def group_axis(shape: tuple[int, ...]) -> int:
    """The last axis that holds a whole group, or else the longest."""
    return max(range(len(shape)), key=lambda axis: (min(shape[axis], GROUP), axis))


def scales_split(shape: tuple[int, ...], split: Split, sizes: Mapping[Any, int]) -> Split:
    """Scales are sharded like their leaf, unless that would cut through a group."""
    axis = group_axis(shape)
    is_cut = shape[axis] % (GROUP * math.prod(sizes[name] for name in split[axis]))
    return tuple(() if is_cut and a == axis else axes for a, axes in enumerate(split))


class _Groups:
    """Goes between the elements of a leaf's shard and its groups."""

    def __init__(self, place: Place) -> None:
        self._axis = axis = group_axis(place.shape)
        self._length, self._mapped = place.shard[axis], place.split[axis]
        self._is_cut = self._length < place.shape[axis] and self._length % GROUP != 0
        self._count = math.ceil((place.shape if self._is_cut else place.shard)[axis] / GROUP)

    def _index(self) -> tuple[Any, ...]:
        """Each element's group, among those of the whole leaf."""
        first = self._length * jax.lax.axis_index(self._mapped)
        return *[slice(None)] * self._axis, (first + jnp.arange(self._length)) // GROUP

    def max(self, x: jax.Array) -> jax.Array:
        """Each group's maximum, which may be raised to 0."""
        axis, count = self._axis, self._count
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if self._is_cut:
            own = jnp.zeros((*before, count, *after), x.dtype).at[self._index()].max(x)
            return jax.lax.pmax(as_varying(own, self._mapped), self._mapped)

        def grouped(x: jax.Array) -> jax.Array:
            return x.reshape(*before, x.shape[axis] // GROUP, GROUP, *after).max(axis + 1)

        def padded() -> jax.Array:
            ends = [(0, (count * GROUP - self._length) * (a == axis)) for a in range(x.ndim)]
            return grouped(jnp.pad(x, ends))

        def in_two() -> jax.Array:
            full = jax.lax.slice_in_dim(x, 0, (count - 1) * GROUP, axis=axis)
            rest = jax.lax.slice_in_dim(x, (count - 1) * GROUP, None, axis=axis)
            return jnp.concatenate([grouped(full), rest.max(axis, keepdims=True)], axis)

        if self._length % GROUP == 0:
            return grouped(x)
        # Padding keeps a GPU to one pass, but a CPU's kernel from being vectorised.
        return jax.lax.platform_dependent(cpu=in_two, default=padded)

    def spread(self, x: jax.Array) -> jax.Array:
        if self._is_cut:
            return x[self._index()]
        return jax.lax.slice_in_dim(
            jnp.repeat(x, GROUP, self._axis), 0, self._length, 1, self._axis
        )


def _scales(x: jax.Array, groups: _Groups) -> jax.Array:
    """The value of code 1. It is negative in a group with signs, and NaN in one with a NaN."""
    # As signed integers the largest positive value wins, and as unsigned ones the lowest negative.
    bits = bits_of(x)
    highest, lowest = groups.max(bits), groups.max(bits.astype(jnp.uint32)).astype(jnp.int32)
    top, is_signed = jnp.maximum(highest, lowest & (2**31 - 1)), lowest < 0
    # The largest value must fit even if it is rounded up.
    binade = (jnp.minimum(top, _LARGEST) + 2**_DROPPED - 1) // _BINADE
    unit = float_of(jnp.maximum(binade - jnp.where(is_signed, 10, 18), 1) * _BINADE)
    return jnp.where(top > _INFINITY, jnp.nan, jnp.where(is_signed, -unit, unit))


def _largest_code(scales: jax.Array) -> jax.Array:
    return jnp.where(bits_of(scales) < 0, 127, 255)


def _encode(
    x: jax.Array, seed: jax.Array, scales: Any, place: Place, is_divisor: bool
) -> Quantized:
    groups = _Groups(place)
    scales = _scales(x, groups) if scales is None else scales.astype(jnp.float32)
    largest = groups.spread(_largest_code(scales))
    units = jnp.abs(x) * groups.spread(float_of(2 * _ONE - bits_of(jnp.abs(scales))))
    # The first 16 codes are evenly spaced, like subnormal numbers, and borrow the range from 8.
    fixed = bits_of(jnp.maximum(units, units * 0.5 + 8)) - _EIGHT
    code = (fixed + draws(x, place, seed, _DROPPED)) >> _DROPPED
    least = jnp.clip(bits_of(x), 0, largest >> 7) if is_divisor else 0
    code = jnp.clip(code, least, largest)
    sign = (bits_of(x) >> 24) & (255 - largest)
    return Quantized((code | sign).astype(jnp.uint8), scales.astype(jnp.bfloat16))


def _decode(stored: Quantized, place: Place) -> jax.Array:
    groups, scales = _Groups(place), stored.scales.astype(jnp.float32)
    byte = stored.codes.astype(jnp.int32)
    code = byte & groups.spread(_largest_code(scales))
    units = float_of((code << _DROPPED) + _EIGHT)
    magnitude = jnp.minimum(units, 2 * units - 16) * groups.spread(jnp.abs(scales))
    return float_of(bits_of(magnitude) | (byte - code) << 24)


def _on_any_mesh(function: Callable[..., Any], like: jax.Array, with_scales: bool) -> Any:
    """On an Explicit mesh, JAX would refuse to pad or regroup a sharded axis."""
    sharding = jax.typeof(like).sharding
    of_scales = scales_split(like.shape, split_of(sharding.spec, like.ndim), sharding.mesh.shape)
    specs = Quantized(sharding.spec, spec_of(of_scales))
    return with_auto_axes(function, sharding.mesh, specs if with_scales else sharding.spec)


@functools.partial(jax.jit, static_argnames=("place", "is_divisor"))
def quantize(
    x: jax.Array, place: Place, seed: Any, scales: Any = None, *, is_divisor: bool = True
) -> Quantized:
    """A float32 array in 8 bits, rounded at random, under `scales` if those are known.

    In a divisor, such as a second moment, no positive value is rounded to 0.
    """
    encode = functools.partial(_encode, place=place, is_divisor=is_divisor)
    with jax.numpy_dtype_promotion("standard"):
        return _on_any_mesh(encode, x, True)(x, seed, scales)


def quantize_full(x: jax.Array, value: Any, place: Place) -> Quantized:
    """`quantize` for an array whose elements are all `value`."""
    seed = np.uint32(0)
    stored = quantize(x, place, seed)
    if not is_traced(x) or jnp.ndim(value):
        return stored
    # XLA would reduce a constant while it compiles, which takes seconds for a million elements.
    (scale,) = quantize(jnp.full(1, value, jnp.float32), Place.whole((1,)), seed).scales
    return quantize(x, place, seed, zeros_of(jax.typeof(stored.scales)) + scale)


@functools.partial(jax.jit, static_argnames="place")
def dequantize(stored: Quantized, place: Place) -> jax.Array:
    return _on_any_mesh(functools.partial(_decode, place=place), stored.codes, False)(stored)


def in_full(stored: Any) -> Any:
    """A whole moment as an array, whatever its format."""
    if isinstance(stored, Quantized):
        return dequantize(stored, Place.whole(stored.codes.shape))
    return stored
