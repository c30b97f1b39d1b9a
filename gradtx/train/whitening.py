"""Measuring the covariances that whitened Muon needs, in a program of its own.

The covariances are the gradient of the loss by the probes of `jaxprs/covariances.py`. So they are
taken as any gradient is, over devices and microbatches, but on a sample of the batch: evenly spaced
runs of examples, enough to give each covariance several times more tokens than it has rows.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import AnyTransform, PyTree, checks
from gradtx.base.dtypes import real_dtype, wide_dtype, widen_tree
from gradtx.data import batch_size_of
from gradtx.jaxprs.covariances import Covariances, run_with_probes, zero_covariances
from gradtx.jaxprs.interpreter import traced
from gradtx.optimizers.refresh import with_covariances
from gradtx.optimizers.whitened_muon import Whitened, collecting_whitened
from gradtx.sharding.mesh import size_of
from gradtx.train.gradient import Gradient, SplitError, gradient
from gradtx.train.objective import Inputs, Objective
from gradtx.train.traced_axes import roles_in, traced_part
from gradtx.train.tracing import Traces
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.tree import FlatTree, Keys
from gradtx.tree.matrices import Matrices, sample_tokens, tokens_on_average
from gradtx.tree.shards import Split, mesh_axes_of

# Adjacent examples stay together, since they may be a pair or a group that the loss compares.
_LONGEST_RUN = 16


def refreshed(
    objective: Objective,
    whitened: Mapping[Keys, Whitened],
    opt_state: PyTree,
    inputs: Inputs,
    batch: PyTree,
    loss_scale: jax.Array | None = None,
) -> PyTree:
    """The optimizer's state, with the covariances of a sample of this batch."""
    tree, real = FlatTree(inputs.params), len(trained_leaves(inputs.params))
    positions = {keys: index for index, keys in enumerate(tree.arrays())}
    matrices = {keys: whitened[keys].matrices for keys in positions if keys in whitened}
    probes = [
        zero_covariances(own, real_dtype(wide_dtype(tree.get(keys))))
        for keys, own in matrices.items()
    ]
    splits = _splits(objective, tree, dict(zip(matrices, probes, strict=True)), matrices)
    shards = [split for own in splits.values() for split in own]
    objective = dataclasses.replace(
        objective,
        is_auto=False,
        measures_noise=False,
        span_devices=objective.span_devices is not False,
    )
    probed = dataclasses.replace(
        objective,
        loss_fn=_with_probes(objective.loss_fn, {positions[k]: x for k, x in matrices.items()}),
        splits=[*objective.splits, *(x if objective.is_fsdp else ((),) * len(x) for x in shards)],
        shards=objective.shards and [*objective.shards, *shards],
        frozen=frozenset(range(real)),
        narrow=frozenset(),
    )

    def measured(microbatches: int, batch: PyTree) -> Gradient:
        own = dataclasses.replace(probed, microbatches=microbatches)
        return gradient(own, inputs._replace(params=(inputs.params, probes)), batch, loss_scale)

    # A loss that works on groups of examples accepts only some sizes of microbatch.
    for sample in _samples(objective, matrices, inputs, batch):
        with contextlib.suppress(SplitError):
            found = measured(*sample)
            break
    else:
        found = measured(objective.microbatches, batch)
    covariances = with_trained_leaves(probes, found.grads[real:])
    return with_covariances(
        opt_state, whitened, dict(zip(matrices, covariances, strict=True)), splits
    )


def _with_probes(loss_fn: Callable[..., Any], matrices: Mapping[int, Matrices]) -> Any:
    def probed(both: tuple[PyTree, list[Covariances]], batch: PyTree, **given: Any) -> Any:
        (params, probes), sizes = both, [len(jax.tree.leaves(x)) for x in (both[0], batch)]
        graph, structure = traced(lambda p, b, k: loss_fn(p, b, **k), params, batch, given)
        arrays, data = jax.tree.leaves((params, batch, given)), range(sizes[0], sum(sizes))
        own = dict(zip(matrices, probes, strict=True))
        return structure.unflatten(run_with_probes(graph, arrays, own, matrices, data))

    return probed


