"""Reading kernels and collectives out of a compiled program's text."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtx.sharding.replica_groups import replica_groups

_COLLECTIVES = ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute")
# These return their operands beside their results.
_ECHOING = ("all-gather-start", "all-to-all-start", "collective-permute-start")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Operation(NamedTuple):
    """A kernel, a collective or a conditional. A loop's trips are multiplied out in `runs`."""

    kind: str
    operand_bytes: int
    result_bytes: int
    runs: int
    in_loop: bool
    attributes: str = ""


def operations(text: str) -> list[Operation]:
    """All that one run of the HLO `text` may do, with every branch of a conditional."""
    found = _COMPUTATION.findall(text)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def walk(name: str, runs: int, in_loop: bool) -> Iterator[Operation]:
        sizes = {own: _bytes(result) for own, result, _, _ in bodies[name]}
        for own, _, kind, rest in bodies[name]:
            operands, _, attributes = rest.partition("), ")
            if kind in ("while", "conditional", "call", "async-start"):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
                for inner in dict.fromkeys(n for n in _NAME.findall(attributes) if n in bodies):
                    times = int(trips[1]) if trips else 1
                    yield from walk(inner, runs * times, in_loop or kind == "while")
                if kind == "conditional":
                    yield Operation(kind, 0, 0, runs, in_loop)
            elif kind not in _FREE and not kind.endswith("-done"):
                read = sum(sizes[operand] for operand in set(_NAME.findall(operands)))
                written = sizes[own] - read * (kind in _ECHOING)
                yield Operation(kind.removesuffix("-start"), read, written, runs, in_loop, rest)

    return list(walk(next(name for entry, name, _ in found if entry), 1, False))


def collectives(text: str) -> list[Operation]:
    return [each for each in operations(text) if each.kind in _COLLECTIVES]


def _bytes(result_type: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(size) for size in shape.split(",") if size) // 8
        for bits, shape in _ARRAY.findall(result_type)
    )


def bytes_sent(compiled: jax.stages.Compiled) -> int:
    """The whole buffers of one run's collectives, an all-reduce's twice, as a ring would send."""
    return sum(map(_sent, collectives(compiled.as_text() or "")))


def _sent(each: Operation) -> int:
    passes = 2 if each.kind == "all-reduce" else 1
    return each.runs * max(each.operand_bytes, each.result_bytes) * passes


def bytes_between_hosts(compiled: jax.stages.Compiled, hosts: Sequence[int]) -> int:
    """A device's share of those that leave its host. `hosts` has the host of each mesh position.

    A ring enters and leaves each host once, so the devices that it has there share one crossing.
    """
    total = 0.0
    for each in collectives(compiled.as_text() or ""):
        groups = [np.take(hosts, own) for own in replica_groups(each.attributes, len(hosts))]
        crossing = [own for own in groups if len(set(own)) > 1]
        if each.kind == "collective-permute":
            total += _sent(each) * len(crossing) / len(hosts)
        elif each.kind == "all-to-all":
            total += _sent(each) * sum(np.sum(own != own[0]) for own in crossing) / len(hosts)
        else:
            total += _sent(each) * sum(len(set(own)) for own in crossing) / len(hosts)
    return round(total)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    sizes: Any = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes
