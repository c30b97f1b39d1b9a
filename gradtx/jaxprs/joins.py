"""How the results of a batch's parts become the whole batch's. All joining happens here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_key, is_trainable, widen
from gradtx.tree.shards import MeshAxes, as_varying, gathered, own_shard

_ACROSS_DEVICES = {
    "sum": jax.lax.psum,
    "mean": jax.lax.pmean,
    "max": jax.lax.pmax,
    "min": jax.lax.pmin,
}


class Join(NamedTuple):
    """One way to join.

    Attributes:
        kind: The "sum", "mean", "max", "min" or "first" of the parts' values, or their "rows".
        axis: For rows, the example axis.
        run: For rows, how many adjacent ones belong to one part. The parts take turns.
    """

    kind: str
    axis: int = 0
    run: int = 1

    def joined(self, parts: Any, axes: MeshAxes = ()) -> jax.Array:
        """From the parts along the first axis, and those on other devices along mapped `axes`."""
        if self.kind == "rows":
            parts = gathered(parts, axes, 0) if axes else parts
            before, length, after = self._around(parts.shape[1:])
            runs = parts.reshape(len(parts), *before, length // self.run, self.run, *after)
            whole = jnp.moveaxis(runs, 0, self.axis + 1)
            return whole.reshape(*before, len(parts) * length, *after)
        if self.kind == "first":
            return _of_first_device(parts[0], axes) if axes else parts[0]
        wide = parts.astype(jnp.int32) if parts.dtype == jnp.bool_ else parts
        total = getattr(jnp, self.kind)(widen(wide) if is_trainable(wide) else wide, 0)
        total = _ACROSS_DEVICES[self.kind](as_varying(total, axes), axes) if axes else total
        return total.astype(parts.dtype)

    def spread(self, whole: Any, count: int, axes: MeshAxes = ()) -> jax.Array:
        """The rows of `count` parts on each device, or their cotangents given the joined one's."""
        parts = count * jax.lax.axis_size(axes) if axes else count
        if self.kind != "rows":
            share = whole / parts if self.kind == "mean" else whole
            return jnp.broadcast_to(share, (count, *whole.shape))
        before, length, after = self._around(whole.shape)
        runs = jnp.reshape(whole, (*before, length // parts // self.run, parts, self.run, *after))
        rows = jnp.moveaxis(runs, self.axis + 1, 0).reshape(parts, *before, length // parts, *after)
        return own_shard(rows, [axes])

    def _around(self, shape: Sequence[int]) -> tuple[Sequence[int], int, Sequence[int]]:
        return shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]


def joined_on_host(parts: Sequence[tuple[Join, np.ndarray]]) -> np.ndarray:
    """Join consecutive parts of any sizes. Totals get 64 bits."""
    join, first = parts[0]
    if join.kind == "rows":
        before, _, after = join._around(first.shape)
        runs = [
            x.reshape(*before, x.shape[own.axis] // own.run, own.run, *after) for own, x in parts
        ]
        return np.concatenate(runs, join.axis + 1).reshape(*before, -1, *after)
    if join.kind == "first":
        return in_64_bits(first)
    return getattr(np, join.kind)([in_64_bits(part) for _, part in parts], axis=0)


def in_64_bits(array: Any) -> Any:
    wide = {jnp.complexfloating: complex, jnp.floating: float, jnp.integer: np.int64}
    dtypes = (dtype for kind, dtype in wide.items() if jnp.issubdtype(array.dtype, kind))
    return array if is_key(array) else np.asarray(array, next(dtypes, bool))[()]


def _of_first_device(value: jax.Array, axes: MeshAxes) -> jax.Array:
    if is_key(value):
        data = _of_first_device(jax.random.key_data(value), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    own = jnp.where(jax.lax.axis_index(axes) == 0, value, jnp.zeros_like(value))
    return jax.lax.psum(own, axes).astype(value.dtype)
