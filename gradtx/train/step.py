"""The training step of `data_parallel`, as a pure function of global arrays."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, Transform
from gradtx.base.dtypes import is_key, is_low_precision, typed_like, widen_tree
from gradtx.base.numerics import divide_or, increment, zero_count
from gradtx.combinators.bad_steps import judge, no_skips
from gradtx.combinators.example_count import count_skipped
from gradtx.engine import Flow, Scope, as_stage
from gradtx.engine.flow import Gate
from gradtx.optimizers.matrix_rule import PerMatrix
from gradtx.optimizers.metrics import metrics as optimizer_metrics
from gradtx.precision.loss_scaling import LossScaling
from gradtx.precision.master_weights import first_masters, read_masters, write_masters
from gradtx.precision.storage import storages
from gradtx.train.frozen import unfrozen_scope
from gradtx.train.gradient import Aux, Gradient, gradient
from gradtx.train.objective import Inputs, Objective, fold_keys, total, with_keys_of
from gradtx.train.state import TrainState
from gradtx.train.trained import gradient_tree, trained_leaves, with_trained_leaves
from gradtx.tree import FlatTree
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import spec_of
from gradtx.tree.updates import apply_updates


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    """What to minimise, and with what. All fields but the last are `data_parallel`'s arguments."""

    objective: Objective
    tx: Transform
    skip_nonfinite: bool
    spike_factor: Scalar | None
    loss_scaling: LossScaling
    noise_scale: bool
    sam_radius: Scalar | None
    on_cpu: bool

    def first_state(self, params: PyTree, model_state: PyTree, key: Any) -> TrainState:
        # Copies, so that donating the state leaves the caller's arrays alive.
        params, model_state, key = jax.tree.map(_strong_copy, (params, model_state, key))
        opt_state = self.tx.init(widen_tree(params))
        trained = Scope.of_params(params)
        if any(map(is_low_precision, trained.params.values())):
            trained = unfrozen_scope(self.tx, params, opt_state, {})
        master = FlatTree(first_masters(trained, storages(opt_state)))
        frozen = set(trained.params) - set(trained.active)
        # In place of None, flax.serialization still reads the copy that a frozen leaf once had.
        holes = {trained.tree.keys[i]: None for i in frozen if is_low_precision(trained.params[i])}
        return TrainState(
            step=zero_count(),
            params=params,
            opt_state=opt_state,
            model_state=model_state,
            key=key,
            master=master.replace(holes),
            skips=no_skips(),
            loss_scale=self.loss_scaling.first_state(),
        )

    def inputs(self, state: TrainState, loss_args: Mapping[str, Any]) -> Inputs:
        return Inputs(
            params=state.params,
            model_state=fold_keys(state.model_state, state.step),
            key=None if state.key is None else jax.random.fold_in(state.key, state.step),
            loss_args=loss_args,
        )

    def step(
        self,
        state: TrainState,
        batch: PyTree,
        loss_args: Mapping[str, Any],
        tx_args: Mapping[str, Any],
    ) -> tuple[TrainState, dict[str, Any], Aux, jax.Array]:
        """The next state, the metrics, the auxiliary outputs and whether the update failed."""
        scope = unfrozen_scope(self.tx, state.params, state.opt_state, tx_args)
        active = set(scope.active)
        unfrozen = tuple(place for place, index in enumerate(scope.params) if index in active)
        objective = self.objective
        if self.noise_scale:
            objective = dataclasses.replace(objective, noise_leaves=unfrozen)
        # Scaling finds its level by overflowing, so it is safe only where that is skipped.
        scale = state.loss_scale.scale if self.skip_nonfinite else None
        differentiate = functools.partial(_gradient, objective, batch, scale, unfrozen)
        inputs = self.inputs(state, loss_args)
        found, norm = differentiate(inputs)
        metrics = {f"loss/{name}": term for name, term in found.terms.items() if name}
        metrics["loss"] = total(found.terms)
        keywords = {"value": metrics["loss"], "weight": found.weight}
        if self.noise_scale:
            keywords["noise"] = found.squares.noise(norm)
        state = state._replace(params=_in_shards(objective, state.params))
        scope = Scope.of_params(state.params).only(scope.active)
        weights = read_masters("data_parallel", scope, state.master)
        if self.sam_radius is not None:
            factor = divide_or(0, self.sam_radius, norm)
            # From the master weights, so that a move too small for bfloat16 is right on average.
            uphill = trained_leaves(weights)
            for i in unfrozen:
                uphill[i] += factor.astype(found.grads[i].dtype) * found.grads[i]
            params = typed_like(state.params, with_trained_leaves(state.params, uphill))
            second, norm = differentiate(inputs._replace(params=params))
            found = found._replace(grads=second.grads)
        moved = functools.partial(self._moved, state, weights, {**keywords, **tx_args})
        has_failed = jnp.array(False)
        if not self.skip_nonfinite:
            new = moved(found)
        else:
            statistics = trained_leaves((found.model_state, found.overwritten))
            usable = _all(found.weight != 0, jnp.isfinite(norm), *map(jnp.isfinite, statistics))
            probe = sorted(
                (i for i in unfrozen if found.grads[i].size), key=lambda i: found.grads[i].size
            )[:1]
            # A branch or a gate must be decided first. All of this trial but one leaf is dead code.
            decides_first = self.on_cpu or as_stage("tx", self.tx).holds(PerMatrix)
            only = [g if i in probe else jnp.zeros_like(g) for i, g in enumerate(found.grads)]
            new = moved(found._replace(grads=only) if decides_first else found)
            is_sound = _is_sound(state, new, probe)
            has_failed = usable & ~is_sound
            good, skips = judge(
                state.skips, jnp.where(usable & is_sound, norm, jnp.inf), self.spike_factor
            )
            if self.on_cpu:
                # There, a select would make XLA copy the moments.
                new = jax.lax.cond(good, lambda: moved(found), lambda: state)
            else:
                # On a GPU a branch would make the host wait, and a select fuses into the update.
                gate = Gate(good)
                new = moved(found, gate) if decides_first else new
                kept = set(map(id, gate.kept))
                new = jax.tree.map(
                    lambda a, b: a if is_key(a) or id(a) in kept else jnp.where(good, a, b),
                    new,
                    state,
                )
            opt_state = count_skipped(new.opt_state, jnp.where(good, 0, found.weight))
            new = new._replace(skips=skips, opt_state=opt_state)
            metrics |= optimizer_metrics(skips)
        if found.loss_scale is not None:
            metrics["loss_scale"] = state.loss_scale.scale
            following = self.loss_scaling.next_state(state.loss_scale, jnp.isfinite(norm))
            new = new._replace(loss_scale=following)
        metrics = optimizer_metrics(new.opt_state) | metrics | {"grad_norm": norm}
        return new._replace(step=increment(state.step)), metrics, found.aux, has_failed

    def _moved(
        self,
        state: TrainState,
        weights: PyTree,
        keywords: Any,
        found: Gradient,
        gate: Gate | None = None,
    ) -> TrainState:
        """The state after an update. The optimizer sees no dtype below float32."""
        flow = Flow("data_parallel", gradient_tree(state.params, found.grads), weights, keywords)
        flow.gate = gate
        updates, opt_state = as_stage("tx", self.tx).update(flow, state.opt_state)
        leaves = (
            dict(enumerate(trained_leaves(apply_updates(weights, updates)))) | found.overwritten
        )
        moved = _in_shards(self.objective, with_trained_leaves(weights, list(leaves.values())))
        params, master = write_masters(moved, state.params, state.master, state.step)
        return state._replace(
            params=params,
            opt_state=typed_like(state.opt_state, opt_state),
            master=master,
            model_state=with_keys_of(state.model_state, found.model_state),
        )


