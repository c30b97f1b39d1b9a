"""Loss scaling in a loop of one's own."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.trees import assert_close, lenient


def tiny_loss(w, factor):
    return factor * jnp.sum((3 * w.astype(jnp.float16)).astype(jnp.float32))


def run(tx, w, factors):
    def step(carry, factor):
        w, state = carry
        grad = jax.grad(lambda w: gradtx.scale_loss(tiny_loss(w, factor), state))(w)
        updates, state = tx.update(grad, state, w)
        return (gradtx.apply_updates(w, updates), state), gradtx.metrics(state)

    with lenient():
        (w, _), metrics = jax.lax.scan(step, (w, tx.init(w)), jnp.array(factors))
    return w, metrics


@pytest.mark.parametrize("library", [gradtx, optax])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_a_gradient_below_float16s_range_arrives_unscaled(library, dtype):
    w = jnp.ones(2, dtype)
    assert not jax.grad(tiny_loss)(w, 2.0**-30).any()
    tx = library.chain(library.clip_by_global_norm(1e-6), library.sgd(2.0**26))
    assert_close(run(gradtx.with_loss_scaling(tx), w, [2.0**-30] * 2)[0], jnp.full(2, 0.625))


def test_the_scale_halves_on_overflow_and_doubles_after_good_steps():
    tx = gradtx.with_loss_scaling(gradtx.sgd(1.0), gradtx.LossScaling(growth_interval=3))
    w, metrics = run(tx, jnp.zeros(1), [2.0, 2.0, 1.0, 1.0, 1.0, 1.0])
    assert (metrics["loss_scale"] / 2**13).tolist() == [2, 1, 1, 1, 2, 2]
    assert (metrics["skipped"][-1], w[0]) == (2, -12)


def test_data_parallel_refuses_to_unscale_twice():
    tx = optax.chain(gradtx.with_loss_scaling(gradtx.sgd(1.0)))
    with pytest.raises(ValueError, match="Remove with_loss_scaling"):
        gradtx.data_parallel(tiny_loss, tx).init(0.0)


def test_it_must_be_outermost():
    tx = gradtx.skip_nonfinite(gradtx.with_loss_scaling(gradtx.sgd(1.0)))
    with pytest.raises(ValueError, match="goes around the whole optimizer"):
        gradtx.scale_loss(1.0, tx.init(0.0))
