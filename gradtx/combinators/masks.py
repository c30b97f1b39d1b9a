"""Different transforms for different leaves."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax

from gradtx.base import AnyTransform, Transform, checks
from gradtx.engine import (
    Flow,
    Pending,
    Scope,
    Stage,
    Wrapper,
    as_stage,
    as_transform,
    declare_state,
)
from gradtx.tree import AxesByGlob, AxisSpec, Choice, FlatTree, Selection
from gradtx.tree.patterns import matching, values_by_leaf


@declare_state("masked", inner_state="group")
class MaskedState(NamedTuple):
    inner_state: Any


@declare_state("partition", inner_states="groups")
class PartitionState(NamedTuple):
    inner_states: dict[Any, MaskedState]


@dataclasses.dataclass
class _Masked(Wrapper):
    choose: Callable[[Scope], Scope]
    mask_keywords: bool

    def trained(self, scope: Scope) -> Scope:
        chosen = self.choose(scope)
        return scope.apart_from(chosen.apart_from(self.inner.trained(chosen).active).active)

    def init(self, scope: Scope) -> MaskedState:
        return MaskedState(self.inner.init(self.choose(scope)))

    def run(self, flow: Flow, scope: Scope, state: MaskedState) -> Pending:
        scope, keywords = self.choose(scope), flow.keywords
        if self.mask_keywords:
            shape: Any = jax.tree.structure(flow.tree.tree)
            flow.keywords = keywords | {
                name: scope.tree_of(dict(enumerate(FlatTree(value).leaves)))
                for name, value in keywords.items()
                if jax.tree.structure(value) == shape
            }
        pending = self.inner.run(flow, scope, state.inner_state)
        flow.keywords = keywords
        return lambda: MaskedState(pending())


@checks.checked
def masked(
    inner: AnyTransform,
    mask: Choice,
    *,
    mask_compatible_extra_args: bool = False,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Apply `inner` to the chosen leaves. The others pass unchanged: to stop them, `freeze` them.

    Args:
        inner: Any transform.
        mask: The leaves that it sees.
        mask_compatible_extra_args: Whether to mask keywords that are trees like the gradient too.
        stacked: The leaves whose leading axis counts layers, for `gradtx.vectors`.
        axes: `Axes` by glob, for the same.

    Examples:
        >>> tx = gradtx.masked(gradtx.scale(10.0), "head/*")
        >>> grads = {"base": {"w": 1.0}, "head": {"w": 1.0}}
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'base': {'w': 1.0}, 'head': {'w': 10.0}}
    """
    stage, chosen = as_stage("inner", inner), Selection("mask", mask, AxisSpec.of(stacked, axes))
    return as_transform(
        _Masked(stage, lambda scope: scope.chosen(chosen), mask_compatible_extra_args)
    )


@dataclasses.dataclass
class Partition(Stage):
    """`labels` gives the label of each of a scope's leaves."""

    stages: dict[Hashable, Stage]
    labels: Callable[[Scope], Mapping[int, Hashable]]
    mask_keywords: bool = False

    def children(self) -> tuple[Stage, ...]:
        return tuple(self.stages.values())

    def _groups(self, scope: Scope) -> dict[Hashable, _Masked]:
        members: dict[Hashable, list[int]] = {label: [] for label in self.stages}
        for index, label in sorted(self.labels(scope).items()) if scope.active else ():
            if label not in members:
                raise ValueError(
                    f'partition: "{scope.tree.paths[index]}" has the label {label!r}, but '
                    f"transforms has only {list(members)}. Add a transform for it."
                )
            members[label].append(index)
        return {
            label: _Masked(
                self.stages[label], partial(Scope.only, positions=own), self.mask_keywords
            )
            for label, own in members.items()
        }

    def trained(self, scope: Scope) -> Scope:
        for group in self._groups(scope).values():
            scope = group.trained(scope)
        return scope

    def init(self, scope: Scope) -> PartitionState:
        return PartitionState({k: group.init(scope) for k, group in self._groups(scope).items()})

    def run(self, flow: Flow, scope: Scope, state: PartitionState) -> Pending:
        groups = self._groups(scope).items()
        pending = {k: group.run(flow, scope, state.inner_states[k]) for k, group in groups}
        return lambda: PartitionState({label: new() for label, new in pending.items()})


def _labels(given: Any, scope: Scope) -> dict[int, Hashable]:
    subject, tree = "partition: param_labels", scope.tree
    top_level = {keys[0] for keys in tree.keys if keys}
    if not isinstance(given, dict) or not any(
        isinstance(key, str) and key not in top_level and any(sign in key for sign in "*?[/")
        for key in given
    ):
        return values_by_leaf(subject, given, tree, scope.active)
    labels: dict[int, Hashable] = {}
    for glob, label in given.items():
        labels = dict.fromkeys(matching(subject, glob, tree), label) | labels
    if missing := [index for index in scope.active if index not in labels]:
        raise ValueError(
            f'partition: no pattern in param_labels matches "{tree.paths[missing[0]]}". '
            'End it with "*" and the label for all other leaves.'
        )
    return {index: labels[index] for index in scope.active}


@checks.checked
def partition(
    transforms: Mapping[Any, AnyTransform],
    param_labels: Any,
    *,
    mask_compatible_extra_args: bool = False,
) -> Transform:
    """Give each leaf the transform that its label names.

    Args:
        transforms: A transform for each label.
        param_labels: A (prefix) tree of labels, a function that gives one, or a dict from globs
            to labels, in which the first match wins.
        mask_compatible_extra_args: Whether to mask keywords that are trees like the gradient too.

    Examples:
        >>> tx = gradtx.partition(
        ...     {"slow": gradtx.sgd(0.25), "fast": gradtx.sgd(1.0)}, {"head/*": "fast", "*": "slow"}
        ... )
        >>> grads = {"base": {"w": 1.0}, "head": {"w": 1.0}}
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'base': {'w': -0.25}, 'head': {'w': -1.0}}
    """
    if not isinstance(transforms, Mapping):
        raise TypeError(f"partition: transforms must be a dict by label, not {transforms!r}.")
    stages = {label: as_stage(f"transforms[{label!r}]", tx) for label, tx in transforms.items()}
    return as_transform(
        Partition(stages, partial(_labels, param_labels), mask_compatible_extra_args)
    )
