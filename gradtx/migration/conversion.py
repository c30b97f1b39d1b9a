"""One moment or master weight, moved into another's format and onto its devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_trainable
from gradtx.engine.storage import Place, Quantized
from gradtx.precision.corrections import corrected, correction_of, is_correction
from gradtx.precision.quantization import in_full, quantize
from gradtx.sharding.hosts import put


def _copy(template: Any, value: Any, dtype: Any = None) -> jax.Array:
    """A copy of `value` with the shape and sharding of `template`, and by default its dtype."""
    copy = jnp.array(value, dtype or jnp.result_type(template)).reshape(jnp.shape(template))
    if isinstance(template, jax.Array) and template.committed:
        return put(copy, template.sharding)
    return jnp.asarray(np.asarray(copy)) if copy.committed else copy


def moment_like(template: Any, value: Any) -> Any:
    """A copy of `value` in the format of `template`."""
    if not isinstance(template, Quantized):
        # An injected weight decay of 0 is an integer, and the value that replaces it may not be.
        is_wider = is_trainable(value := in_full(value)) and not is_trainable(template)
        return _copy(template, value, jnp.result_type(value) if is_wider else None)
    if not isinstance(value, Quantized):
        wide = _copy(template.codes, value, jnp.float32)
        value = quantize(wide, Place.whole(wide.shape), np.uint32(0))
    return Quantized(*map(_copy, template, value))


def master_like(template: jax.Array, master: Any, param: Any = None) -> jax.Array:
    """A copy of `master` in the format of `template`, which is a master weight from `init`."""
    if is_correction(master) == is_correction(template):
        return _copy(template, master)
    if is_correction(master):
        # A new float32 copy is the parameter itself.
        param = template if param is None else _copy(template, param)
        return _copy(template, corrected(param, _copy(template, master, jnp.int8)))
    master = _copy(template, master, jnp.float32)
    param = _copy(template, master if param is None else param, jnp.bfloat16)
    return _copy(template, correction_of(master, param.astype(jnp.float32)))
