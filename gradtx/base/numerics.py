"""Small numerical functions that several algorithms share."""

import jax
import jax.numpy as jnp

from gradtx.base import Scalar
from gradtx.base.dtypes import as_float, widen


def zero_count() -> jax.Array:
    """A step counter at its start."""
    return jnp.zeros((), jnp.int32)


def increment(count: jax.Array) -> jax.Array:
    """`count + 1`, stopping at the largest integer instead of wrapping round."""
    return jnp.minimum(count, jnp.iinfo(count.dtype).max - 1) + 1


def debias_factor(decay: Scalar, count: jax.Array) -> jax.Array:
    """`1 / (1 − decayᵗ)`, which undoes the zero start of a moving average."""
    return 1 / (1 - as_float(decay) ** as_float(count))


def weighted(value: jax.Array, weight: jax.Array) -> jax.Array:
    """`weight · value`, in which a weight of zero beats the NaN of an empty mean."""
    value = widen(value)
    return jnp.where(weight == 0, 0, weight.astype(value.dtype) * value)


def above_zero(eps: Scalar) -> Scalar:
    """`eps`, or the least normal float32 if it is 0, so that a zero gradient does not give 0/0."""
    tiny = float(jnp.finfo(jnp.float32).tiny)
    return jnp.where(eps == 0, tiny, eps) if isinstance(eps, jax.Array) else eps or tiny


def abs_square(x: jax.Array) -> jax.Array:
    """`|x|²`, which is real for complex `x` too."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """A square root whose slope at 0 is 0, so that a step can be differentiated."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    root = safe_sqrt(*primals)
    return root, tangents[0] * divide_or(0, 0.5, root)


def divide_or(fallback: Scalar, numerator: Scalar, denominator: jax.Array) -> jax.Array:
    """`numerator / denominator`, and `fallback` with a finite slope where that divides by 0."""
    zero = denominator == 0
    return jnp.where(zero, fallback, numerator / jnp.where(zero, 1, denominator))
