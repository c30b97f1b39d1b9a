"""`shard="params"` on a model with no annotations, beside Optax with FSDP written by hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

import gradtx
from benchmarks import decoder
from benchmarks.h100 import decoders
from benchmarks.timing import table
from gradtx.sharding.programs import bytes_sent, operations, peak_bytes

SMALL = {"width": 2048, "hidden": 8192, "layers": 24}
SEVEN = functools.partial(decoder.plain, width=4096, hidden=11008, layers=32)
SEVENTY_EIGHT = functools.partial(decoder.plain, width=8192, hidden=28672, layers=80)


class Case(NamedTuple):
    build: Callable[[decoder.Pin], decoder.Decoder]
    devices: int
    microbatches: int = 1
    model_axis: int = 1


SEVENTY_EIGHT_ON_16 = Case(SEVENTY_EIGHT, 16)
CASES = {
    "6.7B on 8": Case(SEVEN, 8),
    "6.7B on 8, 4 microbatches": Case(SEVEN, 8, 4),
    "78B on 64": Case(SEVENTY_EIGHT, 64),
    "78B on 512": Case(SEVENTY_EIGHT, 512),
    "Linen, 1.4B on 8 × 2": Case(functools.partial(decoders.linen, **SMALL), 16, model_axis=2),
    "NNX, 1.3B on 8": Case(functools.partial(decoders.of_nnx, **SMALL), 8),
    "Unrolled, 1.1B on 8": Case(functools.partial(SEVEN, layers=4, unrolled=True, remat=False), 8),
}


class Cost(NamedTuple):
    held: int
    peak: int
    sent_a_parameter: float
    conditionals: int


def optimizer(library: Any) -> Any:
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))


def trainer(case: Case, mesh: Mesh) -> tuple[gradtx.DataParallel, Any]:
    """gradtx's step, and the model's shapes."""
    shapes, loss_fn = case.build(lambda x, *names: x)
    tx = optimizer(gradtx)
    return gradtx.data_parallel(loss_fn, tx, mesh, case.microbatches, shard="params"), shapes


def _by_gradtx(case: Case, mesh: Mesh, batch: Any) -> Any:
    dp, shapes = trainer(case, mesh)
    return dp.lower(jax.eval_shape(dp.init, shapes), batch)


def by_hand(case: Case, mesh: Mesh, batch: Any) -> jax.stages.Traced:
    """Activations are pinned, and each weight is sharded along its second axis if that divides."""

    def pin(x: jax.Array, last: str | None = None) -> jax.Array:
        is_traced_for_shapes = len(x) == 1
        spec = NamedSharding(mesh, jax.P("data", None, last))
        return x if is_traced_for_shapes else jax.lax.with_sharding_constraint(x, spec)

    boxed, loss_fn = case.build(pin)
    params, tx = nn.unbox(boxed), optimizer(optax)
    names = jax.tree.leaves(nn.get_partition_spec(boxed)) if case.model_axis > 1 else None

    def sharding(leaf: Any, given: Any) -> NamedSharding:
        spec = [*given, *[None] * (leaf.ndim - len(given))]
        order = [*range(1, leaf.ndim), 0] if leaf.ndim > 1 else []
        free = [a for a in order if not spec[a] and leaf.shape[a] % mesh.shape["data"] == 0]
        for axis in free[:1]:
            spec[axis] = "data"
        return NamedSharding(mesh, jax.P(*spec))

    leaves, structure = jax.tree.flatten(params)
    shards = jax.tree.unflatten(structure, map(sharding, leaves, names or [()] * len(leaves)))
    state, whole = jax.eval_shape(tx.init, params), NamedSharding(mesh, jax.P())
    moments = optax.tree_map_params(
        tx, lambda _, shard: shard, state, shards, transform_non_params=lambda _: whole
    )

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        def add(total: Any, part: jax.Array) -> tuple[Any, None]:
            grads = jax.grad(loss_fn)(params, part)
            total = jax.tree.map(lambda t, g: t + g / case.microbatches, total, grads)
            return jax.lax.with_sharding_constraint(total, shards), None

        if case.microbatches == 1:
            grads = jax.grad(loss_fn)(params, batch)
        else:
            parts = batch.reshape(-1, case.microbatches, batch.shape[1]).swapaxes(0, 1)
            grads, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    inputs = shards, moments, NamedSharding(mesh, jax.P("data"))
    jitted = jax.jit(step, in_shardings=inputs, out_shardings=inputs[:2], donate_argnums=(0, 1))
    return jitted.trace(params, state, batch)


def mesh_of(case: Case) -> Mesh:
    devices = np.array(gradtx.compile_only_devices("h100", case.devices))
    if case.model_axis == 1:
        return Mesh(devices, ("data",))
    return Mesh(devices.reshape(-1, case.model_axis), ("data", "model"))


def batch_of(case: Case) -> jax.ShapeDtypeStruct:
    """Each data shard has one sequence in a microbatch."""
    examples = case.devices // case.model_axis * case.microbatches
    return jax.ShapeDtypeStruct((examples, decoder.TOKENS + 1), jnp.int32)


def cost_of(lowered: jax.stages.Lowered, case: Case) -> Cost:
    compiled: Any = lowered.compile()
    parameters = sum(leaf.size for leaf in jax.tree.leaves(case.build(lambda x, *names: x).shapes))
    return Cost(
        compiled.memory_analysis().argument_size_in_bytes,
        peak_bytes(compiled),
        bytes_sent(compiled) / parameters,
        sum(each.kind == "conditional" for each in operations(compiled.as_text())),
    )


@functools.cache
def cost_by_hand(case: Case) -> Cost:
    return cost_of(by_hand(case, mesh_of(case), batch_of(case)).lower(), case)


def costs(name: str) -> tuple[Cost, Cost]:
    """gradtx's, and the hand-written step's."""
    case = CASES[name]
    return cost_of(_by_gradtx(case, mesh_of(case), batch_of(case)), case), cost_by_hand(case)


def report() -> str:
    rows = []
    for name in CASES:
        ours, theirs = costs(name)
        peaks = f"{ours.peak / 1e9:.1f} / {theirs.peak / 1e9:.1f}"
        sent = f"{ours.sent_a_parameter:.1f} / {theirs.sent_a_parameter:.1f}"
        rows.append([name, peaks, sent, f"{ours.conditionals} / {theirs.conditionals}"])
    return table(["Model and devices", "Peak, GB", "Bytes sent a parameter", "Conditionals"], rows)
