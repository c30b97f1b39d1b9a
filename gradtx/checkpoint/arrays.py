"""Moving chunks between host memory and an Orbax PyTree checkpoint.

Orbax lays out the tree, configures TensorStore and merges the processes' files. Its own array
handler never shows the bytes that it moves, and holds all of them at once, so the chunks pass
through here: each gets a checksum, and only a fraction of the state is in flight.
"""

import asyncio
import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from gradtx.checkpoint import chunks
from gradtx.checkpoint.agreement import is_primary
from gradtx.checkpoint.chunks import Box
from gradtx.checkpoint.leaves import empty_block
from gradtx.checkpoint.location import read_spec
from gradtx.checkpoint.manifest import Damage, Entry
from gradtx.tree import Keys

# A batch of chunks becomes several files, which a bucket takes side by side.
_FILE_BYTES = 64 << 20


@dataclasses.dataclass
class Outgoing:
    """An array to store, with this process's blocks of it. Writing fills in `checksums`."""

    entry: Entry
    blocks: dict[Box, np.ndarray]
    checksums: dict[int, str] = dataclasses.field(default_factory=dict)


class _ChunkWriter(ocp.type_handlers.NumpyHandler):
    """Other readers see NumPy arrays, which they can restore under any sharding."""

    async def serialize(self, values: Sequence[Outgoing], infos: Any, args: Any = None) -> list:
        stores = await asyncio.gather(*map(_create, (value.entry for value in values), infos))
        pieces = [
            (value, store, number, box, block[chunks.index_of(box, within=at)])
            for value, store in zip(values, stores, strict=True)
            for at, block in value.blocks.items()
            for number, box in chunks.chunks_in(at, value.entry.shape, value.entry.chunk)
        ]
        for batch in chunks.batches(pieces, lambda piece: piece[-1].nbytes):
            transaction = ts.Transaction(atomic=True)
            for value, store, _, box, data in batch:
                view = store.with_transaction(transaction)[chunks.index_of(box)]
                bits = data.view(value.entry.stored_dtype)
                await view.write(bits, can_reference_source_data_indefinitely=True)
            commit = transaction.commit_async()
            for value, _, number, _, data in batch:
                value.checksums[number] = chunks.crc32(data)
            await commit
        return []


async def _create(entry: Entry, info: Any) -> ts.TensorStore:
    spec = ocp.type_handlers.get_json_tspec_write(
        info.replace(ocdbt_target_data_file_size=_FILE_BYTES),
        use_ocdbt=True,
        global_shape=entry.shape,
        local_shape=entry.chunk,
        dtype=entry.stored_dtype,
        process_index=ocp.multihost.process_index(),
    )
    spec["metadata"]["chunks"] = entry.chunk
    # The merge refuses a file that two processes wrote.
    creates = is_primary()
    return await ts.open(
        spec, open=True, create=creates, assume_metadata=not creates, context=info.ts_context
    )


def _handler() -> Any:
    # Orbax warns of a registry that has nothing for JAX's arrays.
    handlers = (Outgoing, _ChunkWriter()), (jax.Array, ocp.type_handlers.ArrayHandler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    # Weights hardly compress, and compressing them takes most of a save's time.
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)


def write(folder: epath.Path, arrays: Iterable[Outgoing]) -> None:
    tree: dict[str, Any] = {}
    for array in arrays:
        *parents, last = array.entry.name
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = array
    if tree:
        _handler().save(folder, args=ocp.args.PyTreeSave(tree))


def merge(folder: epath.Path) -> None:
    """Index the files of all processes, once all have written."""
    _handler().finalize(folder)


