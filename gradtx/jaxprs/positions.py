"""Operations whose result depends on an example's position in the batch.

Those are `arange`, random draws, and indexing by `arange`. A microbatch computes its own rows of
them directly, so that a dropout mask is the whole batch's and yet never exists for the whole batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from gradtx.jaxprs.comparison import Comparison
from gradtx.jaxprs.graph import Node, Value
from gradtx.jaxprs.interpreter import bind, context_of
from gradtx.tree.shards import as_varying, varying_axes

_KEEP_VALUES = ("broadcast_in_dim", "convert_element_type", "pvary", "reshape", "squeeze")

# Computes a node for a microbatch, given its first example's position and the result's width.
type Run = Callable[[jax.Array, Fraction, Sequence[jax.Array]], list[jax.Array]]


def is_zero(value: Value) -> bool:
    while value.is_made_by(*_KEEP_VALUES):
        value = value.sources[0]
    return _is_concrete(value) and not np.any(np.asarray(value.constant))


def _is_concrete(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.core.Tracer)


def is_position(value: Value, axes: Mapping[Value, int]) -> bool:
    """Whether each entry is its own index along the example axis."""
    if value not in axes:
        return False
    axis, sources = axes[value], value.sources
    if _is_concrete(value):
        rows = np.moveaxis(np.asarray(value.constant), axis, -1)
        return bool(np.all(rows == np.arange(value.shape[axis])))
    if value.node is None or not jnp.issubdtype(value.aval.dtype, jnp.integer):
        return False
    if value.aval.dtype.itemsize < 4:
        return False
    if value.is_made_by("iota"):
        return value.node.eqn.params["dimension"] == axis
    if value.is_made_by("select_n") and sources[0].is_made_by("lt"):  # JAX wraps negative indices
        index, bound = sources[0].sources
        return index is sources[1] and is_zero(bound) and is_position(index, axes)
    if value.is_made_by("reshape") and math.prod(value.shape) != value.shape[axis]:
        return False
    return (
        value.is_made_by(*_KEEP_VALUES)
        and is_position(sources[0], axes)
        and sources[0].shape[axes[sources[0]]] == value.shape[axis]
    )


def columns_of(indices: Value) -> list[Value]:
    """The arrays that were joined into the indices of a gather or a scatter."""
    node = indices.node
    is_joined = indices.is_made_by("concatenate") and node is not None
    if node and is_joined and node.eqn.params["dimension"] == len(indices.shape) - 1:
        return list(node.inputs)
    return [indices]


def with_own_rows(node: Node, comparison: Comparison, column: int) -> Run:
    """A gather or a scatter whose indices in `column` count from the microbatch's first row."""
    indices = node.inputs[1]
    count = indices.shape[-1] - 1

    def run(first: jax.Array, width: Fraction, args: Sequence[jax.Array]) -> list[jax.Array]:
        twin, shape = comparison.twins[node], (*comparison.part_shape(indices)[:-1], 1)
        columns = list(args[1 : 1 + count])
        with context_of(twin):
            rows = jax.lax.broadcasted_iota(indices.aval.dtype, shape, comparison.axes[indices])
            columns.insert(column, rows)
            own = as_varying(jnp.concatenate(columns, -1), tuple(varying_axes(args[0])))
        return bind(twin, [args[0], own, *args[1 + count :]], **comparison.resized(node) or {})

    return run


def _positions(
    value: Value, comparison: Comparison, first: jax.Array, width: Fraction
) -> jax.Array:
    """The indices of a microbatch's entries along the whole example axis, in an array's shape."""
    sizes, shape = comparison.sizes, comparison.part_shape(value)
    index = jax.lax.broadcasted_iota(jnp.uint32, shape, comparison.axes[value])
    # The microbatches take turns, each with a run of entries.
    run = np.uint32(int(width * sizes.run))
    period = np.uint32(int(width * sizes.run * sizes.whole / sizes.part))
    start = jnp.asarray(first, jnp.uint32) // width.denominator * width.numerator
    return index // run * period + index % run + start


def iota(node: Node, comparison: Comparison) -> Run:
    def run(first: jax.Array, width: Fraction, args: Sequence[jax.Array]) -> list[jax.Array]:
        with context_of(comparison.twins[node]):
            (result,) = node.outputs
            return [_positions(result, comparison, first, width).astype(result.aval.dtype)]

    return run


def draws(node: Node, comparison: Comparison) -> Run | None:
    """Threefry's bits or keys are a hash of the key and their own index in the flattened array."""
    (key,), (result,) = node.inputs, node.outputs
    axis, rank = comparison.axes[result], len(key.shape)
    rows, row_length = math.prod(result.shape[rank : axis + 1]), math.prod(result.shape[axis + 1 :])
    if not jax.threefry_partitionable.value or max(rows, row_length) >= 2**32:
        return None
    is_final = comparison.sizes.is_final
    if not is_final and rows > result.shape[axis]:  # the index would depend on the batch size
        return None

    def flat_index(axes: range) -> Any:
        shape = comparison.part_shape(result)
        index: Any = np.uint32(0)
        for own in axes:
            step = jax.lax.broadcasted_iota(jnp.uint32, shape, own)
            index = index * np.uint32(result.shape[own]) + step
        return index

    def run(first: jax.Array, width: Fraction, args: Sequence[jax.Array]) -> list[jax.Array]:
        with context_of(comparison.twins[node]):
            row = flat_index(range(rank, axis)) * np.uint32(result.shape[axis])
            row = row + _positions(result, comparison, first, width)
            within = flat_index(range(axis + 1, len(result.shape)))
            low = row * np.uint32(row_length) + within
            high = low & np.uint32(0)  # under `vmap`, the hash needs both words batched
            if rows * row_length > 2**32 or not is_final:
                high = _high_word(row, row_length) + (low < within).astype(jnp.uint32)
            halves = jnp.unstack(jax.random.key_data(args[0]), axis=-1)
            words = [jax.lax.broadcast_in_dim(half, low.shape, range(rank)) for half in halves]
            varying = tuple(varying_axes(words[0]) | varying_axes(low))
            hashes = threefry2x32_p.bind(*(as_varying(x, varying) for x in (*words, high, low)))
            a, b = (as_varying(x, varying) for x in hashes)  # the primitive's type leaves that out
            if node.name == "random_split":
                return [jax.random.wrap_key_data(jnp.stack([a, b], -1), impl="threefry2x32")]
            dtype = result.aval.dtype
            if dtype.itemsize == 8:
                return [a.astype(dtype) << 32 | b.astype(dtype)]
            return [(a ^ b).astype(dtype)]

    return run


def _high_word(x: jax.Array, factor: int) -> jax.Array:
    """The upper 32 bits of `x * factor`, with no 64-bit type, which JAX may have turned off."""
    (a, b), (c, d) = (x >> 16, x & 0xFFFF), np.uint32(divmod(factor, 2**16))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)
