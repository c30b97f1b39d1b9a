"""The training step of `data_parallel`, as a pure function of global arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gradtx.base import PyTree, Scalar, Transform
from gradtx.base.dtypes import is_low_precision, typed_like, widen_tree
from gradtx.base.numerics import divide_or, increment, zero_count
from gradtx.combinators.bad_steps import judge, no_skips
from gradtx.engine import Scope, as_stage
from gradtx.optimizers.metrics import metrics as optimizer_metrics
from gradtx.precision.loss_scaling import LossScaling
from gradtx.precision.master_weights import first_masters, read_masters, write_masters
from gradtx.train.mesh_gradient import spread
from gradtx.train.microbatches import (
    Inputs,
    Means,
    gradient_tree,
    trained_leaves,
    with_trained_leaves,
)
from gradtx.train.objective import Objective, fold_keys, with_keys_of
from gradtx.train.outputs import Outputs
from gradtx.train.state import Shardings, TrainState
from gradtx.tree import FlatTree
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import MeshAxes
from gradtx.tree.updates import apply_updates


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    """What to minimise, with what, and where. The fields are `data_parallel`'s arguments."""

    objective: Objective
    tx: Transform
    mesh: Mesh
    axes: MeshAxes
    span_devices: bool | None
    skip_nonfinite: bool
    spike_factor: Scalar | None
    loss_scaling: LossScaling
    noise_scale: bool
    sam_radius: Scalar | None

    def first_state(self, params: PyTree, model_state: PyTree, key: Any) -> TrainState:
        # Copies, so that donating the state leaves the caller's arrays alive.
        params, model_state, key = jax.tree.map(_strong_copy, (params, model_state, key))
        trained = self._trained(params)
        master, frozen = FlatTree(first_masters(trained)), set(trained.params) - set(trained.active)
        # In place of None, flax.serialization still reads the copy that a frozen leaf once had.
        holes = {trained.tree.keys[i]: None for i in frozen if is_low_precision(trained.params[i])}
        return TrainState(
            step=zero_count(),
            params=params,
            opt_state=self.tx.init(widen_tree(params)),
            model_state=model_state,
            key=key,
            master=master.replace(holes),
            skips=no_skips(),
            loss_scale=self.loss_scaling.first_state(),
        )

    def step(
        self, shardings: Shardings, state: TrainState, batch: PyTree
    ) -> tuple[TrainState, dict[str, Any], Outputs]:
        """The next state, the step's metrics and the loss's auxiliary outputs."""
        unfrozen = self._unfrozen(state.params)
        objective = self.objective.measuring(unfrozen) if self.noise_scale else self.objective
        means, norm = self._gradient(objective, shardings, state, batch, unfrozen)
        keywords = {"value": means.loss, "weight": means.weight}
        if self.noise_scale:
            keywords["noise"] = means.squares.noise(norm)
        if self.sam_radius is not None:
            factor = divide_or(0, self.sam_radius, norm)
            # From the master weights, so that a move too small for bfloat16 is right on average.
            weights = shardings.in_shards(trained_leaves(self._weights(state)))
            for i in unfrozen:
                weights[i] += factor.astype(means.grads[i].dtype) * means.grads[i]
            params = typed_like(state.params, with_trained_leaves(state.params, weights))
            uphill = state._replace(params=params)
            second, norm = self._gradient(self.objective, shardings, uphill, batch, unfrozen)
            means = means._replace(grads=second.grads)
        state = state._replace(params=_in_shards(shardings, state.params))

        def moved() -> TrainState:
            return self._moved(shardings, state, means, keywords)

        metrics = {"loss": means.loss, "grad_norm": norm}
        if self.skip_nonfinite:
            statistics = [jnp.isfinite(leaf).all() for leaf in trained_leaves(means.model_state)]
            judged = jnp.where(jnp.stack([means.weight != 0, *statistics]).all(), norm, jnp.inf)
            good, skips = judge(state.skips, judged, self.spike_factor)
            # One branch around both the update and its use keeps the step in place.
            new = jax.lax.cond(good, moved, lambda: state)._replace(skips=skips)
            metrics |= optimizer_metrics(skips)
        else:
            new = moved()
        if means.loss_scale is not None:
            metrics["loss_scale"] = state.loss_scale.scale
            scale = self.loss_scaling.next_state(state.loss_scale, jnp.isfinite(norm))
            new = new._replace(loss_scale=scale)
        new = new._replace(step=increment(state.step))
        return new, optimizer_metrics(new.opt_state) | metrics, means.aux

    def _unfrozen(self, params: PyTree) -> list[int]:
        """Their positions among the trained leaves. The others' gradients are never computed."""
        scope = self._trained(params)
        unfrozen = set(scope.active)
        return [position for position, index in enumerate(scope.params) if index in unfrozen]

    def _trained(self, params: PyTree) -> Scope:
        return as_stage("tx", self.tx).trained(Scope.of_params(params))

    def _weights(self, state: TrainState) -> PyTree:
        return read_masters("data_parallel", self._trained(state.params), state.master)

    def _gradient(
        self,
        objective: Objective,
        shardings: Shardings,
        state: TrainState,
        batch: PyTree,
        unfrozen: list[int],
    ) -> tuple[Means, jax.Array]:
        """The batch's means, with the gradient in the optimizer's shards, and its norm."""
        has_model_state = bool(jax.tree.leaves(state.model_state))
        inputs = Inputs(
            params=state.params,
            model_state=fold_keys(state.model_state, state.step),
            key=None if state.key is None else jax.random.fold_in(state.key, state.step),
            # Scaling finds its level by overflowing, so it is safe only where that is skipped.
            loss_scale=state.loss_scale.scale if self.skip_nonfinite else None,
        )
        means = spread(
            objective,
            inputs,
            batch,
            mesh=self.mesh.abstract_mesh,
            axes=self.axes,
            splits=shardings.model_splits,
            scatter=shardings.scatter,
            span_devices=True
            if has_model_state and self.span_devices is None
            else self.span_devices,
        )
        # For a complex leaf, the direction of steepest ascent is the conjugate of JAX's gradient.
        grads = shardings.in_shards([grad.conj() for grad in means.grads])
        norm = norm_of_leaves([grads[i] for i in unfrozen], [()] * len(unfrozen), may_overflow=True)
        return means._replace(grads=grads), norm

    def _moved(
        self, shardings: Shardings, state: TrainState, means: Means, keywords: dict[str, Any]
    ) -> TrainState:
        """The state after an update. The optimizer sees no dtype below float32."""
        wide = self._weights(state)
        gradient = gradient_tree(state.params, means.grads)
        updates, opt_state = self.tx.update(gradient, state.opt_state, wide, **keywords)
        moved = _in_shards(shardings, apply_updates(wide, updates))
        params, master = write_masters(moved, state.params, state.master)
        return state._replace(
            params=params,
            opt_state=typed_like(state.opt_state, opt_state),
            master=master,
            model_state=with_keys_of(state.model_state, means.model_state),
        )


def _in_shards(shardings: Shardings, params: PyTree) -> PyTree:
    return with_trained_leaves(params, shardings.in_shards(trained_leaves(params)))


def _strong_copy(leaf: jax.Array) -> jax.Array:
    """A weakly typed leaf would change type on the first step, and so compile a second one."""
    return jnp.array(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else jnp.copy(leaf)
