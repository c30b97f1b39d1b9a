"""Under `pmap` or `shard_map`, whether a loss is written for one device or for the whole batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base.dtypes import is_key
from gradtx.jaxprs.equations import named_axes, user_line
from gradtx.jaxprs.graph import Node
from gradtx.jaxprs.interpreter import Apply, bind
from gradtx.jaxprs.split import Split
from gradtx.train.objective import Objective
from gradtx.train.tracing import Traces
from gradtx.tree.shards import as_varying, varying_axes


def has_collectives(objective: Objective, traces: Traces, size: int) -> bool:
    """Whether a mapped loss talks to the other devices, and so is written for one device's part."""
    at = traces.at if objective.microbatches == 1 else traces.at_other_size
    for node in at(size).nodes:
        if node.name != "axis_index" and named_axes(node.eqn) & set(objective.axes):
            if objective.microbatches == 1:
                return True
            raise ValueError(
                f"{objective.caller}: {user_line(node.source.traceback)} has a collective over the "
                "devices, which would see one microbatch at a time. Write the loss as for one "
                "device, with no collective. If you mean it, pass loss_per_microbatch=True."
            )
    return False


def refuse_different_tails(
    objective: Objective, split: Split, terms_with: Callable[[Apply], Sequence[jax.Array]]
) -> None:
    """Refuse a loss that combines the whole batch's sums with a value of one device's own.

    `shard_map` shows such a value in its type. `pmap` does not, so there the losses are compared.
    `terms_with(apply)` computes the loss's terms from the joined sums.
    """
    axes, constants = objective.mapped_axes, (x.constant for x in split.loss.constants)
    outer = [x for x in constants if isinstance(x, jax.core.Tracer) and not is_key(x)]
    refuse = functools.partial(_refuse, objective.caller)
    if any(varying_axes(x) & set(axes) for x in outer):
        refuse()
    if outer and not varying_axes(as_varying(jnp.zeros(()), axes)):
        terms = terms_with(_with_fixed_keys)
        losses = jax.lax.stop_gradient(jnp.stack([x.astype(jnp.float32) for x in terms]))
        least, most = jax.lax.pmin(losses, axes), jax.lax.pmax(losses, axes)
        # An accelerator may sum in another order on each device.
        differ = (most - least > 1e-4 * jnp.abs(losses).sum()).any()
        jax.lax.cond(differ, lambda: jax.debug.callback(refuse), lambda: None)


def _with_fixed_keys(node: Node, args: list[Any]) -> list[Any]:
    """Each device may have a key of its own, and that difference is no mistake."""

    def fixed(key: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(jax.random.key_data(key))
        return jax.random.wrap_key_data(zeros, impl=jax.random.key_impl(key))

    return bind(node, [fixed(x) if is_key(x) else x for x in args])


def _refuse(caller: str) -> None:
    raise ValueError(
        f"{caller}: the loss closes over a value that differs between the devices, and uses it "
        "after it has summed over the whole batch. Compute it inside the loss, from the batch."
    )
