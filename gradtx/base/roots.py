"""A matrix's inverse roots and its largest singular value, from matrix products."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.numerics import abs_square, divide_or, safe_sqrt

# TF32 and bfloat16 passes, the accelerators' defaults, turn small eigenvalues negative.
times = functools.partial(jnp.matmul, precision="highest")

# Added to the eigenvalues, as a share of the norm. Smaller ones are mostly rounding errors.
FLOOR = 1e-4
# Bounds the eighth root, which would let the weakest directions drown the strongest.
SHIFT = 0.03
# From this size on, a CPU uses `eigh`. Smaller matrices test the code that accelerators run.
_SLOW_ON_A_CPU = 512


def _stretches(lowest: float) -> np.ndarray:
    """For each step, the `s` with which `x ← 1.5sx − 0.5(sx)³` lifts all of `[lowest, 1]` most."""
    stretches = []
    while lowest < 1 - 1e-5:
        # Aiming at a tiny value would send 1 there too, and lose its digits.
        aim = max(lowest, 0.1)
        stretches.append(s := math.sqrt(3 / (1 + aim + aim**2)))
        lowest = 1.5 * s * lowest - 0.5 * (s * lowest) ** 3
    return np.array(stretches)


def _coupled(a: jax.Array, least: float) -> tuple[jax.Array, jax.Array]:
    """`A^½` and `A^−½` by coupled Newton-Schulz steps, for eigenvalues from `least` to 1."""
    identity = jnp.zeros_like(a) + jnp.eye(len(a), dtype=a.dtype)

    def factor_for(product: jax.Array, s: jax.Array) -> jax.Array:
        return 1.5 * s * identity - 0.5 * s**3 * product

    def step(carry: tuple[jax.Array, jax.Array], s: jax.Array) -> tuple[Any, None]:
        root, inverse = carry
        factor = factor_for(times(inverse, root), s)
        return (times(root, factor), times(factor, inverse)), None

    # Outside the loop, the first step needs one product, and the last drops a root left unused.
    stretches = jnp.asarray(_stretches(math.sqrt(least)), a.dtype)
    first = factor_for(a, stretches[0])
    carry, _ = jax.lax.scan(step, (times(a, first), first), stretches[1:-1])
    return step(carry, stretches[-1])[0]


def inverse_roots(a: jax.Array, eighth: bool) -> tuple[jax.Array, jax.Array | None]:
    """`B^−½` for `B = A/‖A‖ + FLOOR·I`, and if asked `(B^½ + SHIFT·I)^−¼`, which is near `B^−⅛`."""
    identity = jnp.eye(len(a), dtype=a.dtype)
    scaled = divide_or(0, a, safe_sqrt(abs_square(a).sum()))
    root, inverse = _coupled(scaled + FLOOR * identity, FLOOR)
    if not eighth:
        return inverse, None
    least = SHIFT / (1 + SHIFT)
    root, _ = _coupled(root / (1 + SHIFT) + least * identity, least)
    return inverse, _coupled(root, math.sqrt(least))[1] / (1 + SHIFT) ** 0.25


def inverse_fourth_root(a: jax.Array) -> jax.Array:
    """`B^−¼` for `B = A/‖A‖ + FLOOR·I`."""
    scaled = divide_or(0, a, safe_sqrt(abs_square(a).sum()))
    shifted = scaled + FLOOR * jnp.eye(len(a), dtype=a.dtype)

    def by_products(b: jax.Array) -> jax.Array:
        return _coupled(_coupled(b, FLOOR)[0], math.sqrt(FLOOR))[1]

    def by_eigenvectors(b: jax.Array) -> jax.Array:
        values, vectors = jnp.linalg.eigh(b)
        powers = (jnp.maximum(values, FLOOR) ** -0.25).astype(b.dtype)
        return times(vectors * powers[None], vectors.conj().T)

    if len(a) < _SLOW_ON_A_CPU:
        return by_products(shifted)
    return jax.lax.platform_dependent(shifted, cpu=by_eigenvectors, default=by_products)


def within_one(x: jax.Array) -> jax.Array:
    """`x` over its largest magnitude, so that products of it neither overflow nor vanish."""
    # The callers' results do not depend on the scale, and `abs` has no slope at 0.
    return divide_or(0, x, jnp.abs(jax.lax.stop_gradient(x)).max())


def unit_spectral_norm(x: jax.Array) -> jax.Array:
    """`x / (Σσ⁸ / Σσ⁴)^¼`, which is exact at rank 1 and for equal singular values `σ`."""
    x = within_one(x)
    gram = x @ x.conj().T if x.shape[0] < x.shape[1] else x.conj().T @ x
    norm = safe_sqrt(abs_square(gram).sum())
    gram = divide_or(0, gram, norm)
    return divide_or(0, x, safe_sqrt(norm * safe_sqrt(abs_square(gram @ gram).sum())))
