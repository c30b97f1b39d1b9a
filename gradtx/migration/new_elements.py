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
Widths = tuple[tuple[int, int], ...]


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
    widths = tuple((0, now - was) for was, now in zip(old.shape, shape, strict=True))
    padded = _on_mesh(_with_largest if is_square else _with_zeros, widths, old)
    if is_square:
        return convert(template, padded)
    carried, fresh = in_full(convert(template, padded)), in_full(template)
    return moment_like(template, _on_mesh(_joined, widths, fresh, carried))


def _with_largest(widths: Widths, old: jax.Array) -> jax.Array:
    return jnp.pad(old, widths, mode="maximum")


def _with_zeros(widths: Widths, old: jax.Array) -> jax.Array:
    return jnp.pad(old, widths)


def _joined(widths: Widths, fresh: jax.Array, carried: jax.Array) -> jax.Array:
    was = [length - added for length, (_, added) in zip(fresh.shape, widths, strict=True)]
    return jnp.where(jnp.pad(jnp.ones(was, bool), widths), carried, fresh)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_mesh(function: Callable[..., jax.Array], widths: Widths, *arrays: jax.Array) -> jax.Array:
    """On an Explicit mesh, JAX would refuse to pad a sharded axis."""
    mesh = jax.typeof(arrays[0]).sharding.mesh
    return with_auto_axes(functools.partial(function, widths), mesh, jax.P())(*arrays)
