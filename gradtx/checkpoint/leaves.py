"""Between a tree's leaves and the blocks of host memory that are written and read."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import is_array, is_key
from gradtx.checkpoint.chunks import Box, Shape, box_of, shape_of, whole
from gradtx.train.parameters import refuse_donated
from gradtx.tree import FlatTree, Keys

# Values of any length, stored as bytes. A "bigint" is an integer past 64 bits, in decimal.
TEXT = ("str", "bytes", "bigint")


class Snapshot(NamedTuple):
    """A leaf's value at the time of a save. `blocks` has the shards that this process writes."""

    shape: Shape
    dtype: str
    shard: Shape
    blocks: dict[Box, np.ndarray]
    is_local: bool
    weak: bool = False


def leaves_of(tree: FlatTree) -> dict[Keys, Any]:
    leaves = tree.arrays()
    for keys, leaf in leaves.items():
        if not isinstance(leaf, str | bytes) and not (is_array(leaf) and _holds_numbers(leaf)):
            kind = f"an array of {leaf.dtype}" if is_array(leaf) else f"a {type(leaf).__name__}"
            raise TypeError(
                f'{checks.caller()}: "{"/".join(keys)}" is {kind}, not an array of numbers, a '
                "string or bytes. For a model, pass the arrays that nnx.state or "
                "equinox.partition return."
            )
        checks.require(
            not checks.is_traced(leaf),
            "it cannot be called under jit. Return the state from the jitted function, and make "
            "this call outside it.",
        )
        refuse_donated(checks.caller(), leaf)
    return leaves


