"""`optax.contrib`, with gradtx's own in place wherever it has one."""

from typing import TYPE_CHECKING

from gradtx.optax._forward import forwarding

if TYPE_CHECKING:
    from optax.contrib import *

from gradtx import muon as muon
from gradtx.states import MuonState as MuonState

__getattr__, __dir__ = forwarding(__name__)
