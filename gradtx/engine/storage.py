"""How moments are stored between steps."""

import dataclasses

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Storage:
    """The default format: a moment keeps its dtype, and is rounded to the nearest value."""

    def dtype_for(self, computed: np.dtype) -> np.dtype:
        """The dtype of a moment that asks for none, and is computed in `computed`."""
        return computed

    def store(self, value: jax.Array, dtype: np.dtype, seed: jax.Array | None) -> jax.Array:
        """`value` in `dtype`. A format that rounds at random gets a `seed` for each array."""
        return value.astype(dtype)
