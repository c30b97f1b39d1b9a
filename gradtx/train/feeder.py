"""Turning each process's examples into a batch on the mesh."""

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradtx.base import PyTree
from gradtx.data import batch_size_of, check_divides
from gradtx.sharding.hosts import from_all_processes, is_global, put
from gradtx.sharding.mesh import size_of
from gradtx.tree.shards import MeshAxes

_FINISHED = -1


def _outline(batch: PyTree) -> np.ndarray:
    """The number of examples, and a digest of one example's shapes and dtypes."""
    leaves = [leaf for leaf in jax.tree.leaves(batch) if getattr(leaf, "shape", ())]
    types = [(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype, True)) for x in leaves]
    return np.int32([leaves[0].shape[0] if leaves else 0, zlib.crc32(repr(types).encode()) >> 1])


class Feeder:
    """Turns this process's examples into a global batch that is split over the data axes."""

    def __init__(self, caller: str, mesh: Mesh, axes: MeshAxes) -> None:
        self._caller = caller
        self.sharding = NamedSharding(mesh, PartitionSpec(axes))
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._devices = size_of(axes, mesh.shape)
        self._processes = len({device.process_index for device in mesh.devices.flat})
        self._replicate = jax.jit(lambda sizes: sizes, out_shardings=self._whole)

    def batch(self, batch: PyTree, microbatches: int) -> PyTree:
        """The global batch."""
        processes = self._feeding_processes(batch)
        with self._comparing_shapes(batch) if processes > 1 else contextlib.nullcontext():
            self._checked_size(batch, processes, microbatches)
            return jax.tree.map(self._place, batch)

    def global_size(self, batch: PyTree, microbatches: int) -> int:
        """The examples of all processes, which must divide among devices and microbatches."""
        return self._checked_size(batch, self._feeding_processes(batch), microbatches)

    def _checked_size(self, batch: PyTree, processes: int, microbatches: int) -> int:
        size = batch_size_of(self._caller, batch) * processes
        check_divides(self._caller, size, self._devices, microbatches)
        return size

    @contextlib.contextmanager
    def _comparing_shapes(self, batch: PyTree) -> Iterator[None]:
        """Raise on every process, or on none. One that went on alone would hang in a collective.

        Any process's batch may change at any step, so each must wait for the others' shapes. It
        does so after the block, whose transfers then overlap with the step before.
        """
        rows = np.tile(_outline(batch), (self._devices // self._processes, 1))
        gathered = self._replicate(self._place(rows))
        try:
            yield
        finally:
            sizes, digests = np.asarray(gathered).T
            if len(found := np.unique(sizes)) > 1:
                raise ValueError(
                    f"{self._caller}: the processes gave batches of {found.tolist()} examples. "
                    "Give each the same number. For an epoch's last batch, give minibatches "
                    'last="drop".'
                )
            self._require_like_examples(digests)

    def _require_like_examples(self, digests: np.ndarray) -> None:
        if len(np.unique(digests)) > 1:
            raise ValueError(
                f"{self._caller}: the processes gave examples of different shapes or dtypes. Pad "
                "every process's sequences to the same length."
            )

    def whole_batches(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        """Batches of any sizes as global ones. One that does not split evenly is replicated."""
        for batch in batches:
            processes = self._feeding_processes(batch)
            counts = self._sizes(_outline(batch))[:processes]
            if self._processes == 1 or any(map(np.size, jax.tree.leaves(batch))):
                batch_size_of(self._caller, batch)
            if len(set(counts)) == 1 and counts[0] % (self._devices // processes) == 0:
                yield jax.tree.map(self._place, batch)
            else:
                yield jax.tree.map(functools.partial(self._replicated, counts), batch)
        self._sizes(np.int32([_FINISHED, 0]))

    def _sizes(self, outline: np.ndarray) -> np.ndarray:
        """Every process's number of examples, which may be 0 in a short last batch."""
        rows = from_all_processes(outline, tiled=False) if self._processes > 1 else outline[None]
        sizes, digests = rows.T
        if sizes.min() == _FINISHED != sizes.max():
            raise ValueError(
                f"{self._caller}: the processes gave evaluate different numbers of batches. Give "
                "each the same number, with empty ones at the end if need be."
            )
        self._require_like_examples(digests)
        return sizes

    def _replicated(self, counts: np.ndarray, leaf: Any) -> jax.Array:
        own = np.asarray(from_all_processes(leaf, tiled=True) if is_global(leaf) else leaf)
        if len(counts) > 1:
            padding = [(0, counts.max() - len(own))] + [(0, 0)] * (own.ndim - 1)
            padded = from_all_processes(np.pad(own, padding), tiled=False)
            own = np.concatenate([p[:n] for p, n in zip(padded, counts, strict=True)])
        return put(own, self._whole)

    def _feeding_processes(self, batch: PyTree) -> int:
        own = (x for x in jax.tree.leaves(batch) if not isinstance(x, jax.ShapeDtypeStruct))
        if self._processes == 1 or all(map(is_global, own)):
            return 1
        rows = self.sharding.addressable_devices_indices_map((self._devices,)).values()
        if len({str(index) for index in rows}) * self._processes != self._devices:
            raise ValueError(
                f"{self._caller}: several processes share the same examples on this mesh, so they "
                "cannot each feed their own. Keep the model axis within a process, or pass "
                "global arrays, as jax.make_array_from_process_local_data builds them."
            )
        return self._processes

    def _place(self, leaf: Any) -> jax.Array:
        if self._processes == 1 or is_global(leaf):
            return put(leaf, self.sharding)
        return jax.make_array_from_process_local_data(self.sharding, np.asarray(leaf))
