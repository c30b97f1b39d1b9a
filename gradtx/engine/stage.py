"""The inside of a transform, and the way between it and the `(init, update)` protocol."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import optax

from gradtx.base import AnyTransform, MaskedNode, PyTree, Transform, checks
from gradtx.base.context import setting
from gradtx.engine.flow import Flow
from gradtx.engine.scope import OUTER_SPLITS, Scope
from gradtx.tree.paths import FlatTree

# Gives a stage's new state. It may be called only once the flow has finished.
type Pending = Callable[[], Any]


class Stage(abc.ABC):
    """A transform in the form in which it can be joined with its neighbours."""

    @abc.abstractmethod
    def init(self, scope: Scope) -> Any:
        """The first state for the leaves of `scope`."""

    @abc.abstractmethod
    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        """Queue or do one step's work on the leaves of `scope`."""

    def update(self, flow: Flow, state: Any) -> tuple[PyTree, Any]:
        """One whole step."""
        pending = self.run(flow, flow.scope, state)
        return flow.result(), pending()

    def children(self) -> tuple["Stage", ...]:
        """The stages directly inside this one."""
        return ()

    def holds(self, kind: type["Stage"]) -> bool:
        """Whether this stage, or any part of it, is of this kind."""
        return isinstance(self, kind) or any(child.holds(kind) for child in self.children())

    def trained(self, scope: Scope) -> Scope:
        """The leaves of `scope` that this stage does not freeze."""
        for child in self.children():
            scope = child.trained(scope)
        return scope


@dataclasses.dataclass
class Wrapper(Stage):
    """A stage around one other, to which it passes all that it does not override."""

    inner: Stage

    def init(self, scope: Scope) -> Any:
        return self.inner.init(scope)

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        return self.inner.run(flow, scope, state)

    def children(self) -> tuple[Stage, ...]:
        return (self.inner,)


class _Update:
    """An `update` function that remembers its stage.

    It has slots so that `functools.wraps` cannot copy the stage onto a user's wrapper, which
    `chain` would then bypass. `jax.jit` needs the weak reference.
    """

    __slots__ = ("__weakref__", "name", "stage")

    def __init__(self, name: str, stage: Stage) -> None:
        self.name = name
        self.stage = stage

    def init(self, params: PyTree) -> Any:
        with checks.blaming(self.name):
            scope = Scope.of_params(params)
        return self.stage.init(scope)

    def __call__(
        self, updates: PyTree, state: Any, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, Any]:
        return self.stage.update(Flow(self.name, updates, params, keywords), state)

    def __repr__(self) -> str:
        return f"<update of gradtx.{self.name}>"


def as_transform(stage: Stage) -> Transform:
    """The `(init, update)` pair of `stage`."""
    update = _Update(checks.caller(), stage)
    return Transform(update.init, update)


def as_stage(argument: str, transform: AnyTransform) -> Stage:
    """The stage behind a gradtx transform, or one that calls anybody else's."""
    if isinstance(transform, type) or not all(
        callable(getattr(transform, method, None)) for method in ("init", "update")
    ):
        hint = " Call it to build one." if callable(transform) else ""
        raise TypeError(
            f"{checks.caller()}: {argument} must be a transform with init and update, "
            f"not {transform!r}.{hint}"
        )
    if isinstance(transform.update, _Update) and transform.init == transform.update.init:
        return transform.update.stage
    return Foreign(transform)


@dataclasses.dataclass
class Foreign(Stage):
    """A transform from elsewhere. It sees what it would see in Optax's own combinators."""

    transform: AnyTransform

    def init(self, scope: Scope) -> Any:
        return _call_on_shards(scope, self.transform.init, scope.tree_of(scope.params))

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        updates = scope.tree_of(flow.handed_on(scope))
        params = None
        if flow.param_tree is not None:
            # What has no gradient stays in place: a line search calls the model with these.
            active = set(scope.active)
            params = flow.param_tree.replace(
                {
                    flow.tree.keys[index]: param if index in active else MaskedNode()
                    for index, param in flow.params.items()
                }
            )
        keywords = flow.keywords if isinstance(self.transform, Transform | optax.MultiSteps) else {}
        update = functools.partial(self.transform.update, **keywords)
        updates, state = _call_on_shards(scope, update, updates, state, params)
        returned = FlatTree(updates)
        for index in scope.active:
            flow.put(index, returned.get(flow.tree.keys[index]))
        return lambda: state


def _call_on_shards(scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
    with setting(OUTER_SPLITS, {scope.tree.keys[i]: s for i, s in scope.splits.items() if any(s)}):
        return function(*arguments)
