"""The one place that says what the axes of a tree's leaves mean."""

import contextvars
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradtx.base import checks
from gradtx.base.context import setting
from gradtx.tree.axes import Axes, Role
from gradtx.tree.layouts import read_layouts
from gradtx.tree.paths import FlatTree, Keys
from gradtx.tree.patterns import Choice, counts_by_leaf, matching
from gradtx.tree.roles import possible_heads, possible_tables, with_roles

# Axes by glob. Where several globs match a leaf, the first to say a thing wins.
type AxesByGlob = Mapping[str, Axes] | AxisSpec | None
type Reader = Callable[[FlatTree, Sequence[int]], Mapping[int, Axes]]

_NOTHING = Axes()
_READ_THE_LOSS = (
    "Let gradtx read that from the loss: call dp.init(params, batch=batch), or in a loop of your "
    "own pass axes=gradtx.find_axes(params, loss_fn, batch)."
)
_collected: contextvars.ContextVar[dict[Keys, Axes] | None] = contextvars.ContextVar(
    "declared axes", default=None
)


_assumed: contextvars.ContextVar[dict[Keys, Axes]] = contextvars.ContextVar("assumed axes")
_traced: contextvars.ContextVar[Mapping[Keys, Role]] = contextvars.ContextVar("traced roles")


def collecting_declarations() -> AbstractContextManager[Any]:
    """Gather what the transforms that run in here were told, also those inside Optax's wrappers."""
    return setting(_collected, {})


def using_traced_roles(roles: Mapping[Keys, Role]) -> AbstractContextManager[Any]:
    """Tell the transforms that run in here how the loss uses each leaf, for one example."""
    return setting(_traced, roles)


def traced_roles() -> Mapping[Keys, Role]:
    return _traced.get({})


def read_axes(tree: FlatTree, said: Mapping[int, Axes]) -> dict[int, Axes]:
    """What the user said of each leaf, completed by the trace, or else by what is certain."""
    known = {keys: role.axes for keys, role in traced_roles().items()}
    traced = {i: completed(said[i], known[tree.keys[i]]) for i in said if tree.keys[i] in known}
    said = {**said, **traced}
    vectors = {index: axes for index, axes in traced.items() if axes.kind == "vector"}
    tree = tree.undotted()
    return with_roles(tree, read_layouts(tree, said), said) | vectors


def collecting_assumptions() -> AbstractContextManager[dict[Keys, Axes]]:
    """Gather what the transforms that run in here rely on, with any stack that was declared."""
    return setting(_assumed, {})


def completed(said: Axes, traced: Axes) -> Axes:
    """What the user said of a leaf, with the rest from the trace."""
    if said == _NOTHING:
        return traced
    if said.inputs:
        return said | Axes(kind=None if traced.kind == "vector" else traced.kind)
    layers, experts, inputs, outputs = (
        tuple(axis for axis in axes if axis not in said.stack)
        for axes in (traced.layers, traced.experts, traced.inputs, traced.outputs)
    )
    stack = Axes(sorted(said.layers + layers), sorted(said.experts + experts)) | said
    if said.kind == "vector" or not (inputs and outputs):
        return stack | Axes(kind="vector" if traced.kind == "vector" else None)
    parts = traced.parts if outputs[0] == traced.outputs[0] else ()
    return stack | Axes(inputs=inputs, outputs=outputs, parts=parts, kind=traced.kind)


def _telling(axes: Axes) -> tuple[bool, ...]:
    """Which of several declarations for one leaf says most about how to shard it."""
    return bool(axes.stack), bool(axes.inputs), bool(axes.parts)


