"""Transforms, each timed by its step alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.contenders import JaxRun
from benchmarks.features.cases import ADAM, LAYERS, THEIR_ADAM, Pair, jitted, loss_fn


def _optax_average(tx: Any, decay: float) -> Any:
    ema = optax.ema(decay)

    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, inner = tx.update(grads, state[0], params)
        return updates, (inner, ema.update(optax.apply_updates(params, updates), state[1])[1])

    return optax.GradientTransformation(lambda params: (tx.init(params), ema.init(params)), update)


def _halves(library: Any) -> Any:
    labels = {str(n): n % 2 for n in range(LAYERS)}
    return library.partition({0: library.adamw(1e-3), 1: library.sgd(1e-3, 0.9)}, labels)


def _given(tx: Any, **keywords: Any) -> Any:
    return optax.GradientTransformation(tx.init, functools.partial(tx.update, **keywords))


def _mapped(function: Callable[[jax.Array], jax.Array]) -> Any:
    return optax.stateless_with_tree_map(lambda update, _: function(update))


def _clipped_average(library: Any) -> Any:
    return library.chain(library.clip(1.0), library.ema(0.9), library.scale(-1e-3))


@gradtx.declare_state("unit momentum", mu="moment")
class _Momentum(NamedTuple):
    mu: Any


def _unit_momentum(g: jax.Array, leaf: gradtx.Leaf, *, mu: jax.Array) -> Any:
    mu = 0.9 * mu + 0.1 * g
    return mu / leaf.norms(mu)[0], {"mu": mu}


def _cubic_step(x: jax.Array) -> jax.Array:
    return 1.5 * x - 0.5 * x @ x.T @ x


def _eigh_shampoo() -> Any:
    """The formula of `scale_by_shampoo`, with new roots on every step."""

    def side(factor: jax.Array, x: jax.Array) -> Any:
        factor = 0.9 * factor + 0.1 * x @ x.T / jnp.sum(x**2)
        values, vectors = jnp.linalg.eigh(factor)
        return factor, vectors * (values + 4e-4 * values.mean()) ** -0.5 @ vectors.T

    def first(w: jax.Array) -> Any:
        return (w * 0, *(jnp.eye(n) for n in 2 * w.shape)) if w.ndim == 2 else None

    def step(g: jax.Array, state: Any) -> Any:
        if state is None:
            return g, None
        mu, left, right, p, q = state
        (left, p), (right, q), mu = side(left, g @ q), side(right, g.T @ p), 0.9 * mu + 0.1 * g
        direction = p @ mu @ q
        return direction / jnp.linalg.norm(direction), (mu, left, right, p, q)

    def update(grads: Any, state: Any, params: Any) -> Any:
        both = jax.tree.map(step, grads, state)
        return tuple(jax.tree.map(lambda _, pair, n=n: pair[n], grads, both) for n in (0, 1))

    return optax.GradientTransformation(functools.partial(jax.tree.map, first), update)


FROZEN = {str(n): n == 0 for n in range(LAYERS)}
FALL = optax.linear_schedule(1e-3, 0.0, 10**6)
NOISE = gradtx.GradientNoise(*np.float32([1, 1, 64]))
RATE = (0.0, 1e-3, 10, 1000)
# Each is gradtx's transform, what it stands beside, and that.
TRANSFORMS = {
    "`adafactor`": (gradtx.adafactor(1e-3), "Optax's", optax.adafactor(1e-3)),
    "`muon`": (gradtx.muon(1e-3), "Optax's", optax.contrib.muon(1e-3)),
    "`scale_by_shampoo`": (gradtx.scale_by_shampoo(), "Roots by `eigh`", _eigh_shampoo()),
    '`large_batch_optimizer`, "muon"': (
        gradtx.large_batch_optimizer(4096, 10**6, method="muon"),
        "Optax's clipping and `muon`",
        optax.chain(optax.clip_by_global_norm(1e-3), optax.contrib.muon(FALL, weight_decay=0.1)),
    ),
    '`large_batch_optimizer`, "adamw"': (
        gradtx.large_batch_optimizer(4096, 10**6, method="adamw"),
        "Optax's clipping and `nadamw`",
        optax.chain(optax.clip_by_global_norm(1e-3), optax.nadamw(FALL)),
    ),
    "`adascale`": (
        _given(gradtx.adascale(1e-3, 8, 0.9), noise=NOISE),
        "Optax's `sgd`",
        optax.sgd(1e-3, 0.9),
    ),
    "`track_noise`": (
        _given(gradtx.chain(gradtx.track_noise(), ADAM), noise=NOISE),
        "AdamW alone",
        THEIR_ADAM,
    ),
    "`clip`, `ema`": (_clipped_average(gradtx), "Optax's", _clipped_average(optax)),
    "`masked`": (gradtx.masked(ADAM, FROZEN), "Optax's", optax.masked(THEIR_ADAM, FROZEN)),
    "A `per_leaf` rule": (
        gradtx.per_leaf(_unit_momentum, init=lambda leaves: _Momentum(leaves.full(0))),
        "`tree.map`",
        optax.chain(optax.ema(0.9, debias=False), _mapped(lambda x: x / jnp.linalg.norm(x))),
    ),
    "A `per_matrix` rule": (
        gradtx.per_matrix(lambda x, matrix: (_cubic_step(x), {})),
        "`tree.map`",
        _mapped(lambda x: _cubic_step(x) if x.ndim == 2 else x),
    ),
    "A schedule": (
        gradtx.adamw(gradtx.warmup_cosine_decay_schedule(*RATE)),
        "Optax's",
        optax.adamw(optax.warmup_cosine_decay_schedule(*RATE)),
    ),
    "`partition`": (_halves(gradtx), "Optax's", _halves(optax)),
    "`freeze`": (
        gradtx.chain(ADAM, gradtx.freeze(FROZEN)),
        "`selective_transform`",
        optax.selective_transform(THEIR_ADAM, freeze_mask=FROZEN),
    ),
    "`accumulate`": (gradtx.accumulate(ADAM, 4), "`MultiSteps`", optax.MultiSteps(THEIR_ADAM, 4)),
    "`skip_nonfinite`": (
        gradtx.skip_nonfinite(ADAM),
        "`apply_if_finite`",
        optax.apply_if_finite(THEIR_ADAM, 50),
    ),
    "`with_loss_scaling`": (
        gradtx.with_loss_scaling(ADAM),
        "A constant `scale` and `apply_if_finite`",
        optax.chain(optax.scale(2.0**-15), optax.apply_if_finite(THEIR_ADAM, 50)),
    ),
    "`average_weights`": (
        gradtx.average_weights(ADAM, 0.999),
        "`ema` of the weights",
        _optax_average(THEIR_ADAM, 0.999),
    ),
    "`count_examples`": (
        _given(gradtx.count_examples(lambda seen: gradtx.adamw(1 / (1e3 + seen))), weight=8),
        "A schedule in steps",
        optax.adamw(lambda step: 1 / (1e3 + 8 * step)),
    ),
}


def _steps(name: str, params: Any, x: jax.Array) -> Pair:
    (ours, _, theirs), grads = TRANSFORMS[name], jax.grad(loss_fn)(params, x)
    return JaxRun(gradtx, ours, params, grads), JaxRun(optax, theirs, params, grads)


def _by_layer(params: Any, x: jax.Array) -> Pair:
    stack, factors = (
        jnp.stack([layer["kernel"] for layer in params.values()]),
        np.arange(LAYERS) / 4,
    )
    pairs = (
        (gradtx, gradtx.scale_by_layer(factors, stacked=True)),
        (optax, optax.scale(factors[:, None, None])),
    )
    ours, theirs = (JaxRun(library, tx, {"w": stack}, {"w": stack}) for library, tx in pairs)
    return ours, theirs


FEATURES = {name: (each[1], functools.partial(_steps, name)) for name, each in TRANSFORMS.items()}
FEATURES |= {
    "`scale_by_layer`": ("`scale` with an array", _by_layer),
    "`global_norm`": ("`tree.norm`", lambda p, x: jitted([gradtx.global_norm, optax.tree.norm], p)),
}
