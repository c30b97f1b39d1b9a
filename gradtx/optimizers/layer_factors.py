"""A factor for each scanned layer, as layer-wise learning-rate decay needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import EmptyState, MaskedNode, Transform, checks
from gradtx.base.extras import is_optax_probe
from gradtx.engine import Flow, Pending, RuleCall, Scope, Stage, as_transform
from gradtx.engine.rule import bind
from gradtx.optimizers.learning_rate import multiply
from gradtx.tree import AxesByGlob, AxisSpec, Choice


@dataclasses.dataclass(frozen=True, eq=False)
class _ScaleByLayer(Stage):
    factors: Any
    axes: AxisSpec

    @checks.blaming("scale_by_layer")
    def _aligned(self, scope: Scope) -> dict[int, jax.Array]:
        """The factors, along the layers' axis of each leaf that has one."""
        aligned = {}
        for index, axes in self.axes.declared(scope.tree, scope.active).items():
            if axes.layers:
                shape, layers = scope.tree.shapes[index], sorted(axes.layers)
                checks.require(
                    (sizes := tuple(shape[axis] for axis in layers)) == self.factors.shape,
                    f"the factors have shape {self.factors.shape}, but the layers of "
                    f'"{scope.tree.paths[index]}" have {sizes}.',
                )
                aligned[index] = self.factors.reshape(
                    [n if a in layers else 1 for a, n in enumerate(shape)]
                )
        return aligned

    @checks.blaming("scale_by_layer")
    def init(self, scope: Scope) -> EmptyState:
        self._aligned(scope)
        # On the whole tree, since a mask or `freeze` may leave out the leaves that have layers.
        tree = scope.tree
        found = self.axes.declared(tree, Scope.of_params(tree.tree).active).values()
        is_hidden = is_optax_probe(tree.tree) or any(isinstance(x, MaskedNode) for x in tree.leaves)
        checks.require(
            is_hidden or not found or any(axes.layers for axes in found),
            "no leaf has layers. Choose some with stacked, or give their Axes layers=.",
        )
        return EmptyState()

    def run(self, flow: Flow, scope: Scope, state: EmptyState) -> Pending:
        for index, factor in self._aligned(scope).items():
            calls = bind(
                "scale_by_layer", scope.only([index]), RuleCall(multiply), {"factor": factor}
            )
            flow.queue(index, calls[index])
        return lambda: state


@checks.checked
def scale_by_layer(factors: Any, *, stacked: Choice = None, axes: AxesByGlob = None) -> Transform:
    """Multiply each scanned layer's update by its own factor. Other leaves pass unchanged.

    Args:
        factors: One number for each layer.
        stacked: The leaves whose leading axis counts layers.
        axes: `Axes` by glob, for layers along another axis.

    Examples:
        >>> tx = gradtx.scale_by_layer([0.5, 1.0], stacked="blocks")
        >>> grads = {"blocks": jnp.ones((2, 2))}
        >>> tx.update(grads, tx.init(grads))[0]["blocks"].tolist()
        [[0.5, 0.5], [1.0, 1.0]]
    """
    checks.require(
        stacked is not None or axes is not None,
        "say which leaves are scanned, with stacked or axes.",
    )
    if callable(factors):
        raise TypeError("scale_by_layer: factors must be numbers, not a function.")
    is_jax = any(isinstance(each, jax.Array) for each in jax.tree.leaves(factors))
    factors = jnp.asarray(factors) if is_jax else np.asarray(factors, float)
    checks.require(factors.ndim, "factors must have one number for each layer.")
    checks.broadcast("factors", factors, checks.finite)
    return as_transform(_ScaleByLayer(factors, AxisSpec.of(stacked, axes)))
