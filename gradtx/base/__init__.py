"""The types that gradtx shares with Optax. Beside them are dtypes, checks and numerics."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

type PyTree = Any
type Scalar = float | np.floating | np.integer | jax.Array
type Schedule = Callable[[Any], Any]
type ScalarOrSchedule = Scalar | Schedule

# What gradtx accepts, and what it returns: Optax's wrappers forward keywords only to the latter.
AnyTransform = optax.GradientTransformation
Transform = optax.GradientTransformationExtraArgs

# Stands where a transform does not see a leaf. Optax's, so that its wrappers read it too.
MaskedNode: type = optax.MaskedNode
EmptyState = optax.EmptyState
