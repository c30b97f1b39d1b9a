"""Different transforms for different leaves."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from gradtx.base import checks
from gradtx.base.protocol import AnyTransform, Transform
from gradtx.engine.flow import Flow
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_stage, as_transform
from gradtx.tree.paths import FlatTree
from gradtx.tree.selection import Choice, Selection, values_by_leaf


class MaskedState(NamedTuple):
    inner_state: Any


class PartitionState(NamedTuple):
    inner_states: dict[Any, MaskedState]


def _run_masked(
    inner: Stage, flow: Flow, scope: Scope, state: MaskedState, mask_keywords: bool
) -> Callable[[], MaskedState]:
    keywords = flow.keywords
    if mask_keywords:
        shape: Any = jax.tree.structure(flow.tree.tree)
        flow.keywords = keywords | {
            name: scope.tree_of(dict(enumerate(FlatTree(value).leaves)))
            for name, value in keywords.items()
            if jax.tree.structure(value) == shape
        }
    pending = inner.run(flow, scope, state.inner_state)
    flow.keywords = keywords
    return lambda: MaskedState(pending())


def _frozen_by(inner: Stage, scope: Scope) -> set[int]:
    return set(scope.active) - set(inner.trained(scope).active)


class _Masked(Stage):
    def __init__(
        self, inner: Stage, mask: Selection, stacked: Selection, mask_keywords: bool
    ) -> None:
        self._inner = inner
        self._mask = mask
        self._stacked = stacked
        self._mask_keywords = mask_keywords

    def children(self) -> tuple[Stage, ...]:
        return (self._inner,)

    def _chosen(self, scope: Scope) -> Scope:
        return scope.chosen(self._mask, self._stacked.stacked_axes(scope.tree, scope.active))

    def trained(self, scope: Scope) -> Scope:
        return scope.apart_from(_frozen_by(self._inner, self._chosen(scope)))

    def init(self, scope: Scope) -> MaskedState:
        return MaskedState(self._inner.init(self._chosen(scope)))

    def run(self, flow: Flow, scope: Scope, state: MaskedState) -> Pending:
        return _run_masked(self._inner, flow, self._chosen(scope), state, self._mask_keywords)


@checks.names_errors
def masked(
    inner: AnyTransform,
    mask: Choice,
    *,
    mask_compatible_extra_args: bool = False,
    stacked: Choice = None,
) -> Transform:
    """Apply `inner` to the chosen leaves. The others pass unchanged: to stop them, `freeze` them.

    Args:
        inner: Any transform.
        mask: The leaves that it sees.
        mask_compatible_extra_args: Whether to mask keywords that are trees like the gradient too.
        stacked: The leaves whose leading axis counts layers, for `gradtx.vectors`.

    Examples:
        >>> tx = gradtx.masked(gradtx.scale(10.0), "head/*")
        >>> grads = {"base": {"w": 1.0}, "head": {"w": 1.0}}
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'base': {'w': 1.0}, 'head': {'w': 10.0}}
    """
    return as_transform(
        _Masked(
            as_stage("inner", inner),
            Selection("mask", mask),
            Selection.of("stacked", stacked, default=False),
            checks.flag("mask_compatible_extra_args", mask_compatible_extra_args),
        )
    )


class _Partition(Stage):
    def __init__(self, stages: dict[Hashable, Stage], labels: Any, mask_keywords: bool) -> None:
        self._stages = stages
        self._labels = labels
        self._mask_keywords = mask_keywords

    def children(self) -> tuple[Stage, ...]:
        return tuple(self._stages.values())

    def _groups(self, scope: Scope) -> dict[Hashable, Scope]:
        members: dict[Hashable, list[int]] = {label: [] for label in self._stages}
        for index, label in self._label_of_each(scope).items():
            if label not in members:
                raise ValueError(
                    f'partition: "{scope.tree.paths[index]}" has the label {label!r}, but '
                    f"transforms has only {list(members)}. Add a transform for it."
                )
            members[label].append(index)
        return {label: scope.only(positions) for label, positions in members.items()}

    def _label_of_each(self, scope: Scope) -> dict[int, Hashable]:
        if not scope.active:
            return {}
        if not _are_patterns(self._labels, scope.tree):
            return values_by_leaf("partition: param_labels", self._labels, scope.tree, scope.active)
        labels: dict[int, Hashable] = {}
        for glob, label in self._labels.items():
            chosen = Selection("param_labels", glob, caller="partition")
            labels = dict.fromkeys(chosen.pick(scope.tree, scope.active), label) | labels
        if missing := [index for index in scope.active if index not in labels]:
            raise ValueError(
                f'partition: no pattern in param_labels matches "{scope.tree.paths[missing[0]]}". '
                'End it with "*" and the label for all other leaves.'
            )
        return dict(sorted(labels.items()))

    def trained(self, scope: Scope) -> Scope:
        groups = self._groups(scope).items()
        return scope.apart_from(
            i for k, group in groups for i in _frozen_by(self._stages[k], group)
        )

    def init(self, scope: Scope) -> PartitionState:
        groups = self._groups(scope)
        return PartitionState(
            {label: MaskedState(stage.init(groups[label])) for label, stage in self._stages.items()}
        )

    def run(self, flow: Flow, scope: Scope, state: PartitionState) -> Pending:
        groups, states = self._groups(scope), state.inner_states
        pending = {
            label: _run_masked(stage, flow, groups[label], states[label], self._mask_keywords)
            for label, stage in self._stages.items()
        }
        return lambda: PartitionState({label: new() for label, new in pending.items()})


def _are_patterns(labels: Any, tree: FlatTree) -> bool:
    """Whether `labels` is a dict from globs to labels, and not a prefix of the tree."""
    top_level = {keys[0] for keys in tree.keys if keys}
    return isinstance(labels, dict) and any(
        isinstance(key, str) and key not in top_level and any(sign in key for sign in "*?[/")
        for key in labels
    )


@checks.names_errors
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
    mask_keywords = checks.flag("mask_compatible_extra_args", mask_compatible_extra_args)
    return as_transform(_Partition(stages, param_labels, mask_keywords))
