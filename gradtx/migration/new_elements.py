"""The moments of the rows that a leaf has gained, as an embedding does with new tokens.

They join a state whose step count is already large, so Adam no longer corrects their second moment
for its start. From zero, their steps would be up to six times too large for a thousand steps. So a
second moment starts from the old rows' largest, and every other moment starts fresh.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.engine.storage import elements
from gradtx.migration.conversion import moment_like
from gradtx.precision.quantization import in_full
from gradtx.tree.shards import with_auto_axes

Shape = tuple[int, ...]


def has_grown(was: Shape, now: Shape) -> bool:
    """Whether one axis is longer and the others are the same, as after adding tokens."""
    if len(was) != len(now):
        return False
    changes = [new - old for old, new in zip(was, now, strict=True) if new != old]
    return len(changes) == 1 and changes[0] > 0


def grown_like(
    template: Any, old: Any, convert: Callable[[Any, Any], Any], *, is_square: bool
) -> Any:
    """`template`, with `old` as its first rows. `convert` gives a value the template's format."""
    old, shape = jnp.asarray(in_full(old)), jnp.shape(elements(template))
    widths = [(0, now - was) for was, now in zip(old.shape, shape, strict=True)]
    pad = functools.partial(jnp.pad, pad_width=widths, mode="maximum" if is_square else "constant")
    padded = _on_mesh_of(old, pad)(old)
    if is_square:
        return convert(template, padded)
    carried, fresh = in_full(convert(template, padded)), in_full(template)

    def joined(carried: jax.Array, fresh: jax.Array) -> jax.Array:
        return jnp.where(jnp.pad(jnp.ones(old.shape, bool), widths), carried, fresh)

    return moment_like(template, _on_mesh_of(fresh, joined)(carried, fresh))


def _on_mesh_of(array: jax.Array, function: Callable[..., Any]) -> Callable[..., Any]:
    """On an Explicit mesh, JAX would refuse to pad a sharded axis."""
    return jax.jit(with_auto_axes(function, jax.typeof(array).sharding.mesh, jax.P()))
