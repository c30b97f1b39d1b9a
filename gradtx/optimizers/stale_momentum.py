"""Keeping a normalised step from following a momentum that has outlived its gradient.

Muon and Shampoo scale each step to a fixed size. When a matrix's gradient stops, as an idle
expert's does, its momentum shrinks but keeps its direction, so they would take full steps that way
for hundreds of steps. Comparing the two sizes shows that, at any scale and with no added state.
"""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base.numerics import divide_or
from gradtx.engine import Leaf, Moments
from gradtx.optimizers.adam import first_moment

# A momentum averages recent gradients, so in steady training it is smaller than they are.
_LARGEST_RATIO = 10


def step_share(gradient_size: jax.Array, momentum_size: jax.Array) -> jax.Array:
    """The share of a full step to take: 1, unless the gradient is under a tenth of the momentum."""
    allowed = jnp.minimum(_LARGEST_RATIO * gradient_size, momentum_size)
    return divide_or(0, allowed, momentum_size)


def momentum_of_share_norm(
    g: jax.Array, leaf: Leaf, *, mu: jax.Array, **scalars: Any
) -> tuple[jax.Array, Moments]:
    """A rule for Adam's `m̂`, with each matrix scaled so that its norm is its `step_share`.

    Muon gathers each matrix onto one device. This way the gradient need not be sent there too.
    """
    mu, mu_hat = first_moment(g, mu, **scalars)
    gradient_norm, norm = leaf.norms(g, mu_hat)
    return divide_or(0, step_share(gradient_norm, norm), norm) * mu_hat, {"mu": mu}