class AxisSpec:
    """A transform's `stacked` and `axes`. A `reader` declares more, and comes before both."""

    def __init__(
        self, stacked: Choice = None, axes: AxesByGlob = None, reader: Reader | None = None
    ) -> None:
        self._caller, self._stacked, self._reader = checks.caller(), stacked, reader
        axes = {} if axes is None else axes
        if not isinstance(axes, Mapping) or not all(
            isinstance(glob, str) and isinstance(each, Axes) for glob, each in axes.items()
        ):
            raise TypeError(
                f"{self._caller}: axes must be a dict from globs to gradtx.Axes, such as "
                f'{{"blocks/*": gradtx.Axes(layers=1)}}, not {axes!r}.'
            )
        self._axes: Mapping[str, Axes] = axes

    @classmethod
    def of(cls, stacked: Choice, axes: AxesByGlob) -> "AxisSpec":
        """From a transform's arguments. An optimizer hands its own to its parts as `axes`."""
        return axes if isinstance(axes, cls) else cls(stacked, axes)

    def declared(self, tree: FlatTree, among: Sequence[int]) -> dict[int, Axes]:
        """What the user said of each leaf. Only a fused matrix's outputs are filled in."""
        declared = self._said(tree, among)
        if fused := [index for index, axes in declared.items() if axes.parts]:
            found = self.found(tree, among)
            for index in fused:
                declared[index] |= Axes(outputs=found[index].fused_axis(len(tree.shapes[index])))
        return declared

    def found(self, tree: FlatTree, among: Sequence[int]) -> dict[int, Axes]:
        """What `read_axes` gives. An ambiguous leaf has no `kind`."""
        found = read_axes(tree, self._said(tree, among))
        for index, axes in found.items():
            self._check_parts(tree, index, axes)
        return found

    def refuse_doubtful_kinds(
        self, tree: FlatTree, model: Mapping[int, Axes], among: Collection[int]
    ) -> None:
        """Refuse a leaf of `among` that may well be an embedding, or a tie that may be none."""

        def unknown(indices: Iterable[int]) -> list[int]:
            said = self._said(tree, list(indices))
            return [i for i in said if tree.keys[i] not in _traced.get({}) and not said[i].kind]

        names = tree.undotted()
        doubts = dict.fromkeys(unknown(possible_tables(names, model)), "is an embedding")
        # `data_parallel` checks a tie against the loss in its first step.
        if _traced.get(None) is None and (heads := unknown(possible_heads(names, model))):
            tied = unknown(index for index, axes in model.items() if axes.kind == "tied")
            doubts |= dict.fromkeys(
                tied, f'is the head too, or whether "{tree.paths[heads[-1]]}" is'
            )
        for index in filter(among.__contains__, doubts):
            raise ValueError(
                f'{self._caller}: cannot tell whether "{tree.paths[index]}", of shape '
                f"{tree.shapes[index]}, {doubts[index]}. {_READ_THE_LOSS} Or declare it, with "
                f'axes={{"{tree.paths[index]}": gradtx.Axes(kind=...)}}.'
            )

    def assume(self, tree: FlatTree, found: Mapping[int, Axes], *, kinds: bool = False) -> None:
        """Record that a transform relies on these matrices' axes, and maybe on their kinds."""
        if (assumed := _assumed.get(None)) is None:
            return
        for index, said in self._said(tree, list(found)).items():
            own = found[index]
            sides = Axes(said.layers, said.experts, own.inputs, own.outputs)
            sides = _NOTHING if said.inputs else sides
            kind = Axes(kind=own.kind if kinds and not said.kind else None)
            assumed[tree.keys[index]] = assumed.get(tree.keys[index], _NOTHING) | sides | kind

    def matrices(self, tree: FlatTree, among: Sequence[int]) -> dict[int, Axes]:
        """The axes of the leaves that hold matrices. It refuses to guess."""
        found = self.found(tree, among)
        if unclear := [index for index, axes in found.items() if axes.kind is None]:
            path, more = tree.paths[unclear[0]], len(unclear) - 1
            raise ValueError(
                f'{self._caller}: cannot tell the axes of "{path}", of shape '
                f"{tree.shapes[unclear[0]]}{f', and {more} more' if more else ''}. "
                f"{_READ_THE_LOSS} Or declare it, with stacked= for a first axis of layers, or "
                f'axes={{"{path}": gradtx.Axes(...)}}.'
            )
        return {index: axes for index, axes in found.items() if axes.kind != "vector"}

    def _said(self, tree: FlatTree, among: Sequence[int]) -> dict[int, Axes]:
        said = dict(self._reader(tree, among)) if self._reader and among else {}
        exact = {path: index for index, path in enumerate(tree.paths)} if self._axes else {}
        for glob, axes in self._axes.items() if among else ():
            chosen = (
                [exact[glob]] if glob in exact else matching(f"{self._caller}: axes", glob, tree)
            )
            said |= {index: said.get(index, _NOTHING) | axes for index in chosen}
        if self._stacked is not None:
            subject = f"{self._caller}: stacked"
            for index, count in counts_by_leaf(subject, self._stacked, tree, among).items():
                if count > len(tree.shapes[index]):
                    raise ValueError(
                        f'{subject} chooses "{tree.paths[index]}", whose shape '
                        f"{tree.shapes[index]} has no axis for layers. Leave it out."
                    )
                axes = said.get(index, _NOTHING)
                if count and axes.experts != tuple(range(count)):
                    said[index] = axes | Axes(layers=range(count))
        fitted = {i: self._fitted(tree, i, said[i]) for i in among if i in said}
        if (collected := _collected.get()) is not None:
            for index, axes in fitted.items():
                known = collected.get(tree.keys[index], _NOTHING)
                collected[tree.keys[index]] = max(axes, known, key=_telling)
        return dict.fromkeys(among, _NOTHING) | fitted

    def _fitted(self, tree: FlatTree, index: int, axes: Axes) -> Axes:
        fitted = axes.fitted(len(tree.shapes[index]))
        if fitted is None or (axes.parts and not fitted.own(len(tree.shapes[index]))):
            raise ValueError(
                f'{self._caller}: {axes} do not fit "{tree.paths[index]}" of shape '
                f"{tree.shapes[index]}. Name distinct axes that it has."
            )
        return fitted

    def _check_parts(self, tree: FlatTree, index: int, axes: Axes) -> None:
        shape = tree.shapes[index]
        if axes.parts and sum(axes.part_sizes(shape)) != shape[axis := axes.fused_axis(len(shape))]:
            raise ValueError(
                f'{self._caller}: parts={axes.parts} do not divide axis {axis} of "'
                f'{tree.paths[index]}", of shape {shape}. If that is the wrong axis, name outputs.'
            )
