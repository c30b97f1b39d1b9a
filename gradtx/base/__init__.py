"""The types that gradtx shares with Optax. Beside them are dtypes, checks and numerics."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | np.floating | np.integer | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
ScalarOrSchedule: TypeAlias = Scalar | Schedule

# What gradtx accepts, and what it returns: Optax's wrappers forward keywords only to the latter.
AnyTransform: TypeAlias = optax.GradientTransformation
Transform: TypeAlias = optax.GradientTransformationExtraArgs

# Stands where a transform does not see a leaf. Optax's, so that its wrappers read it too.
MaskedNode: type = optax.MaskedNode
EmptyState: TypeAlias = optax.EmptyState
