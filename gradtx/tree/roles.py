"""Which of a model's matrices are embeddings, and which is its head."""

import dataclasses
import re
from collections.abc import Mapping

from gradtx.tree.axes import Axes
from gradtx.tree.matrices import Matrices
from gradtx.tree.paths import FlatTree

_WEIGHT = ("kernel", "weight", "w")
_HEAD = re.compile(r"(lm_?)?head|unembed(ding)?|embed_out|logits(_dense)?|classifier|readout")
_EMBEDDING = re.compile(r"(.*_)?embed(dings?|_tokens)?|wte|wpe")
_NUMBERED = re.compile(r"(?:params/)?Dense_(\d+)/kernel")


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
        return Matrices(tree.shapes[index], found[index], None).sides

    if "head" not in kinds.values():
        tables = [sides(index) for index, kind in kinds.items() if kind == "embedding"]
        vocabulary, width = max(tables, default=(0, 0))
        plain = [i for i in plain if kinds[i] == "matrix"]
        mirrors = [i for i in plain if sides(i) == (width, vocabulary)]
        # Linen numbers its layers in the order of their calls.
        numbers = {int(m[1]): i for i, p in enumerate(tree.paths) if (m := _NUMBERED.fullmatch(p))}
        last = numbers[max(numbers)] if numbers else None
        if len(mirrors) == 1 and width != vocabulary:
            kinds[mirrors[0]] = "head"
        elif last in plain and sides(last)[1] != width:
            kinds[last] = "head"
    return {index: dataclasses.replace(axes, kind=kinds[index]) for index, axes in found.items()}