def _holds_numbers(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", np.dtype(int))
    if not isinstance(dtype, np.dtype):
        return is_key(leaf)
    is_number = jnp.issubdtype(dtype, jnp.number) and dtype.char not in "mgG"
    return is_number or dtype == np.bool_


def _as_bytes(leaf: Any) -> tuple[str, bytes] | None:
    if isinstance(leaf, str):
        return "str", leaf.encode(errors="surrogatepass")
    if isinstance(leaf, bytes):
        return "bytes", leaf
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
        return "bigint", str(leaf).encode()
    return None


def _on_host(leaf: Any, keys: Keys) -> Snapshot:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(
            f'{checks.caller()}: "{"/".join(keys)}" is only a shape, with no values. '
            "Save a state of real arrays, and not one that dp.init made from shapes."
        )
    if text := _as_bytes(leaf):
        dtype, value = text[0], np.frombuffer(text[1], np.uint8)
    else:
        value = np.asarray(leaf)
        # A copy, unless it is JAX's, because the user may write to a NumPy array during the save.
        value = value.astype(value.dtype.newbyteorder("="), copy=not isinstance(leaf, jax.Array))
        dtype = value.dtype.name
    return Snapshot(value.shape, dtype, value.shape, {whole(value.shape): value}, is_local=True)


def _start_transfer(shard: jax.Array) -> jax.Array:
    (device,) = shard.devices()
    if device.platform == "gpu":  # where only pinned memory gets the link's full speed
        return jax.device_put(shard, shard.sharding.with_memory_kind("pinned_host"))
    shard.copy_to_host_async()
    return shard


def snapshots(leaves: Mapping[Keys, Any]) -> dict[Keys, Snapshot]:
    """Copy the leaves to the host, after which a step may reuse their memory.

    On a CPU nothing is copied. JAX does not donate a buffer that NumPy has a view of.
    """
    arrays = {k: jax.random.key_data(x) if _is_key_array(x) else x for k, x in leaves.items()}
    transfers: dict[Keys, dict[Box, jax.Array]] = {}
    for position, (keys, x) in enumerate(arrays.items()):
        if isinstance(x, jax.Array) and x.size and _spans_the_job(x.sharding):
            checks.require(
                not getattr(getattr(x.sharding, "spec", None), "unreduced", None),
                f'"{"/".join(keys)}" is an unreduced sum. Reduce it with jax.reshard first.',
            )
            # The replicas take turns, so that all devices and hosts share the work.
            replicas = x.sharding.num_devices * math.prod(x.sharding.shard_shape(x.shape)) // x.size
            transfers[keys] = {
                box_of(shard.index, x.shape): _start_transfer(shard.data)
                for shard in x.addressable_shards
                if shard.replica_id == position * replicas // len(arrays)
            }

    def snapshot(keys: Keys, x: Any) -> Snapshot:
        if keys not in transfers:
            is_empty = isinstance(x, jax.Array) and not x.size
            return _on_host(np.empty(x.shape, x.dtype) if is_empty else x, keys)
        blocks = {box: np.asarray(shard) for box, shard in transfers[keys].items()}
        return Snapshot(x.shape, x.dtype.name, x.sharding.shard_shape(x.shape), blocks, False)

    return {keys: snapshot(keys, x)._replace(weak=_is_weak(x)) for keys, x in arrays.items()}


def _is_weak(leaf: Any) -> bool:
    return type(leaf) in (int, float, complex) or getattr(leaf, "weak_type", False)


def _is_key_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and is_key(leaf)


def _spans_the_job(sharding: jax.sharding.Sharding) -> bool:
    """Whether an array with this sharding is one value for all processes."""
    return jax.process_count() == 1 or not sharding.is_fully_addressable


class Target:
    """A leaf to restore into: what it takes, which blocks this process needs, and its assembly."""

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self._sharding = _sharding_of(leaf)
        self.is_global = self._sharding is not None and not self._sharding.is_fully_addressable
        if text := _as_bytes(leaf):
            self.dtype, self.shape = text[0], ()
        else:
            like = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
            like = like if hasattr(like, "dtype") else np.asarray(like)
            self.dtype, self.shape = like.dtype.name, tuple(like.shape)

    def takes(self, dtype: str, shape: Shape, weak: bool | None) -> bool:
        if dtype in TEXT:
            return dtype == self.dtype or (dtype == "bigint" and type(self._leaf) is int)
        # A Python number, such as a new TrainState's step, matches any width of its kind.
        if shape == self.shape == () and (weak or not hasattr(self._leaf, "dtype")):
            return _kind(dtype) == _kind(self.dtype)
        return (dtype, shape) == (self.dtype, self.shape)

    def boxes(self, shape: Shape) -> set[Box]:
        if self._sharding is None:
            return {whole(shape)}
        indices = self._sharding.addressable_devices_indices_map(shape).values()
        return {box_of(index or (), shape) for index in indices}

    def rebuild(
        self, dtype: str, shape: Shape, weak: bool | None, blocks: Mapping[Box, np.ndarray]
    ) -> Any:
        """The stored value, as the kind of object that the leaf is."""
        leaf = self._leaf
        if hasattr(leaf, "dtype") and dtype != self.dtype:
            dtype, blocks = self.dtype, {box: _cast(x, self.dtype) for box, x in blocks.items()}
        if self._sharding is not None:
            value: jax.Array = jax.make_array_from_callback(
                shape, self._sharding, lambda index: blocks[box_of(index or (), shape)], dtype
            )
        elif dtype in TEXT:
            data = blocks[whole(shape)].tobytes()
            if dtype == "str":
                return data.decode(errors="surrogatepass")
            return int(data) if dtype == "bigint" else data
        elif not hasattr(leaf, "dtype"):
            return blocks[()].item()
        elif isinstance(leaf, np.generic):
            return blocks[()][()]
        elif isinstance(leaf, np.ndarray) or _would_be_narrowed(dtype):
            return blocks[whole(shape)]
        else:
            value = jax.device_put(blocks[whole(shape)])
        checks.require(value.dtype == dtype, f"a sharded {dtype} array needs jax_enable_x64.")
        if weak and value.dtype == jnp.result_type(python := np.zeros((), dtype).item()):
            value = _weakly_typed(value, python)
        return jax.random.wrap_key_data(value, impl=_key_impl(leaf)) if is_key(leaf) else value


def _kind(dtype: str) -> Any:
    if dtype in TEXT:
        return jnp.integer if dtype == "bigint" else dtype
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    return next(kind for kind in kinds if jnp.issubdtype(np.dtype(dtype), kind))


def _cast(number: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = number.astype(dtype)
    fits = cast == number if _kind(dtype) is jnp.integer else np.isinf(cast) == np.isinf(number)
    checks.require(
        fits,
        f"the stored number {number} does not fit the target's {dtype}. Give the target a wider "
        "dtype, or a Python number.",
    )
    return cast


def _weakly_typed(value: jax.Array, zero: complex) -> jax.Array:
    """JAX has no public cast to a weak type, but an indexed update keeps its operand's."""

    def weaken(x: jax.Array) -> jax.Array:
        return jnp.full(x.shape, zero).at[...].set(x)

    if not isinstance(sharding := value.sharding, jax.NamedSharding):
        return weaken(value)
    mesh: Any = sharding.mesh
    each = jax.shard_map(weaken, mesh=mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    with jax.set_mesh(mesh):
        return jax.jit(each, out_shardings=sharding)(value)


def _would_be_narrowed(dtype: str) -> bool:
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def _key_impl(leaf: Any) -> Any:
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), leaf)
    return found[0]


def _sharding_of(leaf: Any) -> jax.sharding.Sharding | None:
    """Where a leaf is tied to be, or None if it is free."""
    if isinstance(leaf, jax.Array) and not leaf.committed:
        return None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()  # `jax.eval_shape` keeps the axes, but not their devices
        return None if mesh.empty or sharding is None else sharding.update(mesh=mesh)
    return sharding


def empty_block(box: Box, dtype: np.dtype) -> np.ndarray:
    """Aligned so that JAX on a CPU adopts the memory, and makes no copy."""
    nbytes = math.prod(shape_of(box)) * dtype.itemsize
    memory = np.empty(nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + nbytes].view(dtype).reshape(shape_of(box))
