"""What crosses processes. This is the only use of `jax.experimental.multihost_utils`."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gradtx.base.dtypes import is_key


def is_global(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True)


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Place an array that every process has in full, or that is global already."""
    if isinstance(array, jax.core.Tracer):
        return array
    # A prefetched batch is in place, and `device_put` would double a step's time on the host.
    if isinstance(array, jax.Array) and array.sharding == sharding:
        return array
    if sharding.is_fully_addressable or is_global(array):
        return jax.device_put(array, sharding)
    if is_key(array):
        data = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    # `device_put` would gather every process's copy onto every device, to compare them.
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def from_all_processes(array: Any, *, tiled: bool) -> np.ndarray:
    """Every process's array, stacked, or with `tiled` joined. A global array comes back whole."""
    return multihost_utils.process_allgather(array, tiled=tiled)


def reached_preemption(step: int) -> bool:
    """Whether this is the step on which all processes have agreed to stop."""
    return multihost_utils.reached_preemption_sync_point(step)


def largest_of_all(number: float, mesh: jax.sharding.Mesh) -> float:
    """The largest of the processes' numbers, if they share this mesh. It works under `jit` too."""
    if (
        jax.process_count() == 1
        or not mesh.is_multi_process
        or mesh.devices.flat[0] not in jax.devices()
    ):
        return number
    with jax.ensure_compile_time_eval():
        return float(from_all_processes(np.float32(number), tiled=False).max())
