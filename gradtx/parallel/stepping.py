"""The training step of `data_parallel`, as a pure function of global arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gradtx.combinators.applying import apply_updates
from gradtx.core.layout import Axes
from gradtx.core.norms import global_norm
from gradtx.core.numerics import increment, zero_count
from gradtx.core.protocol import PyTree, Transform
from gradtx.core.states import reported_values
from gradtx.parallel.accumulation import (
    Inputs,
    gradient_tree,
    trained_leaves,
    with_trained_leaves,
)
from gradtx.parallel.objective import Objective, fold_keys, with_keys_of
from gradtx.parallel.outputs import Outputs
from gradtx.parallel.spreading import spread
from gradtx.parallel.train_state import Placement, TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    """What to minimise, with what, and where."""

    objective: Objective
    tx: Transform
    mesh: Mesh
    axes: Axes
    span_devices: bool | None

    def first_state(self, params: PyTree, model_state: PyTree, key: Any) -> TrainState:
        # Copies, so that donating the state leaves the caller's arrays alive.
        params, model_state, key = jax.tree.map(_strong_copy, (params, model_state, key))
        return TrainState(zero_count(), params, self.tx.init(params), model_state, key)

    def step(
        self, placement: Placement, state: TrainState, batch: PyTree
    ) -> tuple[TrainState, dict[str, Any], Outputs]:
        """The next state, the step's metrics and the loss's auxiliary outputs."""
        key = None if state.key is None else jax.random.fold_in(state.key, state.step)
        has_model_state = bool(jax.tree.leaves(state.model_state))
        means = spread(
            self.objective,
            Inputs(state.params, fold_keys(state.model_state, state.step), key),
            batch,
            mesh=self.mesh.abstract_mesh,
            axes=self.axes,
            splits=placement.model_splits,
            scatter=placement.scatter,
            span_devices=has_model_state if self.span_devices is None else self.span_devices,
        )

        def in_pieces(leaves: list[jax.Array]) -> list[jax.Array]:
            return jax.lax.with_sharding_constraint(leaves, [s.spec for s in placement.pieces])

        # For a complex leaf, the direction of steepest ascent is the conjugate of JAX's gradient.
        grads = gradient_tree(state.params, in_pieces([grad.conj() for grad in means.grads]))
        params = with_trained_leaves(state.params, in_pieces(trained_leaves(state.params)))
        updates, opt_state = self.tx.update(grads, state.opt_state, params, value=means.loss)
        moved = in_pieces(trained_leaves(apply_updates(params, updates)))
        new = state._replace(
            step=increment(state.step),
            params=with_trained_leaves(params, moved),
            opt_state=opt_state,
            model_state=with_keys_of(state.model_state, means.model_state),
        )
        metrics = {"loss": means.loss, "grad_norm": global_norm(grads)} | reported_values(opt_state)
        return new, metrics, means.aux


def _strong_copy(leaf: jax.Array) -> jax.Array:
    """A weakly typed leaf would change type on the first step, and so compile a second one."""
    return jnp.array(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else jnp.copy(leaf)
