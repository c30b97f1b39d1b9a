"""What both ways of splitting a batch hand back, and what they need to know first."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from gradtx.base import PyTree
from gradtx.jaxprs.graph import Graph, Value
from gradtx.jaxprs.searches import has_float16_gradient, has_remat
from gradtx.train.loop import Sums
from gradtx.train.objective import Results
from gradtx.train.traced_axes import roles_in
from gradtx.train.tracing import Traces
from gradtx.tree import Keys
from gradtx.tree.axes import Role


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Report:
    """What the loss's trace shows, for a plan and for the step's checks.

    Attributes:
        passes: How often each microbatch goes forward through the model, apart from remats.
        whole_arrays: The bytes of the largest array of the whole batch that each line makes.
        activations: The bytes of all arrays of the whole batch that the gradient passes through.
        has_remat: Whether any of the loss is under `jax.checkpoint`.
        accumulators: The bytes of the microbatches' summed gradient on one device.
        read_roles: Given the parameters, it reads their roles from the loss's trace.
    """

    passes: int = 1
    whole_arrays: tuple[tuple[str, int], ...] = ()
    activations: int = 0
    has_remat: bool = False
    accumulators: int = 0
    read_roles: Callable[[PyTree], dict[Keys, Role]] = dataclasses.field(
        default=lambda params: {}, compare=False
    )


class Accumulated(NamedTuple):
    """A batch's results, and a gradient that still needs `gradient.py`'s last steps.

    Attributes:
        batches: The microbatches of the batch, along a first axis, for `weight_fn`.
        direct: The gradient that reaches the weights outside the loop, by their positions.
        loss_scale: The loss scale in both gradients, if one was needed.
        factor: A further factor in the loop's gradient.
    """

    results: Results
    sums: Sums
    batches: PyTree
    direct: dict[int, jax.Array]
    loss_scale: jax.Array | None
    factor: int = 1
    report: Report = Report()


def report_on(traces: Traces, graph: Graph, parts: int = 1) -> Report:
    """What the graph of one of the batch's `parts` shows."""
    activations = traces.gradient_path(graph) & graph.descendants(traces.batch_inputs(graph))
    sizes = (math.prod(x.stacked_shape) * x.aval.dtype.itemsize for x in activations)
    return Report(
        activations=parts * sum(sizes),
        has_remat=has_remat(graph),
        read_roles=functools.partial(roles_in, traces, graph),
    )


def needed_scale(loss_scale: jax.Array | None, path: set[Value]) -> jax.Array | None:
    return loss_scale if loss_scale is not None and has_float16_gradient(path) else None
