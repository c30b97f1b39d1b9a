"""Where one array can be computed. `zones.py` explains the zones."""

import dataclasses
import enum

from gradtx.jaxprs.graph import Node
from gradtx.jaxprs.rules import Width


class Zone(enum.IntEnum):
    SHARED = enum.auto()
    DATA = enum.auto()
    EXAMPLES = enum.auto()
    TAIL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Place:
    """An array's zone.

    Attributes:
        width: That of its example axis, or None if it can have any, as a broadcast can. Inside a
            scan over the examples, it is the width of the scanned axis.
        cause: In the tail, the first node on the way here that could not stay in the loop.
    """

    zone: Zone
    width: Width | None = None
    cause: Node | None = dataclasses.field(default=None, compare=False)
