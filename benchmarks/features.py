"""Each public feature through the call that users make, beside Optax or hand-written code."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.contenders import JaxRun
from benchmarks.timing import Loop, interleaved, machine, ratio_text, summary, table

ROUNDS, LAYERS, PARTS = 9, 4, 4
# The width of a perceptron, and its batch.
SIZES = {"Small": (48, 64), "Large": (1000, 256)}
Pair = tuple[Callable[[], Any], Callable[[], Any]]


def outputs(params: Any, x: jax.Array) -> jax.Array:
    for layer in params.values():
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x


def loss_fn(params: Any, x: jax.Array) -> jax.Array:
    return jnp.mean((outputs(params, x) - x) ** 2)


def _optax_average(tx: Any, decay: float) -> Any:
    ema = optax.ema(decay)

    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, inner = tx.update(grads, state[0], params)
        return updates, (inner, ema.update(optax.apply_updates(params, updates), state[1])[1])

    return optax.GradientTransformation(lambda params: (tx.init(params), ema.init(params)), update)


def _halves(library: Any) -> Any:
    labels = {str(n): n % 2 for n in range(LAYERS)}
    return library.partition({0: library.adamw(1e-3), 1: library.sgd(1e-3, 0.9)}, labels)


JITTED = jax.jit(loss_fn)
ADAM, THEIR_ADAM = gradtx.adamw(1e-3), optax.adamw(1e-3)
FROZEN = {str(n): n == 0 for n in range(LAYERS)}
RATE = (0.0, 1e-3, 10, 1000)
# Each is gradtx's transform, what it stands beside, and that.
TRANSFORMS = {
    "`adafactor`": (gradtx.adafactor(1e-3), "Optax's", optax.adafactor(1e-3)),
    "`muon`": (gradtx.muon(1e-3), "Optax's", optax.contrib.muon(1e-3)),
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
        gradtx.count_examples(lambda seen: gradtx.adamw(1 / (1e3 + seen))),
        "A schedule in steps",
        optax.adamw(lambda step: 1 / (1e3 + 8 * step)),
    ),
}


def _steps(name: str, params: Any, x: jax.Array) -> Pair:
    (ours, _, theirs), grads = TRANSFORMS[name], jax.grad(loss_fn)(params, x)
    if name == "`count_examples`":
        ours = optax.GradientTransformation(ours.init, functools.partial(ours.update, weight=8))
    return JaxRun(gradtx, ours, params, grads), JaxRun(optax, theirs, params, grads)


def _jitted(functions: Any, *arguments: Any) -> Any:
    return tuple(functools.partial(jax.jit(function), *arguments) for function in functions)


def _accumulated(x: jax.Array) -> Callable[..., Any]:
    mean = optax.microbatching.AccumulationType.MEAN
    return optax.microbatch(jax.value_and_grad(loss_fn), 1, len(x) // PARTS, mean)


def _gradient(params: Any, x: jax.Array) -> Pair:
    ours = gradtx.value_and_grad(loss_fn, microbatches=PARTS)
    return _jitted([ours, _accumulated(x)], params, x)


def _contrastive(params: Any, x: jax.Array) -> Pair:
    def mapped(params: Any, x: jax.Array) -> jax.Array:
        part = jax.checkpoint(functools.partial(outputs, params))
        return jax.lax.map(part, x.reshape(PARTS, -1, x.shape[1])).reshape(x.shape)

    def loss(embed: Any, params: Any, x: jax.Array) -> jax.Array:
        z = embed(params, x)
        return jax.nn.logsumexp(z @ z.T, 1).mean()

    forms = gradtx.microbatched(outputs, PARTS), mapped
    return _jitted([jax.grad(functools.partial(loss, form)) for form in forms], params, x)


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


def _adoption(params: Any, x: jax.Array) -> Pair:
    old, new = THEIR_ADAM.init(params), ADAM.init(params)
    return lambda: gradtx.adopt_state(new, old), lambda: jax.tree.map(jnp.copy, old)


def _report(params: Any, x: jax.Array) -> Pair:
    norms = jax.jit(functools.partial(jax.tree.map, jnp.linalg.norm))
    return lambda: gradtx.layer_report(params, params), lambda: jax.device_get(
        norms((params, params))
    )


def _noise(params: Any, x: jax.Array) -> Pair:
    @jax.jit
    def by_hand(params: Any, x: jax.Array) -> Any:
        def add(total: Any, part: jax.Array) -> Any:
            grads = jax.grad(loss_fn)(params, part)
            return optax.tree.add(total, grads), optax.tree.norm(grads)

        total, norms = jax.lax.scan(
            add, optax.tree.zeros_like(params), x.reshape(PARTS, -1, x.shape[1])
        )
        return optax.tree.norm(total), norms

    return lambda: gradtx.gradient_noise(JITTED, params, x, microbatches=PARTS), lambda: by_hand(
        params, x
    )


def _sharpness(params: Any, x: jax.Array) -> Pair:
    """By hand, 20 power iterations: about as many products as Lanczos's method takes to settle."""

    @jax.jit
    def iterate(params: Any, x: jax.Array, vector: Any) -> Any:
        _, product = jax.jvp(lambda p: jax.grad(loss_fn)(p, x), (params,), (vector,))
        return optax.tree.scale(1 / optax.tree.norm(product), product)

    return (
        lambda: gradtx.sharpness(JITTED, params, x),
        lambda: functools.reduce(lambda vector, _: iterate(params, x, vector), range(20), params),
    )


