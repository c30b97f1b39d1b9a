"""Putting host arrays on a mesh, from one process or from several."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key
from gradtx.data import batch_size_of, check_divides
from gradtx.sharding.mesh import size_of
from gradtx.tree.shards import MeshAxes


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Place an array that every process has in full, or that is global already."""
    if isinstance(array, jax.core.Tracer):
        return array
    if sharding.is_fully_addressable or _is_global(array):
        return jax.device_put(array, sharding)
    if is_key(array):
        data = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array), sharding)


def _is_global(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True)


class Feeder:
    """Turns this process's examples into a global batch that is split over the data axes."""

    def __init__(self, caller: str, mesh: Mesh, axes: MeshAxes) -> None:
        self._caller = caller
        self._rows = NamedSharding(mesh, PartitionSpec(axes))
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._devices = size_of(axes, mesh.shape)
        self._processes = len({device.process_index for device in mesh.devices.flat})

    def batch(self, batch: PyTree, microbatches: int) -> PyTree:
        """The global batch."""
        rows = batch_size_of(self._caller, batch) * self._feeding_processes(batch)
        check_divides(self._caller, rows, self._devices, microbatches)
        return jax.tree.map(self._place_rows, batch)

    def exact_parts(self, batch: PyTree) -> list[PyTree]:
        """Any number of examples as global batches: those that split evenly, and the rest whole."""
        processes = self._feeding_processes(batch)
        leaves = jax.tree.leaves(batch)
        # A process's share of a short last batch may be empty.
        empty = processes > 1 and all(len(leaf) == 0 for leaf in leaves)
        counts = np.array([0 if empty else batch_size_of(self._caller, batch)])
        if processes > 1:
            counts = multihost_utils.process_allgather(counts, tiled=True)
        even = int(counts.min() - counts.min() % (self._devices // processes))
        if (counts == even).all():
            return [self.batch(batch, 1)]

        def rest(leaf: Any) -> jax.Array:
            whole = (
                multihost_utils.process_allgather(leaf, tiled=True) if _is_global(leaf) else leaf
            )
            own = np.asarray(whole)[even:]
            if processes > 1:
                padding = [(0, counts.max() - even - len(own))] + [(0, 0)] * (own.ndim - 1)
                padded = multihost_utils.process_allgather(np.pad(own, padding))
                own = np.concatenate([p[: n - even] for p, n in zip(padded, counts, strict=True)])
            return put(own, self._whole)

        head = [self.batch(jax.tree.map(lambda leaf: leaf[:even], batch), 1)] if even else []
        return [*head, jax.tree.map(rest, batch)]

    def _feeding_processes(self, batch: PyTree) -> int:
        if self._processes == 1 or all(_is_global(leaf) for leaf in jax.tree.leaves(batch)):
            return 1
        own = self._rows.addressable_devices_indices_map((self._devices,)).values()
        if len({str(index) for index in own}) * self._processes != self._devices:
            raise ValueError(
                f"{self._caller}: several processes share the same examples on this mesh, so they "
                "cannot each feed their own. Keep the model axis within a process, or pass "
                "global arrays, as jax.make_array_from_process_local_data builds them."
            )
        return self._processes

    def _place_rows(self, leaf: Any) -> jax.Array:
        if self._processes == 1 or _is_global(leaf):
            return put(leaf, self._rows)
        return jax.make_array_from_process_local_data(self._rows, np.asarray(leaf))
