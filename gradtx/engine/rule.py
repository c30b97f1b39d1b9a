"""Lifts the maths of one leaf to a transform of trees."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import EmptyState, Transform, checks
from gradtx.engine.declarations import MOMENTS, declaration_of
from gradtx.engine.flow import Flow
from gradtx.engine.leaf_step import LeafRule, Moments, RuleCall
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_transform
from gradtx.engine.storage import MomentTree, elements
from gradtx.tree.axis_spec import AxesByGlob, AxisSpec
from gradtx.tree.patterns import Choice
from gradtx.tree.selection import Selection
from gradtx.tree.shards import broadcasts, own_shard

Begin = Callable[[Any], tuple[Any, Mapping[str, Any]]]


@checks.checked
def per_leaf(
    rule: LeafRule,
    *,
    init: Callable[[Scope], Any] = lambda leaves: EmptyState(),
    begin: Begin = lambda state: (state, {}),
    moments: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    needs_params: bool = False,
    mask: Choice = None,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
    marks: Mapping[str, Choice] | None = None,
    record: str | None = None,
) -> Transform:
    """Make a transform from its maths for one array.

    The transform joins with its neighbours in a chain, computes in at least float32, skips
    integer and `None` leaves, and is right on stacked and sharded leaves. In return the rule must
    work element by element, and reduce only through `leaf.norms` and `leaf.mean`.

    Args:
        rule: `rule(update, leaf, **arguments)` returns the new update and a dict of the new
            moments. Its arguments are this leaf's moments, `constants`, and what `begin` returns.
        init: Builds the state, a NamedTuple. `leaves.full(value, dtype, without=...)` makes a
            moment, and says how it is stored and which axes it has.
        begin: Runs once a step. It takes the state, and returns it with its counters advanced,
            together with a dict of this step's scalars.
        moments: The state's moments, if `declare_state` does not name them.
        constants: Hashable options, and numbers or arrays, which may be traced.
        needs_params: Whether the rule reads `leaf.param`.
        mask: The leaves to transform; by default all. The others pass unchanged.
        exclude: Leaves that pass unchanged whatever `mask` says.
        stacked: The leaves whose leading axis counts layers.
        axes: `Axes` by glob, for layers along other axes, experts and fused matrices.
        marks: Named choices of leaves. `leaf.marks` has the names that choose the leaf.
        record: A field of the state that keeps one number a layer, in a dict keyed by path. The
            rule returns that number under the same name, beside its moments.

    Examples:
        >>> def sign(update, leaf):
        ...     return jnp.sign(update), {}
        >>> tx = gradtx.chain(gradtx.per_leaf(sign), gradtx.scale(-0.5))
        >>> tx.update(jnp.array([3.0, -0.1]), tx.init(jnp.zeros(2)))[0].tolist()
        [-0.5, 0.5]
    """
    spec = AxisSpec.of(stacked, axes)
    chosen = Selection.of("mask", mask, spec, default=True)
    chosen = chosen.but_not(Selection.of("exclude", exclude, spec, default=False))
    marked = {k: Selection.of(k, v, spec, default=True) for k, v in (marks or {}).items()}
    given = rule, init, begin, moments, constants or {}, needs_params
    return as_transform(Rule(checks.caller(), *given, chosen, spec, marked, record))


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Stage):
    """The stage behind `per_leaf`."""

    name: str
    rule: LeafRule
    init_state: Callable[[Scope], Any]
    begin: Begin
    moments: Sequence[str] | None
    constants: Mapping[str, Any]
    needs_params: bool
    chosen: Selection
    axes: AxisSpec
    marks: Mapping[str, Selection]
    record: str | None

    def _own(self, scope: Scope) -> Scope:
        axes = self.axes.declared(scope.tree, scope.active)
        return dataclasses.replace(scope.chosen(self.chosen), axes=axes)

    def init(self, scope: Scope) -> Any:
        scope = self._own(scope)
        state = self.init_state(scope)
        if self.record is None:
            return state
        ones = {scope.tree.paths[index]: _first_record(scope, index) for index in scope.active}
        return state._replace(**{self.record: ones})

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        scope = self._own(scope)
        if self.needs_params and scope.active and flow.param_tree is None:
            raise ValueError(
                f"{self.name}: needs the parameters. Call update(grads, state, params)."
            )
        old = {field: MomentTree(getattr(state, field)) for field in self._moment_fields(state)}
        state, step_scalars = self.begin(state)
        shared = RuleCall(self.rule, storage=scope.storage, record=self.record)
        calls = bind(self.name, scope, shared, {**self.constants, **step_scalars})
        marked = {k: set(v.pick(scope.tree, scope.active)) for k, v in self.marks.items()}
        new = {}
        for index, call in calls.items():
            has_seed = old and scope.seed is not None
            call = dataclasses.replace(
                call,
                moments=moments_at(self.name, flow, index, old),
                seed=seed_for(scope.seed, scope.tree.paths[index], *old) if has_seed else None,
                marks=frozenset(mark for mark, chosen in marked.items() if index in chosen),
                axes=scope.axes[index],
            )
            new[index] = flow.queue(index, call)

        def new_state() -> Any:
            fields = {
                field: tree.replace(
                    {scope.tree.keys[i]: m[field] for i, m in new.items() if field in m}
                )
                for field, tree in old.items()
            }
            if self.record is not None:
                records = {scope.tree.paths[i]: moments[self.record] for i, moments in new.items()}
                fields[self.record] = getattr(state, self.record) | records
            return state._replace(**fields) if fields else state

        return new_state

    def _moment_fields(self, state: Any) -> Sequence[str]:
        if self.moments is None:
            declared = declaration_of(state)
            fields = declared.fields(*MOMENTS) if declared else []
            return [field for field in fields if getattr(state, field) is not None]
        if not all(hasattr(state, field) for field in self.moments):
            raise TypeError(
                f"{self.name}: expected a state with the fields {tuple(self.moments)}, but got "
                f"{type(state).__name__}. Pass what this transform's init returned."
            )
        return self.moments


def seed_for(seed: Any, *names: str) -> jax.Array:
    """A step's seed, made different for each leaf and field."""
    return seed + np.uint32(zlib.crc32("/".join(names).encode()))


