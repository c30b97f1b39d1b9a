"""Moving trees into and out of `pmap`'s form, in which axis 0 counts this process's devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key
from gradtx.data import batch_size_of, check_divides
from gradtx.sharding.hosts import from_all_processes


def _split_dimension(spec: PartitionSpec) -> int | None:
    return next((dimension for dimension, axes in enumerate(spec) if axes), None)


def _spec_for_each(specs: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.broadcast(PartitionSpec() if specs is None else specs, tree)


def replicate(
    tree: PyTree, specs: PyTree = None, *, devices: Sequence[Any] | None = None
) -> PyTree:
    """Give each device a copy of `tree`, ready for `pmap`.

    Args:
        tree: Whole arrays, such as parameters or a restored checkpoint.
        specs: From `state_specs`, for a state that `shard_optimizer` splits. Each device then
            gets its shard. A prefix of `tree` will do, with `jax.P()` for whole leaves.
        devices: This process's devices; by default all of them.

    Examples:
        >>> gradtx.replicate(jnp.ones(3)).shape == (jax.local_device_count(), 3)
        True
    """
    devices = jax.local_devices() if devices is None else list(devices)
    sharding = NamedSharding(Mesh(np.array(devices), "devices"), PartitionSpec("devices"))

    def spread(leaf: Any, spec: PartitionSpec) -> jax.Array:
        if is_key(leaf):
            data = spread(jax.random.key_data(leaf), spec)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        whole, dimension = np.asarray(leaf), _split_dimension(spec)
        if dimension is None:
            return jax.device_put(np.broadcast_to(whole, (len(devices), *whole.shape)), sharding)
        own = np.split(whole, jax.process_count(), dimension)[jax.process_index()]
        return jax.device_put(np.stack(np.split(own, len(devices), dimension)), sharding)

    return jax.tree.map(spread, tree, _spec_for_each(specs, tree))


def unreplicate(tree: PyTree, specs: PyTree = None) -> PyTree:
    """Undo `replicate`: whole arrays on the host, ready for `save`.

    It refuses a leaf whose copies differ, since keeping one would lose the others.

    Args:
        tree: A result of `pmap`.
        specs: As for `replicate`. The shards of a split state are then put together.

    Examples:
        >>> gradtx.unreplicate(gradtx.replicate(jnp.ones(3))).tolist()
        [1.0, 1.0, 1.0]
    """

    def gather(path: Any, leaf: Any, spec: PartitionSpec) -> Any:
        if is_key(leaf):
            data = gather(path, jax.random.key_data(leaf), spec)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        copies, dimension = np.asarray(leaf), _split_dimension(spec)
        if dimension is not None:
            return np.concatenate(from_all_processes(copies, tiled=True), dimension)
        if copies.ndim == 0 or any(copy.tobytes() != copies[0].tobytes() for copy in copies[1:]):
            raise ValueError(
                f"unreplicate: tree{jax.tree_util.keystr(path)} is not the same on every device. "
                "For a state from shard_optimizer, pass specs=gradtx.state_specs(...). "
                "Average anything else over the devices first."
            )
        return np.array(copies[0])

    return jax.tree.map_with_path(gather, tree, _spec_for_each(specs, tree))


def split_batch(batch: PyTree, *, devices: Sequence[Any] | None = None) -> PyTree:
    """Reshape this process's examples to `(devices, examples / devices, ...)`, ready for `pmap`.

    Examples:
        >>> examples = np.zeros((4 * jax.local_device_count(), 3))
        >>> gradtx.split_batch(examples).shape == (jax.local_device_count(), 4, 3)
        True
    """
    count = jax.local_device_count() if devices is None else len(devices)
    examples = batch_size_of("split_batch", batch)
    check_divides("split_batch", examples, count, 1)
    return jax.tree.map(lambda leaf: leaf.reshape(count, examples // count, *leaf.shape[1:]), batch)
