"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.numerics import zero_count


class LossScaleState(NamedTuple):
    scale: jax.Array
    steps_since_change: jax.Array


@dataclasses.dataclass(frozen=True)
class LossScaling:
    """How `data_parallel` or `with_loss_scaling` scales a loss whose backward pass uses float16.

    The scale halves at each step whose gradient is not finite, which is skipped, and doubles after
    `growth_interval` good steps. It stays between `minimum` and `maximum`.
    """

    initial: float = 2.0**15
    minimum: float = 1.0
    maximum: float = 2.0**24
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        with checks.blaming("LossScaling"):
            checks.count("growth_interval", self.growth_interval)
            for name in ("initial", "minimum", "maximum"):
                checks.positive(name, getattr(self, name))
            checks.require(
                self.minimum <= self.initial <= self.maximum,
                f"initial={self.initial} must lie between minimum and maximum.",
            )

    def first_state(self) -> LossScaleState:
        return LossScaleState(jnp.array(self.initial, jnp.float32), zero_count())

    def next_state(self, state: LossScaleState, finite: jax.Array) -> LossScaleState:
        steps = state.steps_since_change + 1
        grows = steps >= int(self.growth_interval)
        scale = jnp.where(finite, jnp.where(grows, 2 * state.scale, state.scale), state.scale / 2)
        return LossScaleState(
            jnp.clip(scale, float(self.minimum), float(self.maximum)),
            jnp.where(finite & ~grows, steps, 0),
        )
