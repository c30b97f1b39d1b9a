"""Which matrices are embeddings and heads, as far as their names tell with no traced loss."""

import dataclasses
import re
from collections.abc import Mapping

from gradtx.tree.axes import Axes
from gradtx.tree.paths import FlatTree

_WEIGHT = ("kernel", "weight", "w")
_HEAD = re.compile(r"(lm_?)?head|unembed(ding)?|embed_out|logits(_dense)?|classifier|readout|w_u")
_EMBEDDING = re.compile(
    r"(?!patch|time)(.*_)?emb(ed(dings?|_tokens|_positions)?)?|wte|wpe|w_(e|pos)"
)
# Such a table is never the head as well.
_NO_VOCABULARY = re.compile(r"wpe|pos|type|segment")
# A matrix that is this many times as long as all others is more likely a table than a layer.
_FAR_LONGER = 8


def _name(tree: FlatTree, index: int) -> str:
    """The leaf's own name, or else that of its module."""
    words = (key for key in reversed(tree.keys[index]) if key not in (*_WEIGHT, "embedding"))
    return next((word for word in words if not word.isdigit()), "").lower()


def with_roles(
    tree: FlatTree, found: Mapping[int, Axes], declared: Mapping[int, Axes]
) -> dict[int, Axes]:
    """`found`, with these kinds where the user has declared none. A miss stays a "matrix"."""
    plain = [
        i
        for i, axes in found.items()
        if axes.kind == "matrix" and not (declared[i].kind or axes.stack)
    ]
    found = dict(found)
    for index in plain:
        own = tree.keys[index][-1:]
        if _HEAD.fullmatch(name := _name(tree, index)):
            found[index] = Axes(kind="head") | found[index]
        elif (_EMBEDDING.fullmatch(name) and own != ("kernel",)) or own == ("embedding",):
            *before, width = range(len(tree.shapes[index]))
            rows = Axes(inputs=before, outputs=width, parts=found[index].parts, kind="embedding")
            found[index] = Axes(kind="embedding") | found[index] if declared[index].inputs else rows
    kinds = {index: axes.kind for index, axes in found.items()}

    def sides(index: int) -> tuple[int, int]:
        return found[index].sides(tree.shapes[index])

    tables = {index: sides(index) for index, kind in kinds.items() if kind == "embedding"}
    for index in plain:
        # A head has an embedding's rows as its outputs, whichever way it is stored.
        if (
            kinds[index] == "head"
            and not declared[index].inputs
            and sides(index) in tables.values()
            and len(set(sides(index))) > 1
        ):
            axes = found[index]
            found[index] = dataclasses.replace(axes, inputs=axes.outputs, outputs=axes.inputs)
    if not {"head", "tied"} & set(kinds.values()):
        words = (i for i in tables if not _NO_VOCABULARY.search(_name(tree, i)))
        kinds |= {index: "tied" for index in words if not declared[index].kind}
    return {index: dataclasses.replace(axes, kind=kinds[index]) for index, axes in found.items()}


def possible_heads(tree: FlatTree, found: Mapping[int, Axes]) -> list[int]:
    """The hidden matrices outside the model's scanned or numbered blocks."""
    return [
        index
        for index, axes in found.items()
        if axes.kind == "matrix" and not axes.stack
        if not re.search(r"\d", "".join(tree.keys[index][:-2]))
    ]


def possible_tables(tree: FlatTree, found: Mapping[int, Axes]) -> list[int]:
    """The hidden matrices that are far longer than all others, and are no framework's layer."""
    lengths = {
        i: max(axes.sides(tree.shapes[i])) for i, axes in found.items() if axes.kind == "matrix"
    }
    longest, *others = sorted(set(lengths.values()), reverse=True) or [0]
    if not others or longest < _FAR_LONGER * others[0]:
        return []

    def is_layer(keys: tuple[str, ...]) -> bool:
        return keys[-1:] == ("kernel",) or tree.get((*keys[:-1], "bias")) is not None

    return [i for i, length in lengths.items() if length == longest and not is_layer(tree.keys[i])]
