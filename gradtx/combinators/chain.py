"""`chain`, and `freeze`, which acts on the whole chain that it stands in."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from gradtx.base import AnyTransform, EmptyState, Transform, checks
from gradtx.engine import Flow, Pending, Scope, Stage, as_stage, as_transform
from gradtx.precision.averaging import AverageWeightsState
from gradtx.precision.chain_end import run_to_end
from gradtx.precision.master_weights import MasterWeightsState, keep_master_weights
from gradtx.tree import AxesByGlob, AxisSpec, Choice, Selection


@dataclasses.dataclass
class _Freeze(Stage):
    mask: Selection

    def frozen(self, scope: Scope) -> Scope:
        return scope.chosen(self.mask)

    def trained(self, scope: Scope) -> Scope:
        return scope.apart_from(self.frozen(scope).active)

    def init(self, scope: Scope) -> EmptyState:
        self.frozen(scope)  # a pattern that matches nothing is reported here
        return EmptyState()

    def run(self, flow: Flow, scope: Scope, state: EmptyState) -> Pending:
        for index, update in flow.handed_on(self.frozen(scope)).items():
            flow.put(index, jnp.zeros_like(update))
        return lambda: state


class _Chain(Stage):
    def __init__(self, stages: tuple[Stage, ...]) -> None:
        self._name = checks.caller()
        self._stages = stages
        self._freezes: list[_Freeze] = []
        for stage in stages:
            if isinstance(stage, _Freeze | _Chain):
                self._freezes += [stage] if isinstance(stage, _Freeze) else stage._freezes

    def children(self) -> tuple[Stage, ...]:
        return self._stages

    def _unfrozen(self, scope: Scope) -> Scope:
        return scope.apart_from(i for freeze in self._freezes for i in freeze.frozen(scope).active)

    def init(self, scope: Scope) -> tuple[Any, ...]:
        trained = self._unfrozen(scope)
        return tuple(stage.init(trained) for stage in self._stages)

    def run(self, flow: Flow, scope: Scope, state: tuple[Any, ...]) -> Pending:
        if not isinstance(state, tuple | list) or len(state) != len(self._stages):
            raise ValueError(
                f"{self._name}: the state does not belong to this chain of {len(self._stages)} "
                "transforms. Call update(grads, state, params) with what init returned, or "
                "carry an older state over with gradtx.adopt_state."
            )
        for freeze in self._freezes:
            freeze.run(flow, scope, EmptyState())
        trained = self._unfrozen(scope)
        links = zip(self._stages, state, strict=True)
        pending = run_to_end(flow, trained, links, MasterWeightsState | AverageWeightsState)
        return lambda: tuple(new_state() for new_state in pending)


@checks.checked
def chain(*args: AnyTransform) -> Transform:
    """Apply transforms one after another. They may be gradtx's or Optax's.

    Neighbouring gradtx transforms run as one function for each leaf. The state is a tuple with
    one entry for each transform, and keywords given to `update` reach those that take them.

    Examples:
        >>> tx = gradtx.chain(gradtx.clip(1.0), optax.scale(2.0), gradtx.sgd(0.25))
        >>> float(tx.update(10.0, tx.init(0.0))[0])
        -0.5
    """
    stages = (as_stage(f"argument {number}", tx) for number, tx in enumerate(args, start=1))
    return as_transform(_Chain(tuple(stages)))


@checks.checked
def freeze(mask: Choice, *, stacked: Choice = None, axes: AxesByGlob = None) -> Transform:
    """Keep the chosen leaves as they are.

    Wherever it stands in a gradtx chain, the whole chain ignores those leaves: they have no
    moments, do not decay, and do not count towards a clipped norm.

    Args:
        mask: The leaves to freeze.
        stacked: The leaves whose leading axis counts layers, for `gradtx.vectors`.
        axes: `Axes` by glob, for the same.

    Examples:
        >>> clipping = gradtx.clip_by_global_norm(1.0)
        >>> tx = gradtx.chain(clipping, gradtx.sgd(1.0), gradtx.freeze("base"))
        >>> grads = {"base": 100.0, "head": 1.0}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> float(updates["base"]), float(updates["head"])
        (0.0, -1.0)
    """
    return as_transform(_Freeze(Selection("mask", mask, AxisSpec.of(stacked, axes))))


def optimizer(*parts: Transform) -> Transform:
    """A ready-made optimizer: a chain that keeps master weights."""
    return chain(*parts, keep_master_weights())
