"""What would help a step that does not fit, from estimates of what each change frees."""

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.data import batch_size_of
from gradtx.precision.narrowing import storages
from gradtx.sharding.mesh import bytes_on_device, size_of
from gradtx.train.accumulated import Report
from gradtx.train.accumulators import sum_dtype
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.train.trained import trained_leaves
from gradtx.tree.shards import mesh_axes_of

# With its share of a scale, an element of an 8-bit moment takes this many bytes.
_EIGHT_BITS = 1 + 1 / 16


def gradient_bytes(training: Training, state: TrainState, microbatches: int) -> float:
    """About what the summed gradient takes on a device, with this many microbatches.

    Several are summed where the weights are stored. One alone goes to the optimizer's shards.
    """
    objective, sizes = training.objective, training.placement.mesh.shape
    total = 0.0
    for index, leaf in enumerate(trained_leaves(state.params)):
        if index in objective.frozen:
            continue
        if microbatches == 1 and objective.shards:
            shards = size_of(mesh_axes_of(objective.shards[index]), sizes)
            total += leaf.size * leaf.dtype.itemsize / shards
        else:
            itemsize = sum_dtype(leaf, index in objective.narrow, microbatches).itemsize
            total += bytes_on_device(leaf) / leaf.dtype.itemsize * itemsize
    return total


def best_change(
    training: Training, state: TrainState, batch: PyTree, report: Report, peak: int, excess: int
) -> tuple[str, int]:
    """The cheapest change that may free `excess` bytes, or else the one that frees most."""
    objective = training.objective
    held = bytes_on_device(state)
    # With one microbatch, the gradient takes the place of the accumulators.
    gradient = report.accumulators or min(gradient_bytes(training, state, 1), peak - held)
    one_microbatch = report.activations / objective.devices / objective.microbatches
    activations = min(max(peak - held - gradient, 0), one_microbatch)
    examples = batch_size_of("data_parallel", batch) // objective.devices
    savings = {}
    if (replicas := size_of(objective.replica_axes, training.placement.mesh.shape)) > 1:
        over = 'pass shard="params"' + " with no shard_over" * objective.is_fsdp
        spread = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        saved = held - spread / training.placement.mesh.size
        saved += report.accumulators * (1 - 1 / replicas)
        savings[f"shard the weights over all devices: {over}"] = saved
    if not objective.is_auto:
        now = gradient_bytes(training, state, objective.microbatches)
        by_count = {
            count: activations * (1 - objective.microbatches / count)
            + now
            - gradient_bytes(training, state, count)
            for count in range(1, examples + 1)
            if examples % count == 0
        }
        count = max(by_count, key=by_count.__getitem__)
        more = "more" if count > objective.microbatches else "fewer"
        savings[f'use {more} microbatches: {count}, or "auto"'] = by_count[count]
    if not report.has_remat:
        savings["recompute each layer with jax.checkpoint (remat)"] = activations
    if not storages(state.opt_state):
        change = "store bfloat16 parameters and 8-bit state, with narrow_moments(tx, bits=8)"
        savings[change] = _saved_by_eight_bits(state) + report.accumulators / 2
    savings["use twice as many devices"] = (held + gradient) / 2 * objective.is_fsdp
    enough = (change for change, saved in savings.items() if saved >= excess)
    change = next(enough, max(savings, key=savings.__getitem__))
    return change, round(savings[change])


def _saved_by_eight_bits(state: TrainState) -> float:
    """Each moment shrinks to 8 bits, a parameter to 16, and a master weight to 8."""

    def saved(tree: PyTree, itemsize: float) -> float:
        floats = filter(is_trainable, jax.tree.leaves(tree))
        return sum(bytes_on_device(x) * (1 - itemsize / x.dtype.itemsize) for x in floats)

    # A float32 parameter has no master weight yet.
    wide = [x for x in jax.tree.leaves(state.params) if x.dtype == jnp.float32]
    return saved(state.opt_state, _EIGHT_BITS) + saved(state.master, 1) + saved(wide, 3)
