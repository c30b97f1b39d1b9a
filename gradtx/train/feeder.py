"""Turning each process's examples into a batch on the mesh."""

import functools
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


class Feeder:
    """Turns this process's examples into a global batch that is split over the data axes."""

    def __init__(self, caller: str, mesh: Mesh, axes: MeshAxes) -> None:
        self._caller = caller
        self.sharding = NamedSharding(mesh, PartitionSpec(axes))
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._devices = size_of(axes, mesh.shape)
        self._processes = len({device.process_index for device in mesh.devices.flat})
        self._replicate = jax.jit(lambda sizes: sizes, out_shardings=self._whole)
        self._last_size = 0

    def batch(self, batch: PyTree, microbatches: int) -> PyTree:
        """The global batch."""
        processes = self._feeding_processes(batch)
        if processes > 1:
            self._compare_sizes(self._own_size(batch))
        size = batch_size_of(self._caller, batch) * processes
        check_divides(self._caller, size, self._devices, microbatches)
        return jax.tree.map(self._place, batch)

    def _compare_sizes(self, size: int) -> None:
        """Sizes can come to differ only when one changes, and only that process waits to see."""
        own = np.full(self._devices // self._processes, size, np.int32)
        sizes, changed = self._replicate(self._place(own)), size != self._last_size
        if changed and len(found := np.unique(np.asarray(sizes))) > 1:
            raise ValueError(
                f"{self._caller}: the processes gave batches of {found.tolist()} examples. Give "
                'each the same number. For an epoch\'s last batch, give minibatches last="drop".'
            )
        self._last_size = size

    def whole_batches(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        """Batches of any sizes as global ones. One that does not split evenly is replicated."""
        for batch in batches:
            processes = self._feeding_processes(batch)
            counts = self._sizes(self._own_size(batch))[:processes]
            if len(set(counts)) == 1 and counts[0] % (self._devices // processes) == 0:
                yield jax.tree.map(self._place, batch)
            else:
                yield jax.tree.map(functools.partial(self._replicated, counts), batch)
        self._sizes(_FINISHED)

    def _own_size(self, batch: PyTree) -> int:
        # A process's share of a short last batch may be empty.
        empty = self._processes > 1 and all(len(leaf) == 0 for leaf in jax.tree.leaves(batch))
        return 0 if empty else batch_size_of(self._caller, batch)

    def _sizes(self, own: int) -> np.ndarray:
        sizes = np.array([own])
        if self._processes > 1:
            sizes = from_all_processes(sizes, tiled=True)
        if sizes.min() == _FINISHED != sizes.max():
            raise ValueError(
                f"{self._caller}: the processes gave evaluate different numbers of batches. Give "
                "each the same number, with empty ones at the end if need be."
            )
        return sizes

    def _replicated(self, counts: np.ndarray, leaf: Any) -> jax.Array:
        own = np.asarray(from_all_processes(leaf, tiled=True) if is_global(leaf) else leaf)
        if len(counts) > 1:
            padding = [(0, counts.max() - len(own))] + [(0, 0)] * (own.ndim - 1)
            padded = from_all_processes(np.pad(own, padding), tiled=False)
            own = np.concatenate([p[:n] for p, n in zip(padded, counts, strict=True)])
        return put(own, self._whole)

    def _feeding_processes(self, batch: PyTree) -> int:
        if self._processes == 1 or all(is_global(leaf) for leaf in jax.tree.leaves(batch)):
            return 1
        own = self.sharding.addressable_devices_indices_map((self._devices,)).values()
        if len({str(index) for index in own}) * self._processes != self._devices:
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
