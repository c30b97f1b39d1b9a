"""What the parts of a batch tell about the gradient's noise, at the cost of three scalars."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.numerics import divide_or
from gradtx.data import batch_size_of
from gradtx.optimizers.gradient_noise import PartSquares
from gradtx.train.objective import Inputs, Objective, total
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import MeshAxes, varying_axes


def check_parts(objective: Objective, parts: int) -> None:
    if objective.noise_leaves is not None and parts < 2:
        raise ValueError(
            f"{objective.caller}: the noise is measured between the parts of a batch, and there "
            "is only one. Pass microbatches=2 or more. Devices count as parts too, unless "
            "microbatches span them, as they do with a model state, FSDP or a loss that names "
            "the data axis."
        )


def noise_norm(
    objective: Objective, grads: Sequence[jax.Array], trained: Sequence[jax.Array], axes: MeshAxes
) -> jax.Array:
    """The norm of the measured gradients, also where `shard_map` has split the parameters."""
    chosen = objective.noise_leaves or ()
    model_axes = [tuple(sorted(varying_axes(trained[i]) - set(axes), key=str)) for i in chosen]
    return norm_of_leaves([grads[i] for i in chosen], model_axes, may_overflow=True)


def part_squares(
    objective: Objective, inputs: Inputs, batch: PyTree, weighted_norm: jax.Array, weight: jax.Array
) -> PartSquares:
    """One part's entry, from the norm of its gradient times its `weight`."""
    examples = jnp.array(batch_size_of(objective.caller, batch), jnp.int32)
    if objective.weight_fn is not None:
        # The tokens of a sequence are not independent, so examples are counted, but not padding.
        singles = jax.tree.map(lambda x: x[:, None], batch)
        each = jax.vmap(lambda single: total(objective.weights(inputs, single)))(singles)
        examples = jnp.sum(each != 0, dtype=jnp.int32)
    norm = divide_or(0, weighted_norm, weight.astype(weighted_norm.dtype))
    return PartSquares(norm**2, jnp.ones((), jnp.int32), examples)
