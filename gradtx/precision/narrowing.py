"""`narrow_moments`: an optimizer's state in 16 or 8 bits, with stochastic rounding."""

import contextvars
import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import AnyTransform, Transform, checks
from gradtx.base.context import setting
from gradtx.base.extras import is_optax_probe
from gradtx.engine import Flow, Pending, Scope, Wrapper, as_stage, as_transform, declare_state
from gradtx.engine.declarations import instances
from gradtx.engine.stage import Foreign
from gradtx.engine.storage import Place, Quantized, Rounding, Storage
from gradtx.precision.quantization import dequantize, quantize, quantize_full
from gradtx.precision.rounding import narrowed_at_random, scramble
from gradtx.tree import Keys

# Smaller leaves, such as biases and norms, hold little of the memory and stay in float32.
_LEAST = 4096
_narrowed: contextvars.ContextVar[set[Keys]] = contextvars.ContextVar("narrowed leaves")


def collecting_narrowed() -> AbstractContextManager[set[Keys]]:
    """Gather the large leaves that `narrow_moments` holds in an `init` that runs in here."""
    return setting(_narrowed, set())


class _SixteenBits(Storage):
    def first(self, moment: jax.Array, value: Any, place: Place | None) -> Any:
        return moment.astype(jnp.bfloat16) if moment.dtype == jnp.float32 else moment

    def store(self, value: jax.Array, old: Any, place: Place, rounding: Rounding) -> Any:
        return narrowed_at_random(value, old.dtype, place, rounding.seed)


class _EightBits(_SixteenBits):
    has_scales = True

    def first(self, moment: jax.Array, value: Any, place: Place | None) -> Any:
        if place and math.prod(place.shape) >= _LEAST and moment.dtype == jnp.float32:
            return quantize_full(moment, value, place)
        return moment

    def has_correction(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        return dtype == jnp.bfloat16 and math.prod(shape) >= _LEAST

    def load(self, stored: Any, place: Place) -> Any:
        if isinstance(stored, Quantized):
            return dequantize(stored, place)
        return super().load(stored, place)

    def store(self, value: jax.Array, old: Any, place: Place, rounding: Rounding) -> Any:
        if isinstance(old, Quantized):
            seed, scales, is_divisor = rounding
            return quantize(value.astype(jnp.float32), place, seed, scales, is_divisor=is_divisor)
        return super().store(value, old, place, rounding)


@declare_state("narrow_moments", rounding_seed="statistic", inner_state="inner")
class NarrowMomentsState(NamedTuple):
    rounding_seed: jax.Array
    inner_state: Any


@declare_state(
    "narrow_moments",
    rounding_seed="statistic",
    inner_state="inner",
    paths="setting",
)
class EightBitState(NamedTuple):
    """The keys of `paths` tell `data_parallel` which leaves are under 8 bits. It has no values."""

    rounding_seed: jax.Array
    inner_state: Any
    paths: Any


def storages(opt_state: Any) -> dict[str, Storage]:
    """The format of each leaf that is under 8 bits, by its path."""
    states = instances(opt_state, EightBitState).values()
    return {path: _EightBits() for state in states for path in state.paths}


@dataclasses.dataclass
class _NarrowMoments(Wrapper):
    bits: int

    @property
    def _storage(self) -> Storage:
        return _EightBits() if self.bits == 8 else _SixteenBits()

    def init(self, scope: Scope) -> Any:
        inner_state = self.inner.init(dataclasses.replace(scope, storage=self._storage))
        large = (i for i in scope.active if math.prod(scope.tree.shapes[i]) >= _LEAST)
        _narrowed.get(set()).update(scope.tree.keys[index] for index in large)
        seed = jnp.zeros((), jnp.uint32)
        if self.bits == 16:
            return NarrowMomentsState(seed, inner_state)
        paths = dict.fromkeys(scope.tree.paths[index] for index in scope.active)
        return EightBitState(seed, inner_state, 0 if is_optax_probe(scope.tree.tree) else paths)

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        if not isinstance(state, EightBitState if self.bits == 8 else NarrowMomentsState):
            raise TypeError(
                f"narrow_moments: its init did not make this state with bits={self.bits}. Carry "
                "the state over with gradtx.adopt_state(tx.init(params), state)."
            )
        seed = jnp.asarray(state.rounding_seed)
        scope = dataclasses.replace(scope, storage=self._storage, seed=scramble(seed))
        pending = self.inner.run(flow, scope, state.inner_state)
        return lambda: state._replace(rounding_seed=seed + 1, inner_state=pending())


@checks.checked
def narrow_moments(tx: AnyTransform, bits: Literal[16, 8] = 16) -> Transform:
    """Store the float32 moments of `tx` in fewer bits, with stochastic rounding.

    Rounded to the nearest value, a slow average such as Adam's second moment stops moving. Rounded
    at random it is right on average. The draws do not depend on the mesh. `accumulate`'s sums,
    Shampoo's factors and moments that were given a dtype keep theirs. `data_parallel` sums the
    gradients of these leaves in bfloat16, for up to 128 microbatches.

    Paper: [Dettmers et al., 2022, for quantising in blocks](https://arxiv.org/abs/2110.02861).

    Args:
        tx: A gradtx optimizer, or a chain of gradtx transforms.
        bits: With 16, moments are bfloat16. With 8, they are quantised in groups of 32, and a
            bfloat16 parameter's master weight takes one byte. Leaves of under 4,096 elements and
            factored moments then stay in float32.

    Examples:
        >>> tx = gradtx.narrow_moments(gradtx.adamw(1e-3), bits=8)
        >>> state = jax.eval_shape(tx.init, jnp.ones((1024, 1024), jnp.bfloat16))
        >>> sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) // 1024**2
        3
    """
    inner = as_stage("tx", tx)
    checks.require(
        not inner.holds(Foreign),
        "tx holds a transform that is not gradtx's, whose moments it cannot reach. "
        "Wrap only the gradtx parts of the chain.",
    )
    return as_transform(_NarrowMoments(inner, bits))
