"""Which of a model's matrices are embeddings, and which is its head."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from gradtx.tree.axes import Axes
from gradtx.tree.paths import FlatTree

_WEIGHT = ("kernel", "weight", "w")
_HEAD = re.compile(r"(lm_?)?head|unembed(ding)?|embed_out|logits(_dense)?|classifier|readout")
_EMBEDDING = re.compile(r"(?!patch|time)(.*_)?embed(dings?|_tokens)?|wte|wpe")
_NUMBERED = re.compile(r"(?:params/)?(?:Dense_|layers[_/])(\d+)/(?:kernel|weight)")


def with_roles(
    tree: FlatTree, found: Mapping[int, Axes], declared: Mapping[int, Axes]
) -> dict[int, Axes]:
    """`found`, with these kinds where the user has declared none. A miss stays a "matrix"."""
    plain = [
        i
        for i, axes in found.items()
        if axes.kind == "matrix" and not (declared[i].kind or axes.stack)
    ]
    kinds = {index: axes.kind for index, axes in found.items()}
    for index in plain:
        name = next((key for key in reversed(tree.keys[index]) if key not in _WEIGHT), "").lower()
        if _HEAD.fullmatch(name):
            kinds[index] = "head"
        elif _EMBEDDING.fullmatch(name) and tree.keys[index][-1] != "kernel":
            kinds[index] = "embedding"

    def sides(index: int) -> tuple[int, int]:
        return found[index].sides(tree.shapes[index])

    tables = {index: sides(index) for index, kind in kinds.items() if kind == "embedding"}
    matrices = [index for index, kind in kinds.items() if kind == "matrix"]
    if not {"head", "tied"} & set(kinds.values()):
        mirrors = [
            i for i in matrices if sides(i)[::-1] in tables.values() and len(set(sides(i))) > 1
        ]
        # Linen and the frameworks' sequences number their layers in the order of their calls.
        numbers = {int(m[1]): i for i, p in enumerate(tree.paths) if (m := _NUMBERED.fullmatch(p))}
        last = numbers[max(numbers)] if numbers else None
        if len(mirrors) == 1 and mirrors[0] in plain:
            kinds[mirrors[0]] = "head"
        elif last in matrices and last in plain and not _is_hidden(sides(last)[1], tables.values()):
            kinds[last] = "head"
        else:
            # Any of them may be the head, whose smaller steps are safe for the others too.
            kinds |= {index: "tied" for index in tables if not declared[index].kind}
    return {index: dataclasses.replace(axes, kind=kinds[index]) for index, axes in found.items()}


def _is_hidden(outputs: int, tables: Collection[tuple[int, int]]) -> bool:
    """Whether these are an embedding's width, and not also its vocabulary but for a few marks."""
    is_vocabulary = any(0 <= rows - outputs <= rows // 16 for rows, _ in tables)
    return not is_vocabulary and any(outputs == width for _, width in tables)
