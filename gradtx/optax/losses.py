"""`optax.losses`, unchanged."""

from typing import TYPE_CHECKING

from gradtx.optax._forward import forwarding

if TYPE_CHECKING:
    from optax.losses import *


__getattr__, __dir__ = forwarding(__name__)
