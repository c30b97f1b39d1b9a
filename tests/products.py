"""Matrix products on a CPU, with their operands rounded as an accelerator rounds them."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp

# The bits of mantissa that a product keeps at the default precision: TF32, and one bfloat16 pass.
MANTISSAS = {"gpu": 10, "tpu": 7}


@contextlib.contextmanager
def rounded_as_on(platform):
    """While this lasts, each traced product that does not ask for more precision is rounded."""
    primitive = jax.lax.dot_general_p
    bind = primitive.bind

    def rounding(*operands, precision, **parameters):
        if precision in (None, (jax.lax.Precision.DEFAULT,) * 2):
            operands = [
                jax.lax.reduce_precision(x, 8, MANTISSAS[platform]) if x.dtype == jnp.float32 else x
                for x in operands
            ]
        return bind(*operands, precision=precision, **parameters)

    # JAX keeps the traces of jitted functions such as `matmul`.
    jax.clear_caches()
    try:
        with mock.patch.object(primitive, "bind", rounding):
            yield
    finally:
        jax.clear_caches()
