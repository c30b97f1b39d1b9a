"""Lifts the maths of one leaf to a transform of trees."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import is_array
from gradtx.base.protocol import EmptyState, Transform
from gradtx.engine.flow import Flow, Task
from gradtx.engine.leaf import Call, LeafRule, Moments, Operands
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_transform
from gradtx.tree.paths import FlatTree
from gradtx.tree.selection import Choice, Selection

Begin = Callable[[Any], tuple[Any, Mapping[str, Any]]]


@checks.names_errors
def per_leaf(
    rule: LeafRule,
    *,
    init: Callable[[Scope], Any] = lambda leaves: EmptyState(),
    begin: Begin = lambda state: (state, {}),
    moments: Sequence[str] = (),
    constants: Mapping[str, Any] | None = None,
    needs_params: bool = False,
    mask: Choice = None,
    exclude: Choice = None,
    stacked: Choice = None,
    marks: Mapping[str, Choice] | None = None,
    record: str | None = None,
) -> Transform:
    """Make a transform from its maths for one array.

    The transform joins with its neighbours in a chain, computes in at least float32, skips
    integer and `None` leaves, and is right on stacked and sharded leaves. In return the rule must
    work element by element, and reduce only through `leaf.norms`.

    Args:
        rule: `rule(update, leaf, **arguments)` returns the new update and a dict of the new
            moments. Its arguments are this leaf's moments, `constants`, and what `begin` returns.
        init: Builds the state, a NamedTuple. `leaves.full(0)` makes a moment.
        begin: Runs once a step. It takes the state, and returns it with its counters advanced,
            together with a dict of this step's scalars.
        moments: The fields of the state that are shaped like the parameters.
        constants: Hyperparameters: scalars, which may be traced, and hashable options.
        needs_params: Whether the rule reads `leaf.param`.
        mask: The leaves to transform; by default all. The others pass unchanged.
        exclude: Leaves that pass unchanged whatever `mask` says.
        stacked: The leaves whose leading axis counts layers.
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
    checks.function("rule", rule)
    return as_transform(
        Rule(
            name=checks.caller(),
            rule=rule,
            init_state=init,
            begin=begin,
            moments=tuple(moments),
            constants=constants or {},
            needs_params=needs_params,
            mask=Selection.of("mask", mask, default=True),
            exclude=Selection.of("exclude", exclude, default=False),
            stacked=Selection.of("stacked", stacked, default=False),
            marks={k: Selection.of(k, v, default=True) for k, v in (marks or {}).items()},
            record=record,
        )
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Stage):
    """The stage behind `per_leaf`."""

    name: str
    rule: LeafRule
    init_state: Callable[[Scope], Any]
    begin: Begin
    moments: tuple[str, ...]
    constants: Mapping[str, Any]
    needs_params: bool
    mask: Selection
    exclude: Selection
    stacked: Selection
    marks: Mapping[str, Selection]
    record: str | None

    def _narrowed(self, scope: Scope) -> tuple[Scope, dict[int, int]]:
        axes = self.stacked.stacked_axes(scope.tree, scope.active)
        return scope.chosen(self.mask, axes).without(self.exclude, axes), axes

    def init(self, scope: Scope) -> Any:
        scope, axes = self._narrowed(scope)
        state = self.init_state(scope)
        if self.record is None:
            return state
        ones = {
            scope.tree.paths[index]: jnp.ones(_layers(scope, index, axes), jnp.float32)
            for index in scope.active
        }
        return state._replace(**{self.record: ones})

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        scope, axes = self._narrowed(scope)
        if self.needs_params and scope.active and flow.param_tree is None:
            raise ValueError(
                f"{self.name}: needs the parameters. Call update(grads, state, params)."
            )
        if not all(hasattr(state, field) for field in self.moments):
            raise TypeError(
                f"{self.name}: expected a state with the fields {self.moments}, but got "
                f"{type(state).__name__}. Pass what this transform's init returned."
            )
        state, step_scalars = self.begin(state)
        options, scalars = split_arguments({**self.constants, **step_scalars})
        marked = {k: set(v.pick(scope.tree, scope.active, axes)) for k, v in self.marks.items()}
        old = {field: FlatTree(getattr(state, field)) for field in self.moments}
        new: dict[int, Moments] = {index: {} for index in scope.active}
        for index in scope.active:
            marks = frozenset(mark for mark, chosen in marked.items() if index in chosen)
            moments = {k: moment_at(self.name, flow, index, tree) for k, tree in old.items()}
            seed = self._seed(scope, index) if moments else None
            call = Call(self.rule, options, marks, axes[index])
            flow.queue(index, Task(call, Operands(scalars, moments, seed), new[index]))

        def new_state() -> Any:
            fields = {
                field: tree.replace({scope.tree.keys[i]: new[i][field] for i in scope.active})
                for field, tree in old.items()
            }
            if self.record is not None:
                fields[self.record] = getattr(state, self.record) | {
                    scope.tree.paths[index]: _recorded(flow, index, new[index][self.record], axes)
                    for index in scope.active
                }
            return state._replace(**fields) if fields else state

        return new_state

    def _seed(self, scope: Scope, index: int) -> jax.Array | None:
        if scope.rounding_seed is None:
            return None
        label = "/".join((scope.tree.paths[index], *self.moments))
        return scope.rounding_seed + np.uint32(zlib.crc32(label.encode()))


def split_arguments(
    arguments: Mapping[str, Any],
) -> tuple[tuple[tuple[str, Any], ...], dict[str, jax.Array]]:
    """Python values become part of the traced program, and arrays its inputs."""
    arrays = {k: v for k, v in arguments.items() if isinstance(v, jax.Array | np.ndarray)}
    options = tuple((k, v) for k, v in arguments.items() if k not in arrays)
    return options, {name: jnp.asarray(array) for name, array in arrays.items()}


def moment_at(name: str, flow: Flow, index: int, moments: FlatTree) -> jax.Array:
    """The leaf of `moments` that belongs to an update."""
    moment = moments.get(flow.tree.keys[index])
    if not is_array(moment):
        raise ValueError(
            f'{name}: the state has nothing for "{flow.tree.paths[index]}". Call init with the '
            "same tree as update, and pass params to update if that leaf is an integer."
        )
    if jnp.shape(moment) != flow.shape(index):
        raise ValueError(
            f'{name}: the gradient of "{flow.tree.paths[index]}" has shape {flow.shape(index)} '
            f"but its state has {jnp.shape(moment)}. Call init with the same tree as update."
        )
    return moment


def _layers(scope: Scope, index: int, axes: Mapping[int, int]) -> tuple[int, ...]:
    return jnp.shape(scope.params[index])[: axes[index]]


def _recorded(flow: Flow, index: int, value: jax.Array, axes: Mapping[int, int]) -> jax.Array:
    return value.reshape(flow.shape(index)[: axes[index]]).astype(jnp.float32)
