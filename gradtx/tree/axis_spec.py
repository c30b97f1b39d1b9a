"""The one place that says what the axes of a tree's leaves mean."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradtx.base import PyTree, checks
from gradtx.base.context import setting
from gradtx.base.dtypes import is_trainable
from gradtx.base.tables import table_text
from gradtx.tree.axes import Axes
from gradtx.tree.layouts import read_layouts
from gradtx.tree.paths import FlatTree, Keys
from gradtx.tree.patterns import Choice, counts_by_leaf, matching
from gradtx.tree.roles import with_roles

# Axes by glob. Where several globs match a leaf, the first to say a thing wins.
type AxesByGlob = Mapping[str, Axes] | AxisSpec | None
type Reader = Callable[[FlatTree, Sequence[int]], Mapping[int, Axes]]

_NOTHING = Axes()
_collected: contextvars.ContextVar[dict[Keys, Axes] | None] = contextvars.ContextVar(
    "declared axes", default=None
)


def collecting_declarations() -> AbstractContextManager[Any]:
    """Gather what the transforms that run in here were told, also those inside Optax's wrappers."""
    return setting(_collected, {})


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
        """What the user said and what is certain. An ambiguous leaf has no `kind`."""
        said = self._said(tree, among)
        found = read_layouts(tree, said)
        for index, axes in found.items():
            self._check_parts(tree, index, axes)
        return with_roles(tree, found, said)

    def matrices(self, tree: FlatTree, among: Sequence[int]) -> dict[int, Axes]:
        """The axes of the leaves that hold matrices. It refuses to guess."""
        found = self.found(tree, among)
        if unclear := [index for index, axes in found.items() if axes.kind is None]:
            path, more = tree.paths[unclear[0]], len(unclear) - 1
            raise ValueError(
                f'{self._caller}: cannot tell the axes of "{path}", of shape '
                f"{tree.shapes[unclear[0]]}{f', and {more} more' if more else ''}. "
                "If the first axis counts layers or experts, pass stacked= with a glob for all "
                f'such leaves. Otherwise pass axes={{"{path}": gradtx.Axes(...)}}, with layers=, '
                'experts=, inputs=, outputs= or kind="vector". '
                "print(gradtx.find_axes(params)) shows what is known."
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


class FoundAxes(dict[str, Axes]):
    """Axes by path, which print as a table."""

    shapes: dict[str, tuple[int, ...]]

    def __repr__(self) -> str:
        names = ["layers", "experts", "inputs", "outputs", "parts"]
        names = [name for name in names if any(getattr(axes, name) for axes in self.values())]
        lines = [["leaf", "shape", "kind", *names]]
        for path, axes in self.items():
            cells = (",".join(map(str, getattr(axes, name))) for name in names)
            lines.append([path, str(self.shapes[path]), axes.kind or "ambiguous", *cells])
        return table_text(lines, "<" * len(lines[0]))


@checks.checked
def find_axes(params: PyTree, *, stacked: Choice = None, axes: AxesByGlob = None) -> FoundAxes:
    """What each leaf's axes mean, as Muon sees them: a dict of `Axes` that prints as a table.

    LARS and LAMB use only what they are told. To tell them all this, pass the result as `axes`.

    Args:
        params: The parameters, or their shapes.
        stacked: The leaves whose leading axis counts layers: short for `Axes(layers=0)`.
        axes: A dict from globs to `Axes`. Where several match, the first to say a thing wins.

    Examples:
        >>> gradtx.find_axes({"kernel": jnp.ones((12, 8, 4)), "bias": jnp.ones((12, 4))})
        leaf    shape       kind    layers  inputs  outputs
        bias    (12, 4)     vector  0
        kernel  (12, 8, 4)  matrix  0       1       2
    """
    tree = FlatTree(params)
    trained = [index for index, leaf in enumerate(tree.leaves) if is_trainable(leaf)]
    found = AxisSpec.of(stacked, axes).found(tree, trained)
    result = FoundAxes({tree.paths[index]: each for index, each in found.items()})
    result.shapes = dict(zip(tree.paths, tree.shapes, strict=True))
    return result
