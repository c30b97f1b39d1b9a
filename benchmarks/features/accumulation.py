"""`dp.step` with microbatches, beside a hand-written step that gives the same gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks.features.cases import ADAM, PARTS, THEIR_ADAM, Pair, loss_fn, outputs
from benchmarks.timing import Loop, check_same_change

EXPERTS = 4
type Function = Callable[[Any, jax.Array], Any]


def _parts(x: jax.Array) -> jax.Array:
    return x.reshape(PARTS, -1, *x.shape[1:])


def _summed(gradient: Function, params: Any, parts: Any) -> Any:
    def add(total: Any, part: Any) -> Any:
        return optax.tree.add(total, gradient(params, part)), None

    return jax.lax.scan(add, optax.tree.zeros_like(params), parts)[0]


def _steps(
    loss: Function,
    gradient: Function,
    params: Any,
    x: jax.Array,
    microbatches: Any = PARTS,
    tx: Any = None,
) -> Pair:
    """Both use `tx` if it is given, and otherwise each library's AdamW."""
    dp, their_tx = gradtx.data_parallel(loss, tx or ADAM, None, microbatches), tx or THEIR_ADAM

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: jax.Array) -> Any:
        updates, opt_state = their_tx.update(gradient(state[0], x), state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    placed = jax.device_put(x, jax.NamedSharding(dp.mesh, jax.P("data")))
    ours = Loop(lambda state: dp.step(state, placed)[0], dp.init(params))
    first = jax.tree.map(jnp.copy, params), their_tx.init(params)
    theirs = Loop(lambda state: step(state, x), first)
    check_same_change(
        params, {"gradtx": ours().params, "by hand": theirs()[0]}, 0.1 if tx else 2e-2
    )
    return ours, theirs


def _masked_mean(params: Any, x: jax.Array) -> Pair:
    def total(params: Any, x: jax.Array) -> jax.Array:
        return jnp.sum((outputs(params, x) - x) ** 2, where=x > 0)

    def gradient(params: Any, x: jax.Array) -> Any:
        return optax.tree.scale(1 / (x > 0).sum(), _summed(jax.grad(total), params, _parts(x)))

    return _steps(lambda params, x: total(params, x) / (x > 0).sum(), gradient, params, x)


def _contrastive(params: Any, x: jax.Array) -> Pair:
    def compared(z: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(z @ z.T, 1).mean()

    def pulled_back(params: Any, part: Any) -> Any:
        return jax.vjp(lambda params: outputs(params, part[0]), params)[1](part[1])[0]

    def gradient(params: Any, x: jax.Array) -> Any:
        z = jax.lax.map(functools.partial(outputs, params), _parts(x)).reshape(x.shape)
        return _summed(pulled_back, params, (_parts(x), _parts(jax.grad(compared)(z))))

    return _steps(lambda params, x: compared(outputs(params, x)), gradient, params, x)


def _dropless(params: Any, x: jax.Array) -> Pair:
    def by_expert(experts: jax.Array, x: jax.Array) -> jax.Array:
        chosen = x[:, :EXPERTS].argmax(1)
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=EXPERTS)
        return jax.lax.ragged_dot(x[order], experts, sizes)[jnp.argsort(order)]

    def loss(layer: Function, experts: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.mean((layer(experts, x) - x) ** 2)

    def gradient(experts: jax.Array, x: jax.Array) -> Any:
        return _summed(jax.grad(functools.partial(loss, by_expert)), experts, _parts(x)) / PARTS

    experts = jnp.stack([layer["kernel"] for layer in params.values()][:EXPERTS])
    return _steps(functools.partial(loss, gradtx.per_example(by_expert)), gradient, experts, x)


def _narrow_sums(params: Any, x: jax.Array) -> Pair:
    """Sums in bfloat16 flip the sign of some of Adam's first steps, so the two agree less."""

    def gradient(params: Any, x: jax.Array) -> Any:
        return optax.tree.scale(1 / PARTS, _summed(jax.grad(loss_fn), params, _parts(x)))

    return _steps(loss_fn, gradient, params, x, tx=gradtx.narrow_moments(ADAM, bits=8))


def _automatic(params: Any, x: jax.Array) -> Pair:
    return _steps(loss_fn, jax.grad(loss_fn), params, x, microbatches="auto")


FEATURES = {
    "A masked mean": ("A scan over sums", _masked_mean),
    "A contrastive loss": ("Two scans", _contrastive),
    "A dropless MoE in `per_example`": ("A scan over means", _dropless),
    "`narrow_moments`": ("The same optimizer, with float32 sums", _narrow_sums),
    '`microbatches="auto"`': ("One microbatch", _automatic),
}
