"""The default mesh. This is the only use of `jax.experimental.mesh_utils`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils


def in_network_order(devices: Sequence[Any]) -> np.ndarray:
    """The devices along one axis, with neighbours on a TPU's network next to each other."""
    if devices[0].platform != "tpu":
        return np.array(devices)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh((len(devices),), devices)
    return mesh_utils.create_hybrid_device_mesh((len(devices) // slices,), (slices,), devices)
