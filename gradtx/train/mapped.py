"""Under `pmap` or `shard_map`, whether a loss is written for one device or for the whole batch."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx.base.dtypes import is_key
from gradtx.jaxprs.comparison import Comparison
from gradtx.jaxprs.equations import named_axes, user_line
from gradtx.jaxprs.graph import ancestors, reachable
from gradtx.jaxprs.joins import Join
from gradtx.train.objective import Inputs, Objective
from gradtx.train.tracing import Traces
from gradtx.tree.shards import as_varying, varying_axes, varying_like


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


def as_on_one_device(objective: Objective, comparison: Comparison, inputs: Inputs) -> Inputs:
    """Make what the loss closes over, and its key, the same on all devices, or refuse the loss.

    A value that only seeds random numbers becomes the first device's, in the graphs and in the
    result. Draws depend on an example's position, so each device still gets its own numbers.
    """
    axes, graph = objective.mapped_axes, comparison.graph

    def of_first_device(x: jax.Array) -> jax.Array:
        return varying_like(Join("first").joined(x[None], axes), jax.typeof(x))

    read = reachable(graph.outputs, lambda x: () if is_key(x.aval) else x.sources)
    used, others = ancestors(graph.outputs), []
    for value in graph.values:
        if isinstance(value.constant, jax.core.Tracer) and isinstance(value.constant, jax.Array):
            if value in read and not is_key(value.aval):
                others.append(value.constant)
            elif value in used:
                value.constant = of_first_device(value.constant)
                comparison.values.get(value, value).constant = value.constant
    _refuse_differences(objective, others)
    return inputs._replace(key=jax.tree.map(of_first_device, inputs.key))


def _refuse_differences(objective: Objective, arrays: Sequence[jax.Array]) -> None:
    """The devices compare sums of each array, unless its type shows that they all have the same."""
    axes, refuse = objective.mapped_axes, functools.partial(_refuse, objective.caller)
    if varying_axes(as_varying(jnp.zeros(()), axes)):  # as with `check_vma`
        arrays = [x for x in arrays if varying_axes(x) & set(axes)]
    if arrays:
        sums = jnp.stack([_sums(as_varying(jax.lax.stop_gradient(x), axes)) for x in arrays])
        spread = jax.lax.pmax(sums, axes) - jax.lax.pmin(sums, axes)
        # An accelerator may round differently on each device.
        differ = (spread > 1e-5 * sums[:, :1]).any()
        jax.lax.cond(differ, lambda: jax.debug.callback(refuse), lambda: None)


def _sums(array: jax.Array) -> jax.Array:
    """The sum of the magnitudes, and a sum that also changes with the signs and the order."""
    x = jnp.real(array).astype(jnp.float32)
    indices = jnp.indices(x.shape, jnp.float32, sparse=True)
    positions = sum((math.sqrt(axis + 1) * index for axis, index in enumerate(indices)), 0.0)
    return jnp.stack([jnp.abs(x).sum(), (x * jnp.cos(positions)).sum()])


def _refuse(caller: str) -> None:
    raise ValueError(
        f"{caller}: the loss closes over a value that differs between the devices, but it is "
        "computed for the whole batch. Compute that value inside the loss, from the batch. For "
        "the mean of each device's own loss, pass loss_per_microbatch=True."
    )
