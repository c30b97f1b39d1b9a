"""Lifts the maths of one matrix to a transform of trees."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import AnyTransform, EmptyState, PyTree, Transform, checks
from gradtx.base.dtypes import common_dtype, is_trainable, wide_dtype
from gradtx.base.extras import is_optax_probe
from gradtx.engine import (
    Flow,
    Moments,
    Pending,
    Scope,
    Stage,
    as_stage,
    as_transform,
    declare_state,
)
from gradtx.engine.declarations import declaration_of
from gradtx.engine.leaf_step import in_precision_of
from gradtx.engine.rule import Begin, options_and_inputs
from gradtx.sharding.block_devices import Devices
from gradtx.sharding.exchange import Sharded, Work
from gradtx.tree import Axes, AxesByGlob, AxisSpec, Choice, FlatTree, Keys
from gradtx.tree.matrices import Matrices, Matrix
from gradtx.tree.paths import unbox

type MatrixRule = Callable[..., tuple[jax.Array, Moments]]


class Blocks:
    """The blocks of a tree's matrices. A `per_matrix` rule's `init` builds its state with this."""

    def __init__(self, scope: Scope, matrices: Mapping[int, Matrices], devices: Devices | None):
        self._scope, self._matrices, self._devices = scope, matrices, devices

    def each(self, first: Callable[[jax.Array], jax.Array]) -> PyTree:
        """A "block" field, which starts as `first(block)` for a block of zeros.

        It has the parameters' paths. A leaf's array has axes for its layers and experts, for the
        rows and columns of blocks, and then those of `first`. A fused matrix has a dict of parts.
        """
        return self._field(first, lambda grid: grid)

    def each_side(self, first: Callable[[jax.Array], jax.Array], axis: int) -> PyTree:
        """A field that each row (0) or column (1) of blocks shares, and so cannot change."""
        return self._field(
            first, lambda grid: (*grid[:-2], *((1, grid[-1]) if axis else (grid[-2], 1)))
        )

    def _field(self, first: Callable[[jax.Array], jax.Array], kept: Callable[..., Any]) -> PyTree:
        if is_optax_probe(self._scope.tree.tree):
            return jnp.zeros(())  # so that `optax.tree_map_params` does not take this for a moment
        values = {}
        for index, matrices in self._matrices.items():
            param = self._scope.params[index]
            parts: dict[str, jax.Array] = {}
            for side, grid in zip(matrices.columns, matrices.grids, strict=True):
                value = first(jnp.zeros((matrices.rows.length, side.length), wide_dtype(param)))
                if not is_trainable(value):
                    raise TypeError("per_matrix: a block's state must be floating or complex.")
                shape, value = (
                    kept(grid) + jnp.shape(value),
                    jnp.asarray(value, jnp.result_type(value)),
                )
                if self._devices is None:
                    value = jnp.broadcast_to(value, shape)
                else:
                    split = self._devices.state_split(index, shape)
                    value = self._devices.repeated(value, shape, split, param)
                parts[str(len(parts))] = value
            values[index] = parts if matrices.axes.parts else parts["0"]
        # A Flax box's sharding names would not fit, so the arrays go into a tree without boxes.
        marked = unbox(self._scope.tree_of({index: jnp.zeros(()) for index in values}))
        flat = FlatTree(marked)
        return flat.replace({self._scope.tree.keys[index]: x for index, x in values.items()})


@declare_state("per_matrix", own="inner", beside="inner")
class BesideState(NamedTuple):
    own: Any
    beside: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _BlockCall:
    """The rule with this step's arguments, as a `BlockFunction`."""

    rule: MatrixRule = dataclasses.field(metadata={"static": True})
    beside: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    options: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})
    is_fixed: bool = dataclasses.field(metadata={"static": True})
    inputs: Moments
    is_open: jax.Array | None

    def __call__(self, matrix: Matrix, blocks: list[jax.Array], state: Moments) -> Any:
        update, *others = blocks
        arguments = {name: in_precision_of(x, update.dtype) for name, x in self.inputs.items()}
        arguments |= dict(self.options) | dict(zip(self.beside, others, strict=True)) | state
        with jax.numpy_dtype_promotion("standard"):
            returned = self.rule(update, matrix, **arguments)
        state = {} if self.is_fixed else state
        wanted, found = jax.tree.map(jnp.shape, ((update, state), returned))
        if found != wanted:
            raise TypeError(
                "per_matrix: the rule must return the update and a dict of the state's "
                f'"block" fields, of the shapes {wanted}, and not {found}.'
            )
        result, new = returned
        new = {name: new[name].astype(old.dtype) for name, old in state.items()}
        if self.is_open is not None:
            new = jax.tree.map(functools.partial(jnp.where, self.is_open), new, state)
        return result.astype(update.dtype), new


