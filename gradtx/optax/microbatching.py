"""`optax.microbatching`, unchanged."""

from typing import TYPE_CHECKING

from gradtx.optax._forward import forwarding

if TYPE_CHECKING:
    from optax.microbatching import *


__getattr__, __dir__ = forwarding(__name__)
