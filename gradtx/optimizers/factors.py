"""How a side of a block stores its factor together with that factor's inverse root."""

import jax
import jax.numpy as jnp


def packed(factor: jax.Array, root: jax.Array) -> jax.Array:
    """Two symmetric n × n matrices in n + 1 rows: one's upper triangle, and the other's lower."""
    return jnp.pad(jnp.triu(factor), [(0, 1), (0, 0)]) + jnp.pad(jnp.tril(root), [(1, 0), (0, 0)])


def unpacked(side: jax.Array) -> tuple[jax.Array, jax.Array]:
    upper, lower = side[:-1], side[1:]
    is_upper = ~jnp.tri(len(upper), dtype=bool)
    return jnp.where(is_upper, upper, upper.conj().T), jnp.where(is_upper, lower.conj().T, lower)


def first_side(block: jax.Array, axis: int) -> jax.Array:
    identity = jnp.eye(block.shape[axis], dtype=block.dtype)
    return packed(jnp.zeros_like(identity), identity)
