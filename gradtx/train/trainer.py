"""What `data_parallel` returns: the calls that users make, from the host's side."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.base import PyTree, checks
from gradtx.data import batch_size_of, check_divides
from gradtx.sharding.hosts import put
from gradtx.sharding.placement import given_splits
from gradtx.train.arguments import (
    checked_keywords,
    checked_model,
    donatable,
    in_place_of,
    refuse_first_rate,
    refuse_loss_scaling,
    shape_of,
)
from gradtx.train.evaluation import Evaluation
from gradtx.train.feeder import Feeder
from gradtx.train.fitting import fitted
from gradtx.train.monitor import Monitor
from gradtx.train.objective import Inputs
from gradtx.train.placing import Trainings, refuse_idle_axes
from gradtx.train.plan import Plan, plan_of
from gradtx.train.refreshing import Refresh
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.train.traced_axes import read_roles
from gradtx.tree import FlatTree
from gradtx.tree.axis_spec import using_traced_roles
from gradtx.tree.shards import with_auto_axes

Keywords = Mapping[str, Any] | None


class DataParallel:
    """What `data_parallel` returns. It also unpacks as `init, step`.

    Attributes:
        mesh: The devices that the step runs on.
    """

    def __init__(self, trainings: Trainings, max_skips: int | None) -> None:
        self.mesh, self._trainings, self._objective = trainings.mesh, trainings, trainings.objective
        on_cpus = self.mesh.size > 1 and self.mesh.devices.flat[0].platform == "cpu"
        self._monitor = Monitor(max_skips, on_cpus)
        self._feeder = Feeder("data_parallel", self.mesh, self._objective.axes)
        self._fitted: dict[Hashable, Training] = {}
        self._refresh = functools.cache(Refresh)
        # The arrays of the state that the last step returned, which need no second look.
        self._latest: tuple[Training | None, list[Any]] = None, []
        # Only a few, since a function that is written inline is a new one on every call.
        self._evaluation = functools.lru_cache(4)(
            lambda training, *given: Evaluation(training.objective, *given)
        )

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.step))

    def init(
        self,
        params: PyTree,
        *,
        batch: PyTree = None,
        model_state: PyTree = None,
        key: Any = None,
        loss_args: Keywords = None,
    ) -> TrainState:
        """The first state, built in place on the mesh. The given arrays stay usable.

        Args:
            params: The parameters. Shardings that they have, or that their Flax boxes name, are
                kept. A function that returns them is run straight into their shards. From
                `jax.ShapeDtypeStruct`s it makes a state of those, and allocates nothing.
            batch: A batch as for `step`, or a global batch's shapes. With it, Muon, Shampoo and
                `large_batch_optimizer` read each weight's role from how the loss uses it.
            model_state: What the model changes by itself, such as batch statistics. `loss_fn`
                then gets `model_state=` and returns the new one after the loss. Typed random
                keys in it, such as NNX's, are varied for each step.
            key: A random key. `loss_fn` then gets `key=`, a new one for each step.
            loss_args: The keywords that `loss_fn` needs for that batch, or their shapes.
        """
        make, params = self._made(params)
        given = checked_model(params, model_state, key)
        leaves = jax.tree.leaves(given)
        training, shapes = self._training_for(given, batch, loss_args)
        self._trainings.remember(shapes, training)
        shardings = training.shardings
        if make is None and any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            return jax.tree.map(shape_of, shapes, shardings)
        model = jax.tree.map(put, given[1:], (shardings.model_state, shardings.key))
        arrays = None if make else jax.tree.map(put, given[0], shardings.params)
        build = training.on_mesh(
            lambda arrays, model: self._trainings.first_state(make() if make else arrays, *model),
            shardings,
        )
        is_traced = checks.is_traced(*leaves)
        if is_traced and set(self.mesh.auto_axes) - set(self._objective.axes):
            # A tracer does not show its split over an Auto model axis. The first step will see it.
            shardings = shardings._replace(params=None, master=None)
        with contextlib.nullcontext() if is_traced else jax.set_mesh(self.mesh):
            state = jax.jit(build, out_shardings=shardings)(arrays, model)
        refuse_first_rate(state.opt_state)
        return state

    def _made(self, params: PyTree) -> tuple[Callable[[], PyTree] | None, PyTree]:
        """The function that returns the parameters, if one was given, and they or their shapes."""
        if not (callable(params) and jax.tree_util.all_leaves([params])):
            return None, params
        return params, jax.eval_shape(with_auto_axes(params, self.mesh.abstract_mesh, jax.P()))

    def _training_for(
        self, given: tuple[PyTree, ...], batch: PyTree, loss_args: Keywords
    ) -> tuple[Training, TrainState]:
        """The step and the state's shapes, for these parameters, model state and key."""
        described, axes = jax.tree.map(shape_of, given), None
        if batch is not None:
            splits = list(given_splits(FlatTree(given[0]), self.mesh).values())
            objective = dataclasses.replace(self._objective, splits=splits)
            keywords = jax.tree.map(shape_of, dict(loss_args or {}))
            inputs = Inputs(*described)._replace(loss_args=keywords)
            size = self._feeder.global_size(batch, objective.microbatches)
            axes = read_roles(objective, inputs, jax.tree.map(shape_of, batch), size)
        with using_traced_roles(axes or {}):
            # A new function each time, since JAX would reuse a trace that had other axes.
            shapes = jax.eval_shape(lambda *x: self._trainings.first_state(*x), *described)
        refuse_loss_scaling(shapes.opt_state)
        return self._trainings.of_shapes(shapes, given[0], axes), shapes

    def step(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        loss_args: Keywords = None,
        tx_args: Keywords = None,
    ) -> tuple[TrainState, dict[str, Any]]:
        """Train on one batch. The old state's buffers are reused, so keep only the new one.

        Args:
            state: The current state.
            batch: The global batch, as NumPy or JAX arrays. With several processes, each passes
                its own examples.
            loss_args: Keywords for `loss_fn`, such as class weights or another network's
                parameters: numbers and trees of arrays, which are never cut up. New values
                compile nothing. `weight_fn` gets those that it names.
            tx_args: Keywords for the optimizer's `update`, such as `value` for
                `optax.contrib.reduce_on_plateau`.

        Returns:
            The new state, and a dict with `loss`, `loss/<name>` for each named term, `grad_norm`,
            all that `gradtx.metrics` gives, `skipped`, `skipped_in_a_row`, `loss_scale` if it is in
            use, and the loss's auxiliary outputs: a dict's entries by name, anything else as `aux`.
            An entry with the name of one of the step's own, such as `loss`, becomes `aux/loss`.

        Raises:
            FloatingPointError: If the last `max_skips` steps were all skipped, or the optimizer
                made an update that is not finite. `state` is intact.
        """
        structure: Any
        leaves, structure = jax.tree.flatten(state)
        training, latest = self._latest
        is_latest = (
            training is not None
            and structure == training.structure
            and all(ref() is leaf for ref, leaf in zip(latest, leaves, strict=True))
            and not leaves[0].is_deleted()
        )
        others = jax.tree.leaves((batch, loss_args, tx_args))
        is_traced = checks.is_traced(*others, *(() if is_latest else leaves))
        with contextlib.nullcontext() if is_traced else jax.set_mesh(self.mesh):
            batch = self._feeder.batch(batch, self._objective.microbatches)
            if training is None or not is_latest:
                training = self._trainings.of_state(state)
                leaves = donatable(leaves, jax.tree.leaves(training.shardings))
            keywords = checked_keywords(loss_args, tx_args, self.mesh, leaves)
            chosen = self._for_arguments(training, state, batch, *keywords)
            run: Any = chosen.jitted
            has_failed: Any = np.False_
            if not is_traced:
                self._monitor.before_step(state)
                if (has_failed := self._monitor.has_failed) is None:
                    has_failed = put(np.False_, training.placement.replicated)
            if chosen.whitened:
                number = None if is_traced else self._monitor.step_number(state)
                run = functools.partial(self._refresh(chosen).around, number)
            leaves, metrics, has_failed = run(leaves, batch, *keywords, has_failed)
        state = jax.tree.unflatten(structure, leaves)
        if not is_traced:
            self._monitor.after_step(state, has_failed)
            self._latest = training, list(map(weakref.ref, leaves))
        return state, metrics

    def lower(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        loss_args: Keywords = None,
        tx_args: Keywords = None,
    ) -> jax.stages.Lowered:
        """The step as a program to inspect, as in `dp.lower(state, batch).compile().as_text()`.

        Only shapes are used, so `dp.init(shapes)` will do for the state, and
        nothing is allocated. `batch` has the size of the global batch.
        """
        with jax.set_mesh(self.mesh):
            training = self._trainings.of_state(state)
            training, arguments = self._described(training, state, batch, loss_args, tx_args)
            return training.lower(*arguments)

    def _described(
        self,
        training: Training,
        state: TrainState,
        batch: PyTree,
        loss_args: Keywords,
        tx_args: Keywords,
    ) -> tuple[Training, tuple[Any, ...]]:
        """The step for these arguments, and their shapes and shardings."""
        size = batch_size_of("data_parallel", batch)
        check_divides("data_parallel", size, self._objective.devices, self._objective.microbatches)
        whole, is_traced = (
            training.placement.replicated,
            checks.is_traced(*jax.tree.leaves((state, loss_args))),
        )

        def described(leaf: Any) -> jax.ShapeDtypeStruct:
            own = getattr(leaf, "sharding", None)
            return shape_of(leaf, own if getattr(own, "mesh", None) == self.mesh else whole)

        arguments = (
            jax.tree.map(shape_of, state, training.shardings),
            jax.tree.map(lambda leaf: shape_of(leaf, self._feeder.sharding), batch),
            *jax.tree.map(described, (dict(loss_args or {}), dict(tx_args or {}))),
        )
        chosen = fitted(training, *arguments) if self._objective.is_auto else training
        if not is_traced:  # a tracer does not show which axes it is split over
            refuse_idle_axes(chosen, *arguments)
        return chosen, arguments

    def _for_arguments(self, training: Training, state: TrainState, *others: PyTree) -> Training:
        """The step for this batch, where that takes a look at the whole program first."""
        if not self._objective.is_auto and not training.unplaced_axes:
            return training
        leaves, structure = jax.tree.flatten(others)
        outline = training, structure, *map(jax.typeof, leaves)
        if outline not in self._fitted:
            self._fitted[outline] = self._described(training, state, *others)[0]
        return self._fitted[outline]

    def plan(
        self,
        params: PyTree,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        key: Any = None,
        loss_args: Keywords = None,
        tx_args: Keywords = None,
    ) -> Plan:
        """What a step will cost each device, and whether it fits. Print the result.

        It compiles the step and allocates nothing, so the mesh may be of `compile_only_devices`.
        The step is that of `init(params, batch=batch)`.

        Args:
            params: The parameters or their shapes, or a function that returns them, as for `init`.
            batch: A global batch, or its shapes. The other arguments are `init`'s and `step`'s.
        """
        _, params = self._made(params)
        params = jax.tree.map(lambda x: shape_of(x, getattr(x, "sharding", None)), params)
        given, batch = checked_model(params, model_state, key), jax.tree.map(shape_of, batch)
        training, state = self._training_for(given, batch, loss_args)
        with jax.set_mesh(self.mesh):
            training, arguments = self._described(training, state, batch, loss_args, tx_args)
            return plan_of(training, *arguments)

    def evaluate(
        self,
        state: TrainState,
        batches: Iterable[PyTree],
        eval_fn: Callable[..., PyTree] | None = None,
        *,
        loss_args: Keywords = None,
        params: PyTree = None,
        per_batch: bool = False,
    ) -> PyTree:
        """What `eval_fn` would give on all the examples of batches of any sizes, as NumPy values.

        Args:
            state: The state to evaluate. It stays usable.
            batches: The batches, as for `step`, but with any number of examples.
            eval_fn: `eval_fn(params, batch)` returns any tree of arrays, such as a perplexity or a
                median. It gets `model_state=` if the state has one, and no key. By default it is
                `loss_fn`.
            loss_args: Keywords for it, as in `step`.
            params: Others in place of the state's, such as `averaged_params(state)`. They are
                cast to its dtypes.
            per_batch: Whether you mean the weighted mean of the batches' values, as for a
                contrastive loss.
        """
        if hasattr(batches, "shape") or hasattr(batches, "keys") or isinstance(batches, tuple):
            raise TypeError(
                "data_parallel: evaluate takes a list or iterator of batches. "
                "Pass [batch], or gradtx.minibatches(data, size, shuffle=False)."
            )
        if eval_fn is None and (state.model_state is not None or state.key is not None):
            raise TypeError(
                "data_parallel: evaluate needs an eval_fn, since loss_fn would run in training "
                "mode. Pass one with dropout off and stored batch statistics. If it needs a "
                "random key, pass that in loss_args."
            )
        training = self._trainings.of_state(state)
        shardings = training.shardings.params, training.shardings.model_state
        params = state.params if params is None else in_place_of(state.params, params)
        model = jax.tree.map(put, (params, state.model_state), shardings)
        keywords, _ = checked_keywords(loss_args, None, self.mesh, [])
        inputs = Inputs(model[0], model[1], loss_args=keywords)
        return self._evaluation(training, eval_fn, per_batch)(
            inputs, self._feeder.whole_batches(batches)
        )