@dataclasses.dataclass(frozen=True, eq=False)
class PerMatrix(Stage):
    """The stage behind `per_matrix`."""

    name: str
    rule: MatrixRule
    init_state: Callable[[Blocks], Any]
    begin: Begin
    constants: Mapping[str, Any]
    beside: Mapping[str, Stage]
    block_size: int | None
    axes: AxisSpec
    is_fixed: ClassVar[bool] = False  # whether the rule only reads its state

    def children(self) -> tuple[Stage, ...]:
        return tuple(self.beside.values())

    def _found(self, scope: Scope) -> tuple[Scope, dict[int, Axes], dict[int, Matrices]]:
        views, shapes = self.axes.matrices(scope.tree, scope.active), scope.tree.shapes
        matrices = {i: Matrices(shapes[i], axes, self.block_size) for i, axes in views.items()}
        return scope.only(views), views, matrices

    def init(self, scope: Scope) -> Any:
        scope, views, matrices = self._found(scope)
        self.axes.assume(scope.tree, views)
        devices = Devices(scope, views, {index: scope.params[index] for index in views})
        own = self.init_state(Blocks(scope, matrices, devices))
        beside = {name: stage.init(scope) for name, stage in self.beside.items()}
        return BesideState(own, beside) if beside else own

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        scope, views, matrices = self._found(scope)
        own = state.own if self.beside else state
        operands, pending = [flow.values(scope)], {}
        flow.require_known_shards(scope)
        for name, stage in self.beside.items():
            fork = flow.fork(operands[0])
            pending[name] = stage.run(fork, scope, state.beside[name])
            operands.append(fork.values(scope))
        devices = Devices(scope, views, operands[0])
        declared = declaration_of(own)
        old = {f: FlatTree(getattr(own, f)) for f in (declared.fields("block") if declared else ())}
        whole = self._whole_shapes(dataclasses.replace(scope, params=operands[0]), matrices, old)

        def held(index: int, grid: tuple[int, ...], keys: Keys, field: str) -> Sharded:
            shape, array = whole[field].get(keys).shape, old[field].get(keys)
            split = devices.state_split(index, shape)
            if array is None or array.shape != devices.shard_shape(shape, split):
                raise ValueError(
                    f'{self.name}: the state does not fit "{scope.tree.paths[index]}". Call init '
                    "with the same tree, axes, method and block_size as update."
                )
            if shape[: len(grid)] == grid:
                return Sharded(array, split)
            each = grid + shape[len(grid) :]
            return devices.shared(Sharded(array, split), shape, each, index)

        works, places = [], {i: places_of(scope.tree.keys[i], matrices[i]) for i in views}
        for index, owners in devices.owners.items():
            dtype = common_dtype(wide_dtype(operands[0][index]), flow.dtypes[index])
            arrays = [Sharded(each[index].astype(dtype), owners.split) for each in operands]
            parts = zip(matrices[index].grids, places[index], strict=True)
            states = [{field: held(index, *part, field) for field in old} for part in parts]
            works.append(Work(matrices[index], owners, arrays, states, self.is_fixed))
        own, scalars = self.begin(own)
        options, inputs = options_and_inputs({**self.constants, **scalars})
        is_open = None if flow.gate is None else flow.gate.is_open
        call = _BlockCall(self.rule, tuple(self.beside), options, self.is_fixed, inputs, is_open)
        results = devices.map(call, works)
        new: dict[Keys, Any] = {}
        for index, result in zip(views, results, strict=True):
            flow.put(index, result.operands[0].array)
            new |= zip(places[index], result.states, strict=True)
        if flow.gate is not None:
            flow.gate.selected |= {id(x): x for x in jax.tree.leaves(list(new.values()))}
        changed = () if self.is_fixed else old
        fields = {f: old[f].replace({k: each[f].array for k, each in new.items()}) for f in changed}
        own = own._replace(**fields) if fields else own
        return lambda: BesideState(own, {k: f() for k, f in pending.items()}) if pending else own

    def _whole_shapes(self, scope: Scope, matrices: Any, fields: Any) -> dict[str, FlatTree]:
        """A shard of a state does not show whether it is one."""
        state = jax.eval_shape(lambda: self.init_state(Blocks(scope, matrices, None)))
        return {field: FlatTree(getattr(state, field)) for field in fields}


def places_of(keys: Keys, matrices: Matrices) -> list[Keys]:
    parts = range(len(matrices.columns))
    return [(*keys, str(part)) for part in parts] if matrices.axes.parts else [keys]


@checks.checked
def per_matrix(
    rule: MatrixRule,
    *,
    init: Callable[[Blocks], Any] = lambda blocks: EmptyState(),
    begin: Begin = lambda state: (state, {}),
    constants: Mapping[str, Any] | None = None,
    beside: Mapping[str, AnyTransform] | None = None,
    block_size: checks.Count | None = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Make a transform from its maths for one matrix. Vectors pass unchanged.

    The rule sees each layer, expert and fused part that `find_axes` shows as an array of shape
    (inputs, outputs), in at least float32. It sees all of it however the leaf is sharded, on one
    device. If the blocks do not divide among the devices, it is also called on padding of zeros.

    Args:
        rule: `rule(update, matrix, **arguments)` returns the new update and a dict of the block's
            new state. `matrix` is a `Matrix`. The arguments are the state's "block" fields,
            `constants`, `beside`, and what `begin` returns.
        init: Builds the state, a NamedTuple with `declare_state`. `blocks.each(function)` makes a
            "block" field, whose first value is `function` of a block of zeros.
        begin: Runs once a step, as for `per_leaf`.
        constants: Hashable options, and numbers or arrays, which may be traced.
        beside: Transforms by name, such as a momentum. Each gets the same update as the rule,
            and the rule gets its result under that name.
        block_size: If given, a side longer than this is cut into equal blocks, with zeros to fill
            the last, and the rule sees one block at a time. The mesh has no say in that.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob, for what `find_axes` cannot tell.

    Examples:
        >>> def unit_columns(update, matrix):
        ...     return update / jnp.linalg.norm(update, axis=0, keepdims=True), {}
        >>> tx, grads = gradtx.per_matrix(unit_columns), jnp.array([[0.0, 2.0], [-3.0, 0.0]])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [[0.0, 1.0], [-1.0, 0.0]]
    """
    shared = set(constants or ()) & set(beside or ())
    checks.require(not shared, f"constants and beside both name {sorted(shared)}.")
    stages = {name: as_stage(f"beside[{name!r}]", tx) for name, tx in (beside or {}).items()}
    given = rule, init, begin, constants or {}, stages, block_size
    return as_transform(PerMatrix(checks.caller(), *given, AxisSpec.of(stacked, axes)))
