"""Reading the collectives out of a compiled program's text."""

import math
import re
from typing import NamedTuple

_KINDS = "all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (.+?) ({_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    result_bytes: int
    in_loop: bool


def collectives(text: str) -> list[Collective]:
    """Every collective in the HLO `text`, and whether a loop's body leads to it."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    )
    looped, reached = set(), re.findall(r"body=(%[\w.-]+)", text)
    while reached:
        name = reached.pop()
        if name in bodies and name not in looped:
            looped.add(name)
            reached += re.findall(r"%[\w.-]+", bodies[name])
    return [
        Collective(kind, _bytes(result), name in looped)
        for name, body in bodies.items()
        for result, kind in _COLLECTIVE.findall(body)
    ]


def _bytes(result_type: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in _ARRAY.findall(result_type)
    )


def bytes_sent(found: list[Collective], devices: int) -> float:
    """What each device sends if every collective runs once, on a ring of all `devices`."""
    others = (devices - 1) / devices
    factors = {"all-reduce": 2 * others, "reduce-scatter": devices - 1, "collective-permute": 1}
    return sum(factors.get(each.kind, others) * each.result_bytes for each in found)
