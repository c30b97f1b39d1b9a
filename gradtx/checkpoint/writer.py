"""One save, from the copy of the state to the removal of older checkpoints.

A program may be killed at any moment, so a whole checkpoint must exist at every moment. The order
of a save ensures that:

1. Each process copies its shards to the host. Training can then go on.
2. The first process claims the directory, and all write their shards into a new folder.
3. The first process writes the manifest with everyone's checksums, and commits the folder.
4. Each process reads back what it wrote. If that fails, the new folder is removed.
5. Only then are older checkpoints removed.

A folder that was never committed is ignored by `restore`, and removed by the next save. `on_all`
and `on_primary` run one step on those processes, and raise any one's error in all of them.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from typing import Any

import jax

from gradtx.base import PyTree, checks
from gradtx.checkpoint import (
    arrays,
    chunks,
    files,
    folders,
    lease,
    leaves,
    lineage,
    location,
    manifest,
)
from gradtx.checkpoint.agreement import is_primary, on_all, on_primary
from gradtx.checkpoint.arrays import Outgoing
from gradtx.checkpoint.manifest import Entry, Manifest
from gradtx.tree import FlatTree

# How long a network file system may take to show one host's new file to another.
VISIBILITY_SECONDS = 60.0


class Save:
    """Making one holds up training. `run` does the rest, in another thread."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: PyTree,
        step: int | None,
        *,
        keep: int | None,
        for_good: bool,
    ) -> None:
        self._step, self._keep, self._for_good = step, keep, for_good
        calls = on_all(lambda: self._take(directory, state))
        for what in calls[0]:
            different = next((call for call in calls if call[what] != calls[0][what]), None)
            checks.require(
                different is None,
                f"the processes give different {what}: {calls[0][what]} and "
                f"{different and different[what]}. All must make the same call.",
            )
        # Before the claim, so that a refused program does not block the directory's own run.
        self._continues = on_primary(lambda: lineage.continues_latest(self._directory, step))
        with self._storage():
            token, self.number = on_primary(self._claim)
            if token and jax.process_count() > 1:
                on_all(lambda: self._see(token))
        self._folder = self._directory / folders.name(self.number, step)

    def _take(self, directory: str | os.PathLike[str], state: PyTree) -> dict[str, Any]:
        self._directory = location.parse(directory)
        self._snapshots = leaves.snapshots(leaves.leaves_of(FlatTree(state)))
        checks.require(self._snapshots, "state has no arrays. Call save(directory, state).")
        tree = repr([(k, s.is_local or s[:3]) for k, s in self._snapshots.items()])
        digest = hashlib.sha256(tree.encode()).hexdigest()[:12]
        return {
            "directories": str(self._directory),
            "steps": self._step,
            "trees": f"{len(self._snapshots)} leaves with the digest {digest}",
        }

    @contextlib.contextmanager
    def _storage(self) -> Iterator[None]:
        """TensorStore raises a ValueError for a full disk, as for all else."""
        try:
            yield
        except ValueError as error:
            raise OSError(f"save: writing to {self._directory} failed: {error}") from error

    def _claim(self) -> tuple[str | None, int]:
        if not location.is_bucket(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
        is_new = lease.claim(self._directory)
        if not self._continues:
            lineage.keep_all(self._directory)
        return lease.token() if is_new else None, folders.next_number(self._directory)

    def _see(self, token: str) -> None:
        deadline = time.monotonic() + VISIBILITY_SECONDS
        while lease.holder(self._directory) != token:
            if time.monotonic() > deadline:
                raise OSError(
                    f"save: the processes do not share {self._directory}: each host has its own "
                    "folder of that name. Use a network file system or a bucket."
                )
            time.sleep(0.2)

    def run(self) -> None:
        try:
            with self._storage():
                self._write_and_commit()
            lineage.note_save(folders.Folder(self.number, self._step, self._folder))
            if (keep := self._keep) is not None:
                with self._storage():
                    on_primary(lambda: self._remove_older(keep))
        except Exception as error:
            error.add_note(f"This was the save of {self._folder}.")
            raise
        finally:
            self._snapshots.clear()

    def _write_and_commit(self) -> None:
        try:
            outgoing = self._lay_out(on_all(self._describe_local_values))
            on_primary(self._create)
            reports = on_all(lambda: self._write(outgoing), gather=is_primary())
            written = [(position, set(each.blocks)) for position, each in enumerate(outgoing)]
            entries = [each.entry for each in outgoing]
            for each in outgoing:
                each.blocks.clear()
            # Committed before it is read back, because a preempted job may have no time for that.
            on_primary(lambda: self._commit(entries, reports))
        except Exception:
            self._discard()
            raise
        try:
            on_all(lambda: self._read_back(written))
        except (OSError, ValueError):
            self._discard()
            raise

    def _describe_local_values(self) -> list[tuple[chunks.Shape, str, str]]:
        if jax.process_count() == 1:
            return [(s.shape, s.dtype, "") for s in self._snapshots.values() if s.is_local]
        return [
            (s.shape, s.dtype, hashlib.sha256(block.tobytes()).hexdigest())
            for s in self._snapshots.values()
            if s.is_local
            for block in s.blocks.values()
        ]

    def _lay_out(self, local_values: list[list[Any]]) -> list[Outgoing]:
        """The arrays to store. A value that differs between processes becomes one for each."""
        versions, outgoing = zip(*local_values, strict=True), []

        def add(entry: Entry, shard: chunks.Shape, blocks: dict[Any, Any]) -> None:
            chunk = chunks.chunk_shape(entry.shape, shard, entry.value_dtype.itemsize)
            outgoing.append(Outgoing(entry._replace(chunk=chunk), blocks))

        for path, (shape, dtype, shard, blocks, is_local, weak) in self._snapshots.items():
            values = next(versions) if is_local else ()
            entry = Entry(path, path, shape, dtype, weak=weak or None)
            if len(set(values)) <= 1:
                add(entry, shard, blocks if is_primary() or not is_local else {})
                continue
            for process, (shape, dtype, _) in enumerate(values):
                name = (*path, f"process_{process}")
                entry = entry._replace(name=name, shape=shape, dtype=dtype, process=process)
                add(entry, shape, blocks if process == jax.process_index() else {})
        for each, name in zip(
            outgoing, arrays.stored_names(each.entry.name for each in outgoing), strict=True
        ):
            each.entry = each.entry._replace(name=name)
        self._snapshots.clear()
        return outgoing

    def _create(self) -> None:
        lease.renew(self._directory)
        folders.remove_leftovers(self._directory)
        if not location.is_bucket(self._directory):
            (self._folder / folders.ARRAYS).mkdir(parents=True)

    def _write(self, outgoing: list[Outgoing]) -> tuple[list[dict[int, str]], dict[str, Any]]:
        folder = self._folder / folders.ARRAYS
        # Orbax refuses an empty array, of which the manifest says all there is to say.
        arrays.write(folder, (each for each in outgoing if all(each.entry.shape)))
        return [each.checksums for each in outgoing], files.data_files(folder, jax.process_index())

    def _commit(self, entries: list[Entry], reports: list[Any]) -> None:
        folder = self._folder
        for position, entry in enumerate(entries):
            found = {n: crc for sums, _ in reports for n, crc in sums[position].items()}
            every = chunks.chunks_in(chunks.whole(entry.shape), entry.shape, entry.chunk)
            entries[position] = entry._replace(crc32="".join(found[n] for n, _ in every))
        record = {name: size for _, sizes in reports for name, size in sizes.items()}
        if any(entry.crc32 for entry in entries):
            arrays.merge(folder / folders.ARRAYS)
            record |= files.index_files(folder / folders.ARRAYS)
        if self._for_good:
            folders.keep_for_good(folder)
        lease.renew(self._directory)
        manifest.write(folder, Manifest(entries, record, jax.process_count()), self._step)
        folders.commit(folder)

    def _read_back(self, written: list[tuple[int, set[chunks.Box]]]) -> None:
        """Each process reads what it wrote, by the way that `restore` will take."""
        folder = self._folder
        try:
            entries = manifest.read(folder).entries
            reader = arrays.Reader(folder / folders.ARRAYS)
            reader.verify([(entries[position], boxes) for position, boxes in written])
        except manifest.Damage as damage:
            raise OSError(
                f"save: {folder} does not read back as written: {damage}. The older "
                "checkpoints were kept. Check the storage, and save again."
            ) from damage

    def _discard(self) -> None:
        # The save's own error is the one to raise. A full disk has no room to renew the lease.
        with contextlib.suppress(OSError, ValueError):
            if is_primary() and lease.holder(self._directory) == lease.token():
                folders.remove(self._folder)

    def _remove_older(self, keep: int) -> None:
        # On a disk this also flushes the directory, and with it the new checkpoint's name.
        lease.renew(self._directory)
        folders.remove_unless_kept(lineage.oldest_first(self._directory)[:-keep])
