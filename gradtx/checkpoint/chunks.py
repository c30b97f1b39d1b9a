"""The chunks in which an array is stored, and their checksums."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

type Shape = tuple[int, ...]
# A block of an array: its start and stop along each axis.
type Box = tuple[tuple[int, int], ...]

CHUNK_BYTES = 4 << 20


def box_of(index: Iterable[slice], shape: Shape) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def index_of(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """The index of `box` in its array, or in the block `within` of it."""
    origin = [0] * len(box) if within is None else [start for start, _ in within]
    return (*(slice(a - at, b - at) for (a, b), at in zip(box, origin, strict=True)), ...)


def overlap(one: Box, other: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


def chunk_shape(shape: Shape, shard: Shape, itemsize: int) -> Shape:
    """A chunk of about `CHUNK_BYTES` that never spans two shards, and so has one writer."""
    chunk = [max(size, 1) for size in shard]
    for axis, size in enumerate(chunk):
        parts = min(size, math.ceil(math.prod(chunk) * itemsize / CHUNK_BYTES))
        if shard[axis] == shape[axis]:
            chunk[axis] = math.ceil(size / parts)
        else:
            chunk[axis] = size // next((n for n in range(parts, 8 * parts) if size % n == 0), 1)
    return tuple(chunk)


def chunks_in(box: Box, shape: Shape, chunk: Shape) -> Iterator[tuple[int, Box]]:
    """Each chunk that `box` touches, with its number in row-major order."""
    if 0 in shape_of(box):
        return
    ranges = (range(a // n, math.ceil(b / n)) for (a, b), n in zip(box, chunk, strict=True))
    for place in itertools.product(*ranges):
        number, bounds = 0, []
        for i, n, size in zip(place, chunk, shape, strict=True):
            number = number * math.ceil(size / n) + i
            bounds.append((i * n, min(i * n + n, size)))
        yield number, tuple(bounds)


def crc32(array: np.ndarray) -> str:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (bits := jax.dtypes.itemsize_bits(array.dtype)) < 8:
        data = data & np.uint8(2**bits - 1)  # the byte's other bits are anybody's choice
    return f"{zlib.crc32(data.data):08x}"


def batches[T](items: list[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """`items` in runs of about a sixteenth of their bytes, which bounds the memory in flight."""
    budget = min(max(sum(map(nbytes, items)) // 16, CHUNK_BYTES), 4 << 30)
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += nbytes(item)
        if total >= budget:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
