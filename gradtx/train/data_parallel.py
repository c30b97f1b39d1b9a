"""`data_parallel`: the whole large-batch step in one call."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from gradtx.base import AnyTransform, PyTree, checks
from gradtx.base.dtypes import widen_tree
from gradtx.combinators.bad_steps import SpikeFactor
from gradtx.combinators.chain import chain
from gradtx.engine import as_stage, as_transform
from gradtx.optimizers.gradient_noise import NoiseTracker, track_noise
from gradtx.precision.loss_scaling import LossScaling
from gradtx.sharding.mesh import as_axes, data_axes
from gradtx.sharding.placement import Placement, model_split
from gradtx.train.evaluation import evaluate
from gradtx.train.global_batch import Feeder, put
from gradtx.train.objective import Objective
from gradtx.train.outputs import Outputs
from gradtx.train.parameters import (
    refuse_donated,
    refuse_model_state,
    refuse_objects,
    refuse_settings,
)
from gradtx.train.state import Shardings, TrainState
from gradtx.train.step import Training
from gradtx.tree import Axes, FlatTree
from gradtx.tree.axis_spec import collecting_declarations
from gradtx.tree.layouts import read_layouts
from gradtx.tree.shards import with_auto_axes


class _Program(NamedTuple):
    shardings: Shardings
    step: Any


class DataParallel:
    """What `data_parallel` returns. It also unpacks as `init, step`."""

    def __init__(self, training: Training, shard: str, max_skips: int) -> None:
        self._training = training
        self._shard = shard
        self._max_skips = max_skips
        self._steps_until_check = 0
        self._queued: list[jax.Array] = []
        self._feeder = Feeder("data_parallel", training.mesh, training.axes)
        self._programs: dict[Hashable, _Program] = {}

    @property
    def mesh(self) -> Mesh:
        """The devices that the step runs on."""
        return self._training.mesh

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.step))

    def init(self, params: PyTree, *, model_state: PyTree = None, key: Any = None) -> TrainState:
        """The first state, built in place on the mesh. The given arrays stay usable.

        Args:
            params: The parameters. Any split over the mesh's other axes is kept.
            model_state: What the model changes by itself, such as batch statistics. `loss_fn`
                then gets `model_state=` and returns the new one after the loss. Typed random
                keys in it, such as NNX's, are varied for each step and part.
            key: A random key. `loss_fn` then gets `key=`, a new one for each step and part.
        """
        given = _as_arrays({"params": params, "model_state": model_state, "key": key})
        first_state = self._training.first_state
        shapes = jax.eval_shape(first_state, **jax.tree.map(_shape_of, given))
        splits = self._model_splits(given["params"])
        program = self._programs.get(_outline(shapes))
        if program is None or program.shardings.model_splits != splits:
            program = self._programs[_outline(shapes)] = self._compile(shapes, splits)
        shardings = program.shardings.state
        placed = [jax.tree.map(put, tree, getattr(shardings, name)) for name, tree in given.items()]
        build = with_auto_axes(first_state, self.mesh.abstract_mesh, _specs(shardings))
        with self._on_mesh(placed):
            return jax.jit(build, out_shardings=shardings)(*placed)

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        """Train on one batch. The old state's buffers are reused, so keep only the new one.

        Args:
            state: The current state.
            batch: The global batch, as NumPy or JAX arrays. With several processes, each passes
                its own examples.

        Returns:
            The new state, and a dict with `loss`, `grad_norm`, all that `gradtx.metrics` gives,
            `skipped`, `skipped_in_a_row`, `loss_scale` if it is in use, and the loss's auxiliary
            outputs: a dict's entries by name, anything else as `aux`.

        Raises:
            FloatingPointError: If the last `max_skips` steps were all skipped. `state` is intact.
        """
        with self._on_mesh((state, batch)):
            batch = self._feeder.batch(batch, self._training.objective.microbatches)
            program = self._program(state)
            self._watch_skips(state)
            state, metrics = program.step(state, batch)
        self._limit_queue(metrics["loss"])
        return state, metrics

    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        """The step as a program to inspect, as in `dp.lower(state, batch).compile().as_text()`."""
        with self._on_mesh((state, batch)):
            batch = self._feeder.batch(batch, self._training.objective.microbatches)
            return self._program(state).step.lower(state, batch)

    def evaluate(
        self,
        state: TrainState,
        batches: Iterable[PyTree],
        eval_fn: Callable[..., PyTree] | None = None,
    ) -> PyTree:
        """The exact mean of `eval_fn` over batches of any sizes, as NumPy values.

        Args:
            state: The state to evaluate. It stays usable.
            batches: The batches, as for `step`, but with any number of examples.
            eval_fn: `eval_fn(params, batch)` returns a tree of batch means, which are weighted by
                `weight_fn`, and integer counts, which are summed. It gets `model_state=` if the
                state has one, and no key. By default it is `loss_fn`.
        """
        if hasattr(batches, "shape") or hasattr(batches, "keys") or isinstance(batches, tuple):
            raise TypeError(
                "data_parallel: evaluate takes a list or iterator of batches. "
                "Pass [batch], or gradtx.minibatches(data, size, shuffle=False)."
            )
        if eval_fn is None and (state.model_state is not None or state.key is not None):
            raise TypeError(
                "data_parallel: evaluate needs an eval_fn, since loss_fn would run in training "
                "mode. Pass one with dropout off and stored batch statistics."
            )
        splits = self._program(state).shardings.model_splits
        function = eval_fn or self._training.objective.loss_fn
        return evaluate(self._training, self._feeder, splits, function, state, batches)

    def _watch_skips(self, state: TrainState) -> None:
        """Reading the count waits for the device, so read it only when it may be at the limit."""
        if self._steps_until_check <= 0 and not checks.is_traced(state.skips.skipped_in_a_row):
            in_a_row = int(state.skips.skipped_in_a_row)
            if in_a_row >= self._max_skips and self._training.skip_nonfinite:
                raise FloatingPointError(
                    f"data_parallel: the last {in_a_row} steps, up to step {int(state.step)}, were "
                    "all skipped for their gradients. Look for NaN in the data and the loss, or "
                    "restore a checkpoint and lower the learning rate. To go on, raise max_skips."
                )
            self._steps_until_check = self._max_skips - in_a_row
        self._steps_until_check -= 1

    def _limit_queue(self, result: jax.Array) -> None:
        """Several CPU devices can deadlock in jax 0.10 once about 32 steps are queued."""
        on_cpus = self.mesh.size > 1 and self.mesh.devices.flat[0].platform == "cpu"
        if on_cpus and not checks.is_traced(result):
            self._queued.append(result)
            if len(self._queued) > 4:
                self._queued.pop(0).block_until_ready()

    def _on_mesh(self, arguments: PyTree) -> Any:
        traced = checks.is_traced(*jax.tree.leaves(arguments))
        return contextlib.nullcontext() if traced else jax.set_mesh(self.mesh)

    def _model_splits(self, params: PyTree) -> list[Any]:
        return [
            model_split(leaf, self.mesh, self._training.axes) for leaf in jax.tree.leaves(params)
        ]

    def _program(self, state: TrainState) -> _Program:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"data_parallel: expected the state that init returned, not a "
                f"{type(state).__name__}. Call state = dp.init(params), then dp.step(state, batch)."
            )
        for leaf in jax.tree.leaves(state):
            refuse_donated("data_parallel", leaf)
        outline = _outline(state)
        if outline not in self._programs:
            shapes = jax.tree.map(_shape_of, state)
            self._programs[outline] = self._compile(shapes, self._model_splits(state.params))
        return self._programs[outline]

    def _placement(self, params: PyTree, splits: list[Any]) -> Placement:
        with collecting_declarations() as declared:
            jax.eval_shape(lambda params: self._training.tx.init(widen_tree(params)), params)
        tree = FlatTree(params)
        said = {tree.position[keys]: declared.get(keys, Axes()) for keys in tree.arrays()}
        axes = {tree.keys[index]: each for index, each in read_layouts(tree, said).items()}
        data_axes = () if self._shard == "none" else self._training.axes
        return Placement(self.mesh, tree, dict(zip(axes, splits, strict=True)), axes, data_axes)

    def _compile(self, shapes: TrainState, splits: list[Any]) -> _Program:
        training = self._training
        shardings = Shardings.of(
            shapes, self._placement(shapes.params, splits), self._shard == "params"
        )
        whole, rows = PartitionSpec(), PartitionSpec(training.axes)
        run = with_auto_axes(
            functools.partial(training.step, shardings),
            self.mesh.abstract_mesh,
            (_specs(shardings.state), whole, Outputs(whole, rows)),
        )

        def step(state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
            state, metrics, aux = run(state, batch)
            return state, _with_aux(metrics, aux.joined())

        return _Program(
            shardings, jax.jit(step, donate_argnums=0, out_shardings=(shardings.state, None))
        )


def _with_aux(metrics: dict[str, Any], aux: PyTree) -> dict[str, Any]:
    named = {} if aux is None else aux if isinstance(aux, dict) else {"aux": aux}
    if taken := sorted(metrics.keys() & named.keys()):
        raise ValueError(f"data_parallel: the step reports {taken[0]!r} itself. Rename it in aux.")
    return metrics | named


def _as_arrays(trees: dict[str, PyTree]) -> dict[str, PyTree]:
    refuse_settings("data_parallel", trees["params"])
    refuse_model_state("data_parallel", trees["params"], "pass it to init as model_state=")
    refuse_objects("data_parallel", trees)
    return {
        name: jax.tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf), tree)
        for name, tree in trees.items()
    }


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    described = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(described.shape, described.dtype)


def _outline(state: TrainState) -> Hashable:
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(state.params))
    return jax.tree.structure(state), shapes


def _specs(shardings: PyTree) -> PyTree:
    return jax.tree.map(lambda sharding: sharding.spec, shardings)


@checks.checked
def data_parallel(
    loss_fn: Callable[..., Any],
    tx: AnyTransform,
    mesh: Mesh | None = None,
    microbatches: checks.Count = 1,
    weight_fn: Callable[[PyTree], Any] | None = None,
    shard: Literal["none", "state", "params"] = "state",
    noise_scale: bool = False,
    *,
    has_aux: bool = False,
    axis_name: Any = "data",
    span_devices: bool | None = None,
    skip_nonfinite: bool = True,
    max_skips: checks.Count = 50,
    spike_factor: SpikeFactor | None = None,
    loss_scaling: LossScaling = LossScaling(),  # noqa: B008 (it is immutable)
    sam_radius: checks.NonNegative | None = None,
) -> DataParallel:
    """Train on all devices, with the result of one device on the whole batch.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss of the examples that it is given.
            With a model state or `has_aux` it returns a tuple: the loss, the state, then `aux`. If
            an example's loss depends on other examples, as a contrastive one does, pass
            `span_devices=True`.
        tx: Any transform, gradtx's or Optax's, but no line search. It gets the batch's loss and
            weight as the keywords `value` and `weight`.
        mesh: The devices; by default all of them, on one axis.
        microbatches: Into how many parts each device cuts its examples, to save memory.
        weight_fn: `weight_fn(batch)` returns what the loss is a mean over, such as the number of
            unmasked tokens; by default, the examples.
        shard: What to split across devices: nothing, the optimizer's state, or the parameters too.
        noise_scale: Whether to measure the gradient's noise between devices and microbatches, and
            report a smoothed `noise_scale`. Unless `tx` tracks the noise itself, the optimizer
            becomes `chain(track_noise(), tx)`.
        has_aux: Whether `loss_fn` returns auxiliary outputs, combined as in `value_and_grad`.
        axis_name: The mesh's data axis, or a tuple of them.
        span_devices: Whether each microbatch is one array over all devices, so that BatchNorm or a
            contrastive loss sees all its examples. That costs one reduction of the gradient for
            each microbatch instead of each step. By default it is on when there is a model state,
            or the loss names the data axis in a sharding.
        skip_nonfinite: Whether a step changes nothing but the counters if its gradient or model
            state is not finite, or its weight is 0. Turning this off turns loss scaling off too.
        max_skips: After this many skipped steps in a row, `step` raises.
        spike_factor: If given, also skip finite spikes, as `gradtx.skip_nonfinite` does.
        loss_scaling: The bounds and pace of the loss scale, for a loss that computes in float16.
        sam_radius: `ρ` for sharpness-aware minimisation: step from `w` with the gradient at
            `w + ρg/‖g‖`, where `g` is the whole batch's. A step then takes two gradients.

    Examples:
        >>> dp = gradtx.data_parallel(lambda w, x: jnp.mean((w - x) ** 2), gradtx.sgd(0.5))
        >>> state, metrics = dp.step(dp.init(0.0), np.full(8 * jax.device_count(), 3.0))
        >>> float(metrics["loss"]), float(state.params)
        (9.0, 3.0)
    """
    objective = Objective(checks.caller(), loss_fn, weight_fn, has_aux, microbatches)
    stage = as_stage("tx", tx)
    if noise_scale and not stage.holds(NoiseTracker):
        stage = as_stage("tx", chain(track_noise(), tx))
    if mesh is None:
        checks.require(len(as_axes(axis_name)) == 1, "without a mesh, axis_name must be one name.")
        mesh = Mesh(np.array(jax.devices()), as_axes(axis_name))
    if not isinstance(loss_scaling, LossScaling):
        raise TypeError(f"data_parallel: loss_scaling must be a LossScaling, not {loss_scaling!r}.")
    checks.require(skip_nonfinite or spike_factor is None, "spike_factor needs skip_nonfinite.")
    training = Training(
        objective=objective,
        tx=as_transform(stage),
        mesh=mesh,
        axes=data_axes(mesh, axis_name),
        span_devices=span_devices,
        skip_nonfinite=skip_nonfinite,
        spike_factor=spike_factor,
        loss_scaling=loss_scaling,
        noise_scale=noise_scale,
        sam_radius=sam_radius,
    )
    return DataParallel(training, shard, max_skips)
