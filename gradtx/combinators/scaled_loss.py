"""Dynamic loss scaling for a loop of your own."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import AnyTransform, PyTree, Transform, checks
from gradtx.base.dtypes import widen
from gradtx.combinators.bad_steps import SkipState, skip_nonfinite
from gradtx.engine import (
    Flow,
    Pending,
    Scope,
    Stage,
    Wrapper,
    as_stage,
    as_transform,
    declare_state,
)
from gradtx.precision.loss_scaling import LossScaleState, LossScaling
from gradtx.tree.paths import unbox


@declare_state(
    "with_loss_scaling",
    loss_scale="statistic",
    steps_since_change="statistic",
    inner_state="inner",
    metrics=lambda state: {"loss_scale": state.loss_scale},
)
class LossScalingState(NamedTuple):
    loss_scale: jax.Array
    steps_since_change: jax.Array
    inner_state: SkipState


@dataclasses.dataclass
class _Unscaled(Wrapper):
    scale: jax.Array

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        # They are handed on in float32, since the true gradient may be too small for float16.
        for index, grad in flow.values(scope).items():
            flow.put(index, widen(grad) / self.scale.astype(widen(grad).dtype))
        return self.inner.run(flow, scope, state)


@dataclasses.dataclass
class _LossScaled(Wrapper):
    settings: LossScaling

    def _skipping(self, scale: Any) -> Stage:
        # Unscaled inside the branch, the gradient needs no pass of its own.
        return as_stage("tx", skip_nonfinite(as_transform(_Unscaled(self.inner, scale))))

    def init(self, scope: Scope) -> LossScalingState:
        return LossScalingState(*self.settings.first_state(), self._skipping(1.0).init(scope))

    def run(self, flow: Flow, scope: Scope, state: LossScalingState) -> Pending:
        pending = self._skipping(state.loss_scale).run(flow, scope, state.inner_state)

        def new_state() -> LossScalingState:
            inner, old = pending(), LossScaleState(state.loss_scale, state.steps_since_change)
            is_finite = inner.skips.skipped_in_a_row == 0
            return LossScalingState(*self.settings.next_state(old, is_finite), inner)

        return new_state


@checks.checked
def with_loss_scaling(tx: AnyTransform, loss_scaling: LossScaling = LossScaling()) -> Transform:  # noqa: B008
    """Take gradients of `scale_loss`: unscale them, skip the step if they overflowed, and adapt.

    Use it for float16 in a loop of your own, as you would PyTorch's `GradScaler`. Wrap the whole
    optimizer, with its clipping and accumulation. `metrics` reports `loss_scale` and `skipped`.

    Paper: [Micikevicius et al., 2017](https://arxiv.org/abs/1710.03740).

    Args:
        tx: Any transform.
        loss_scaling: The bounds and pace of the scale.

    Examples:
        >>> tx, w = gradtx.with_loss_scaling(gradtx.sgd(1e9)), jnp.ones(())
        >>> state = tx.init(w)
        >>> def loss_fn(w):
        ...     return gradtx.scale_loss(1e-9 * w.astype(jnp.float16).astype(jnp.float32), state)
        >>> round(float(tx.update(jax.grad(loss_fn)(w), state, w)[0]), 2)
        -1.0
    """
    if not isinstance(loss_scaling, LossScaling):
        raise TypeError(f"with_loss_scaling: expected a LossScaling, not {loss_scaling!r}.")
    return as_transform(_LossScaled(as_stage("tx", tx), loss_scaling))


@checks.checked
def scale_loss(loss: Any, opt_state: PyTree) -> jax.Array:
    """`loss` in at least float32, times the scale that `with_loss_scaling` will divide by.

    Examples:
        >>> state = gradtx.with_loss_scaling(gradtx.sgd(0.1)).init(0.0)
        >>> float(gradtx.scale_loss(1.0, state))
        32768.0
    """
    # Any transform outside it would see the scaled gradient, or keep an overflow from it.
    checks.require(
        isinstance(opt_state, LossScalingState),
        "opt_state must be that of with_loss_scaling, which goes around the whole optimizer.",
    )
    loss = widen(loss)
    return loss * jnp.asarray(unbox(opt_state.loss_scale), loss.dtype)
