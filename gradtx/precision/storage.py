"""Moments in half the memory, with stochastic rounding."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import AnyTransform, Transform, checks
from gradtx.engine import Flow, Pending, Scope, Wrapper, as_stage, as_transform, declare_state
from gradtx.engine.leaf_step import Storage
from gradtx.engine.stage import Foreign


def _scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer. Unlike `jax.random`, it fuses into the loop that uses it."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


class _Bfloat16(Storage):
    """One of a value's two bfloat16 neighbours, the nearer being the likelier."""

    def dtype_for(self, computed: np.dtype) -> np.dtype:
        return jnp.dtype(jnp.bfloat16) if computed == jnp.float32 else computed

    def store(self, value: jax.Array, dtype: np.dtype, seed: Any) -> jax.Array:
        if dtype != jnp.bfloat16:
            return value.astype(dtype)
        x = value.astype(jnp.float32)
        position = jnp.zeros_like(x, jnp.uint32)
        for axis, size in enumerate(x.shape):
            position = position * size + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
        noise = _scramble(position + _scramble(seed)) >> 16
        # bfloat16 is the upper half of a float32, so a carry out of the lower half rounds up.
        bits = (jax.lax.bitcast_convert_type(x, jnp.uint32) + noise) & np.uint32(0xFFFF0000)
        rounded = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return jnp.where(jnp.isfinite(x), rounded, x).astype(dtype)


@declare_state("narrow_moments", rounding_seed="statistic", inner_state="inner")
class NarrowMomentsState(NamedTuple):
    rounding_seed: jax.Array
    inner_state: Any


class _NarrowMoments(Wrapper):
    def init(self, scope: Scope) -> NarrowMomentsState:
        inner_state = self.inner.init(dataclasses.replace(scope, storage=_Bfloat16()))
        return NarrowMomentsState(jnp.zeros((), jnp.uint32), inner_state)

    def run(self, flow: Flow, scope: Scope, state: NarrowMomentsState) -> Pending:
        seed = jnp.asarray(state.rounding_seed)
        scope = dataclasses.replace(scope, storage=_Bfloat16(), seed=_scramble(seed))
        pending = self.inner.run(flow, scope, state.inner_state)
        return lambda: NarrowMomentsState(seed + 1, pending())


@checks.checked
def narrow_moments(tx: AnyTransform) -> Transform:
    """Store the float32 moments of `tx` in bfloat16, rounded up or down at random.

    Rounded to the nearest value, a slow average such as Adam's second moment stops moving. Rounded
    at random it is right on average. Master weights and `accumulate`'s sums stay in float32.

    Examples:
        >>> gradtx.narrow_moments(gradtx.trace(0.9)).init(jnp.ones(4)).inner_state.trace.dtype.name
        'bfloat16'
    """
    inner = as_stage("tx", tx)
    checks.require(
        not inner.holds(Foreign),
        "tx holds a transform that is not gradtx's, whose moments it cannot reach. "
        "Wrap only the gradtx parts of the chain.",
    )
    return as_transform(_NarrowMoments(inner))