def _gradient(
    objective: Objective, batch: PyTree, scale: Any, unfrozen: tuple[int, ...], inputs: Inputs
) -> tuple[Gradient, jax.Array]:
    """The batch's results, with the gradient in the optimizer's shards, and its norm."""
    found = gradient(objective, inputs, batch, scale)
    # For a complex leaf, the direction of steepest ascent is the conjugate of JAX's gradient.
    grads = _in_shards(objective, [grad.conj() for grad in found.grads])
    norm = norm_of_leaves([grads[i] for i in unfrozen], [()] * len(unfrozen), may_overflow=True)
    return found._replace(grads=grads), norm


def _is_sound(old: TrainState, new: TrainState, probe: list[int]) -> jax.Array:
    """Whether the update is finite, as far as the learning rates and the smallest leaf show.

    With a finite gradient, what goes wrong is a hyperparameter, and that reaches every element.
    """
    before, after = trained_leaves(old.params), trained_leaves(new.params)
    rates = [
        v for k, v in optimizer_metrics(new.opt_state).items() if k.startswith("learning_rate")
    ]
    kept = [
        jnp.isfinite(widen_tree(after[i])) | ~jnp.isfinite(widen_tree(before[i])) for i in probe
    ]
    return _all(*kept, *map(jnp.isfinite, rates))


def _all(*conditions: jax.Array) -> jax.Array:
    return functools.reduce(jnp.logical_and, map(jnp.all, conditions), jnp.array(True))


def _in_shards(objective: Objective, params: PyTree) -> PyTree:
    specs = list(map(spec_of, objective.shards or ()))
    return with_trained_leaves(
        params, jax.lax.with_sharding_constraint(trained_leaves(params), specs)
    )


def _strong_copy(leaf: jax.Array) -> jax.Array:
    """A weakly typed leaf would change type on the first step, and so compile a second one."""
    return jnp.array(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else jnp.copy(leaf)