def _samples(
    objective: Objective, matrices: Mapping[Keys, Matrices], inputs: Inputs, batch: PyTree
) -> list[tuple[int, PyTree]]:
    """The sample, with each number of microbatches that makes those no larger than the step's."""
    size, traces = (
        batch_size_of(objective.caller, batch),
        Traces(objective, objective, inputs, batch),
    )
    roles = roles_in(traces, traces.at(*traced_part(objective, size)), inputs.params)
    tokens = tokens_on_average((x.shape, roles[k]) for k, x in matrices.items() if k in roles)
    least, part = sample_tokens(matrices.values()) / (tokens or 1), size // objective.microbatches
    # An averaged loss is that of a microbatch of the step's size.
    unit = part if objective.is_averaged else 4
    counts = (n for n in range(unit, size, unit) if n >= least and size % n == 0)
    count = next(counts, size)
    # If the devices cannot share the sample evenly, each example goes in several times.
    total = math.lcm(count, objective.devices)
    if count == size or not (objective.is_averaged or traces.runs_at(total)):
        return []
    run, places = math.gcd(count // 2 or 1, count, _LONGEST_RUN), np.arange(total) % count
    rows = places // run * run * (size // count) + places % run
    batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], batch)
    if objective.mesh:
        batch = jax.lax.with_sharding_constraint(batch, jax.P(objective.axes))
    own = total // objective.devices
    return [(n, batch) for n in range(math.ceil(total / part), own + 1) if own % n == 0]


def _splits(
    objective: Objective,
    tree: FlatTree,
    probes: Mapping[Keys, Covariances],
    matrices: Mapping[Keys, Matrices],
) -> dict[Keys, list[Split]]:
    """A covariance's rows are split over the mesh axes that cut through its matrix."""
    if not objective.mesh or objective.shards is None:
        return {}
    trained = FlatTree(with_trained_leaves(tree.tree, trained_leaves(tree.tree), lambda _: None))
    shards, splits = dict(zip(trained.arrays(), objective.shards, strict=True)), {}
    for keys, own in probes.items():
        stack = tuple(shards[keys][axis] for axis in matrices[keys].axes.stack)
        cuts = tuple(x for x in mesh_axes_of(shards[keys]) if x not in mesh_axes_of(stack))
        devices = size_of(cuts, objective.mesh.shape)
        splits[keys] = [(*stack, (), () if x.shape[-1] % devices else cuts, ()) for x in own]
    return splits


@checks.checked
def refresh_whitening(
    tx: AnyTransform, opt_state: PyTree, params: PyTree, loss_fn: Callable[..., Any], batch: PyTree
) -> PyTree:
    """The optimizer's state with new covariances for `scale_by_whitened_muon`, in your own loop.

    Call it before the first step and then every few steps, under a `jax.jit` of its own.
    `data_parallel` does all of that by itself.

    Args:
        tx: The optimizer, which has `scale_by_whitened_muon` anywhere inside it.
        opt_state: Its state.
        params: The parameters, all of whose leaves are arrays.
        loss_fn: `loss_fn(params, batch)` returns the loss.
        batch: A batch, of which it takes a sample.

    Examples:
        >>> tx, params = gradtx.scale_by_whitened_muon(), jnp.zeros((2, 2))
        >>> loss_fn = lambda w, x: jnp.mean((x @ w - x) ** 2)
        >>> batch = jnp.array([[10.0, 0.0], [0.0, 1.0]])
        >>> opt_state = gradtx.refresh_whitening(tx, tx.init(params), params, loss_fn, batch)
        >>> step, _ = tx.update(jnp.eye(2), opt_state)
        >>> bool(step[1, 1] > 5 * step[0, 0])
        True
    """
    checks.require(
        not jax.sharding.get_abstract_mesh().manual_axes,
        "inside pmap or shard_map, each device would measure other covariances. Call it under "
        "jax.jit on the global batch, or use data_parallel.",
    )
    with collecting_whitened() as whitened:
        jax.eval_shape(lambda own: tx.init(widen_tree(own)), params)
    checks.require(
        whitened,
        "tx whitens none of these parameters. Pass the optimizer that has scale_by_whitened_muon, "
        "and parameters that include a matrix.",
    )
    objective = Objective(caller=checks.caller(), loss_fn=loss_fn)
    return refreshed(objective, whitened, opt_state, Inputs(params), batch)
