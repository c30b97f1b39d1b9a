"""Meshes that follow the network. This is the only use of `jax.experimental.mesh_utils`."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from gradtx.base import checks


def host_of(device: Any) -> int:
    """Which devices share fast links: a TPU slice, a machine's GPUs, or a process's CPU devices."""
    if device.platform == "tpu":
        return getattr(device, "slice_index", 0)
    if device.platform == "cpu" or device.client.runtime_type == "compile_only_runtime":
        return device.process_index
    # A GPU's `slice_index` counts machines, also where each GPU has a process of its own.
    return getattr(device, "slice_index", device.process_index)


def _by_host(devices: Sequence[Any]) -> list[list[Any]]:
    """Processes stand in order, so that the global batch is their batches in order."""
    hosts = itertools.groupby(sorted(devices, key=host_of), host_of)
    rings = [list(own) for _, own in hosts]
    if devices[0].platform == "tpu":  # neighbours on its network stand next to each other
        rings = [list(mesh_utils.create_device_mesh((len(own),), own)) for own in rings]
    rings = [sorted(own, key=lambda device: device.process_index) for own in rings]
    return sorted(rings, key=lambda own: own[0].process_index)


def in_network_order(devices: Sequence[Any]) -> np.ndarray:
    """The devices along one axis."""
    ordered = itertools.chain(*_by_host(devices))
    return np.array(sorted(ordered, key=lambda device: device.process_index))


@checks.checked
def hybrid_mesh(devices: Sequence[Any] | None = None, *, model: checks.Count = 1) -> Mesh:
    """A mesh whose axis "host" crosses the slow network, and whose axis "local" does not.

    A host is a machine's GPUs, or a TPU slice. Use the mesh with `shard_over="local"`.

    Args:
        devices: By default, all of them. For a plan, pass `compile_only_devices`.
        model: If above 1, the size of a third axis, "model", for tensor parallelism inside a host.

    Examples:
        >>> gradtx.hybrid_mesh().axis_names
        ('host', 'local')
    """
    hosts = _by_host(jax.devices() if devices is None else list(devices))
    sizes = sorted(set(map(len, hosts)))
    checks.require(
        len(sizes) == 1, f"the hosts have {sizes} devices. Pass the same number of each."
    )
    checks.require(
        sizes[0] % model == 0, f"model={model} does not divide a host's {sizes[0]} devices."
    )
    if model == 1:
        return Mesh(np.array(hosts), ("host", "local"))
    return Mesh(np.reshape(hosts, (len(hosts), -1, model)), ("host", "local", "model"))