def _slice(params: Any, x: jax.Array) -> Pair:
    end = optax.tree.scale(2.0, params)
    at = jax.jit(lambda a, b, x, t: loss_fn(optax.incremental_update(b, a, t), x))
    return (
        lambda: gradtx.loss_slice(JITTED, params, end, x),
        lambda: jax.device_get([at(params, end, x, t) for t in np.linspace(-1, 2, 31)]),
    )


def _keskar(params: Any, x: jax.Array) -> Pair:
    @jax.jit
    def climb(params: Any, x: jax.Array) -> Any:
        grads = jax.grad(loss_fn)(params, x)
        return jax.tree.map(lambda w, g: w + 1e-4 * (jnp.abs(w) + 1) * jnp.sign(g), params, grads)

    return (
        lambda: gradtx.keskar_sharpness(JITTED, params, x),
        lambda: functools.reduce(lambda moved, _: climb(moved, x), range(11), params),
    )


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


def _metrics(params: Any, x: jax.Array) -> Pair:
    ours, theirs = ADAM.init(params), optax.inject_hyperparams(optax.adamw)(1e-3).init(params)
    return lambda: gradtx.metrics(ours), lambda: optax.tree.get(theirs, "learning_rate")


def _averaged(params: Any, x: jax.Array) -> Pair:
    state = gradtx.average_weights(ADAM, 0.999).init(params)
    return lambda: gradtx.averaged_params(state), lambda: jax.tree.map(jnp.copy, params)


def _replicas(params: Any, x: jax.Array) -> Pair:
    def by_hand() -> Any:
        copies = jax.device_put(jax.tree.map(lambda w: np.asarray(w)[None], params))
        return jax.tree.map(lambda w: np.array(np.asarray(w)[0]), copies)

    return lambda: gradtx.unreplicate(gradtx.replicate(params)), by_hand


FEATURES = {name: (each[1], functools.partial(_steps, name)) for name, each in TRANSFORMS.items()}
FEATURES |= {
    "`value_and_grad`, 4 microbatches": ("`optax.microbatch`", _gradient),
    "`scale_by_layer`": ("`scale` with an array", _by_layer),
    "`global_norm`": (
        "`tree.norm`",
        lambda p, x: _jitted([gradtx.global_norm, optax.tree.norm], p),
    ),
    "`sam_radius`": ("Two gradients and AdamW", _sam),
    "`metrics`": ("`tree.get`", _metrics),
    "`averaged_params`": ("A copy", _averaged),
    "`replicate`, `unreplicate`": ("`device_put` and back", _replicas),
    "`microbatched`": ("`lax.map` and `checkpoint`", _contrastive),
    "`dp.evaluate`": ("A jitted loss on each batch", _evaluation),
    "`minibatches`": ("NumPy's indexing", _batches),
    "`adopt_state`": ("A copy of the state", _adoption),
    "`layer_report`": ("Jitted norms", _report),
    "`gradient_noise`": ("A jitted scan", _noise),
    "`sharpness`": ("20 power iterations", _sharpness),
    "`loss_slice`": ("A jitted loss at each position", _slice),
    "`keskar_sharpness`": ("11 steps of ascent", _keskar),
}


def cell(pair: Callable[..., Pair], width: int, batch: int) -> str:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape) / width**0.5, jnp.float32)

    params = {str(n): {"kernel": draw(width, width), "bias": draw(width)} for n in range(LAYERS)}
    ours, theirs = interleaved(dict(enumerate(pair(params, draw(batch, width)))), ROUNDS).values()
    return f"{1000 * summary(ours)[1]:.3g} ms, {ratio_text(summary(theirs / ours))}"


if __name__ == "__main__":
    print(f"Measured on {machine()}, in {ROUNDS} rounds.\n")
    rows = [
        [name, peer, *(cell(pair, *size) for size in SIZES.values())]
        for name, (peer, pair) in FEATURES.items()
    ]
    print(table(["Feature", "Beside", *SIZES], rows))
