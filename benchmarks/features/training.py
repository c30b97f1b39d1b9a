"""Gradients, the data-parallel step's other calls, and batches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.features.cases import ADAM, PARTS, THEIR_ADAM, Pair, jitted, loss_fn, outputs
from benchmarks.timing import Loop


def _accumulated(x: jax.Array) -> Callable[..., Any]:
    mean = optax.microbatching.AccumulationType.MEAN
    return optax.microbatch(jax.value_and_grad(loss_fn), 1, len(x) // PARTS, mean)


def _gradient(params: Any, x: jax.Array) -> Pair:
    ours = gradtx.value_and_grad(loss_fn, microbatches=PARTS)
    return jitted([ours, _accumulated(x)], params, x)


def _contrastive(params: Any, x: jax.Array) -> Pair:
    def mapped(params: Any, x: jax.Array) -> jax.Array:
        part = jax.checkpoint(functools.partial(outputs, params))
        return jax.lax.map(part, x.reshape(PARTS, -1, x.shape[1])).reshape(x.shape)

    def loss(embed: Any, params: Any, x: jax.Array) -> jax.Array:
        z = embed(params, x)
        return jax.nn.logsumexp(z @ z.T, 1).mean()

    forms = gradtx.microbatched(outputs, PARTS), mapped
    return jitted([jax.grad(functools.partial(loss, form)) for form in forms], params, x)


def _sam(params: Any, x: jax.Array) -> Pair:
    dp = gradtx.data_parallel(loss_fn, ADAM, sam_radius=0.05)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any) -> Any:
        params, grads = state[0], jax.grad(loss_fn)(state[0], x)
        uphill = optax.tree.add_scale(params, 0.05 / optax.tree.norm(grads), grads)
        updates, opt_state = THEIR_ADAM.update(jax.grad(loss_fn)(uphill, x), state[1], params)
        return optax.apply_updates(params, updates), opt_state

    first = jax.tree.map(jnp.copy, params), THEIR_ADAM.init(params)
    return Loop(lambda state: dp.step(state, x)[0], dp.init(params)), Loop(step, first)


def _evaluation(params: Any, x: jax.Array) -> Pair:
    dp, batches = gradtx.data_parallel(loss_fn, ADAM), [np.asarray(x)] * 16
    state, loss = dp.init(params), jax.jit(loss_fn)
    return (
        lambda: dp.evaluate(state, batches),
        lambda: np.mean(jax.device_get([loss(params, batch) for batch in batches])),
    )


def _batches(params: Any, x: jax.Array) -> Pair:
    data, size = np.tile(x, (64, 1)), len(x)

    def by_hand() -> Any:
        return [
            data[each] for each in np.random.default_rng(0).permutation(len(data)).reshape(-1, size)
        ]

    return lambda: list(gradtx.minibatches(data, size, epochs=1)), by_hand


def _growing_batches(params: Any, x: jax.Array) -> Pair:
    data = np.tile(x, (64, 1))

    def size(seen: int) -> int:
        return len(x) << (2 * seen >= len(data))

    def by_hand() -> Any:
        order, seen = np.random.default_rng(0).permutation(len(data)), 0
        while seen < len(data):
            yield data[order[seen : (seen := seen + size(seen))]]

    return lambda: list(gradtx.growing_minibatches(data, size, len(data))), lambda: list(by_hand())


def _split(params: Any, x: jax.Array) -> Pair:
    data, count = np.asarray(x), jax.local_device_count()
    return (
        lambda: gradtx.split_batch(data),
        lambda: jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), data),
    )


def _first_state(params: Any, x: jax.Array) -> Pair:
    """Both compile, as the one call of a run does."""
    return (
        lambda: gradtx.data_parallel(loss_fn, ADAM).init(params),
        lambda: jax.jit(lambda params: (params, THEIR_ADAM.init(params)))(params),
    )


def _plan(params: Any, x: jax.Array) -> Pair:
    def by_hand() -> Any:
        def step(params: Any, state: Any, x: jax.Array) -> Any:
            updates, state = THEIR_ADAM.update(jax.grad(loss_fn)(params, x), state, params)
            return optax.apply_updates(params, updates), state

        lowered = jax.jit(step).lower(params, jax.eval_shape(THEIR_ADAM.init, params), x)
        return lowered.compile().memory_analysis()

    return lambda: gradtx.data_parallel(loss_fn, ADAM).plan(params, x), by_hand


def _grown(params: Any, x: jax.Array) -> Pair:
    def longer(leaf: jax.Array) -> jax.Array:
        return jnp.pad(leaf, [(0, 8), (0, 0)]) if leaf.ndim == 2 else jnp.copy(leaf)

    old, new = ADAM.init(params), ADAM.init(jax.tree.map(longer, params))
    return lambda: gradtx.adopt_state(new, old), lambda: jax.tree.map(longer, old)


def _mesh(params: Any, x: jax.Array) -> Pair:
    axes = ("host", "local")
    return gradtx.hybrid_mesh, lambda: jax.sharding.Mesh(np.reshape(jax.devices(), (1, -1)), axes)


FEATURES = {
    "`value_and_grad`, 4 microbatches": ("`optax.microbatch`", _gradient),
    "`microbatched`": ("`lax.map` and `checkpoint`", _contrastive),
    "`sam_radius`": ("Two gradients and AdamW", _sam),
    "`dp.init`": ("Compiling and running Optax's", _first_state),
    "`dp.plan`": ("`memory_analysis` of Optax's step", _plan),
    "`dp.evaluate`": ("A jitted loss on each batch", _evaluation),
    "`adopt_state`, with grown leaves": ("`jnp.pad`", _grown),
    "`hybrid_mesh`": ("`Mesh`", _mesh),
    "`minibatches`": ("NumPy's indexing", _batches),
    "`growing_minibatches`": ("NumPy's indexing", _growing_batches),
    "`split_batch`": ("`reshape`", _split),
}