def options_and_inputs(given: Mapping[str, Any]) -> tuple[tuple[tuple[str, Any], ...], Moments]:
    """Python values become part of a rule's traced program, and arrays its inputs."""
    inputs = {k: jnp.asarray(v) for k, v in given.items() if isinstance(v, jax.Array | np.ndarray)}
    return tuple((k, v) for k, v in given.items() if k not in inputs), inputs


def bind(name: str, scope: Scope, call: RuleCall, given: Mapping[str, Any]) -> dict[int, RuleCall]:
    """`call` at each leaf, with these arguments."""
    options, inputs = options_and_inputs(given)
    arrays = {k: v for k, v in inputs.items() if v.ndim}
    scalars = {k: v for k, v in inputs.items() if k not in arrays}
    call = dataclasses.replace(call, options=options, scalars=scalars)

    def at(index: int, array: jax.Array) -> jax.Array:
        shape = scope.tree.shapes[index]
        sizes = (1,) * (len(shape) - array.ndim) + array.shape
        if not broadcasts(sizes, shape):
            raise ValueError(
                f"{name}: a hyperparameter of shape {array.shape} does not broadcast to "
                f'"{scope.tree.paths[index]}" of shape {shape}. Give such leaves their own '
                "optimizer with gradtx.partition."
            )
        split = [axes if n > 1 else () for n, axes in zip(sizes, scope.split(index), strict=True)]
        return own_shard(array.reshape(sizes), split)

    return {
        i: dataclasses.replace(call, arrays={k: at(i, v) for k, v in arrays.items()})
        if arrays
        else call
        for i in scope.active
    }


def moments_at(
    name: str, flow: Flow, index: int, trees: Mapping[str, MomentTree]
) -> dict[str, Any]:
    """An update's leaf in each of `trees`, or None where only the others have one."""
    moments = {field: tree.get(flow.tree.keys[index]) for field, tree in trees.items()}
    shapes = [jnp.shape(elements(moment)) for moment in moments.values() if moment is not None]
    if trees and not shapes:
        raise ValueError(
            f'{name}: the state has nothing for "{flow.tree.paths[index]}". Call init with the '
            "same tree as update, and pass params to update if that leaf is an integer."
        )
    for shape in shapes:
        if not broadcasts(shape, flow.shape(index)):
            raise ValueError(
                f'{name}: the gradient of "{flow.tree.paths[index]}" has shape {flow.shape(index)} '
                f"but its state has {shape}. Call init with the same tree as update."
            )
    return moments


def _first_record(scope: Scope, index: int) -> jax.Array:
    axes, shape = scope.axes[index], jnp.shape(scope.params[index])
    parts = [len(axes.part_sizes(scope.tree.shapes[index]))] if axes.parts else []
    return jnp.ones([shape[axis] for axis in axes.stack] + parts, jnp.float32)
