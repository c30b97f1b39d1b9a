"""Which devices take part in a collective together, from any form in which XLA prints that."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

# As in [2,4]T(1,0): the numbers from 0, reshaped and then transposed.
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
# As in mesh['x'=2,'y'=4], device_ids=([8]) {'y'}.
_MESH = rf"mesh\[(.*?)\](?:, device_ids=\((?:{_IOTA}|([\d,]+))\))? \{{(.*?)\}}"


def replica_groups(attributes: str, devices: int) -> Iterable[Sequence[int]]:
    """The groups of mesh positions in an instruction's text, or a permutation's pairs."""
    text = re.split("(?:replica_groups|source_target_pairs)=", attributes, maxsplit=1)[-1]
    if listed := re.match(r"\{(\{[\d,{}]*\})\}", text):
        return [_numbers(own) for own in listed[1].split("},")]
    if counted := re.match(r"\[([\d,]+)\]<=" + _IOTA, text):
        return _iota(counted[2], counted[3]).reshape(_numbers(counted[1]))
    if named := re.match(_MESH, text):
        order = (
            _iota(named[2], named[3]) if named[2] else _numbers(named[4] or "") or range(devices)
        )
        return _along_axes(named[1], named[5], np.ravel(order))
    return [range(devices)]


def _along_axes(mesh: str, axes: str, order: np.ndarray) -> np.ndarray:
    """An axis such as 'y':(2)4 is the part of size 4 that follows a part of size 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    first = np.arange(len(order))
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", axes):
        length = int(size or sizes[name])
        stride = math.prod([*sizes.values()][[*sizes].index(name) :]) // int(before or 1) // length
        first -= first // stride % length * stride
    return order[np.argsort(first, kind="stable")].reshape(len(set(first)), -1)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(shape: str, order: str | None) -> np.ndarray:
    counted = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return counted.transpose(_numbers(order)) if order else counted