def stored_names(paths: Iterable[Keys]) -> list[Keys]:
    """The paths, each with a suffix where Orbax, which joins keys by dots, would confuse two."""
    names = [path or ("value",) for path in paths]
    originals, taken = {".".join(name) for name in names}, {""}
    for position, name in enumerate(names):
        # A chunk's key is its array's name, a slash and its place.
        text, suffix = ".".join(name), ""
        if text in taken or text.rpartition("/")[0] in originals or text.endswith("/"):
            suffix = f"~{position}"
            while text + suffix in originals:
                suffix += "~"
        taken.add(text + suffix)
        names[position] = (*name[:-1], name[-1] + suffix)
    return names


class Reader:
    """Reads parts of one checkpoint's arrays, and compares each chunk with its checksum."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._context = folder, ocp.type_handlers.get_ts_context(use_ocdbt=True)

    def read(self, wanted: list[tuple[Entry, set[Box]]]) -> Iterator[dict[Box, np.ndarray]]:
        """The given blocks of each array, in turn."""
        with self._pool(wanted) as pool:
            for batch in chunks.batches(wanted, lambda each: _nbytes(*each)):
                blocks = [{b: empty_block(b, e.value_dtype) for b in boxes} for e, boxes in batch]
                self._visit(pool, batch, blocks)
                yield from blocks

    def verify(self, wanted: list[tuple[Entry, set[Box]]]) -> None:
        with self._pool(wanted) as pool:
            self._visit(pool, wanted, [{}] * len(wanted))

    def _pool(self, wanted: list[tuple[Entry, set[Box]]]) -> concurrent.futures.Executor:
        total = sum(_nbytes(*each) for each in wanted)
        sizes = (math.prod(e.chunk or e.shape) * e.value_dtype.itemsize for e, _ in wanted)
        workers = total // (32 * max(1, *sizes, 1))
        return concurrent.futures.ThreadPoolExecutor(min(max(workers, 2), 64), "gradtx-read")

    def _open(self, entry: Entry) -> Any:
        spec = read_spec(self._folder, ".".join(entry.name), self._context, use_ocdbt=True)
        return ts.open(spec, read=True, context=self._context)

    def _visit(
        self,
        pool: concurrent.futures.Executor,
        wanted: list[tuple[Entry, set[Box]]],
        blocks: list[dict[Box, np.ndarray]],
    ) -> None:
        tasks: list[Callable[[], None]] = []
        opening = [self._open(e) if boxes and all(e.shape) else None for e, boxes in wanted]
        for (entry, boxes), future, into in zip(wanted, opening, blocks, strict=True):
            if future is not None:
                tasks += _tasks(entry, future.result(), boxes, into)
        for _ in pool.map(lambda task: task(), tasks):
            pass


def _nbytes(entry: Entry, boxes: set[Box]) -> int:
    return sum(math.prod(chunks.shape_of(box)) for box in boxes) * entry.value_dtype.itemsize


def _tasks(
    entry: Entry, store: ts.TensorStore, boxes: set[Box], into: dict[Box, np.ndarray]
) -> list[Callable[[], None]]:
    path = "/".join(entry.path)
    if (store.shape, store.dtype.numpy_dtype) != (entry.shape, entry.stored_dtype):
        raise Damage(f'"{path}" has another shape or dtype than its manifest says')
    users: dict[tuple[int, Box], list[Box]] = {}
    for box in boxes:
        for chunk in chunks.chunks_in(
            box, entry.shape, store.chunk_layout.read_chunk_template.shape
        ):
            users.setdefault(chunk, []).append(box)

    def task(number: int, chunk: Box) -> Callable[[], None]:
        def run() -> None:
            data = store[chunks.index_of(chunk)].read().result().view(entry.value_dtype)
            is_checked = entry.word_sum is None
            if is_checked and chunks.crc32(data) != entry.crc32[8 * number : 8 * number + 8]:
                raise Damage(f'"{path}" does not match its checksum')
            for box in users[number, chunk] if into else ():
                common = chunks.overlap(box, chunk)
                into[box][chunks.index_of(common, box)] = data[chunks.index_of(common, chunk)]

        return run

    return [task(*chunk) for chunk in sorted(users)]
