"""Core results on whatever devices JAX has. `make accelerator` calls these without pytest,
at the highest matmul precision and at the default one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from tests import mixing, products, tokens
from tests.trees import (
    assert_close,
    assert_equal,
    first_update,
    gradients,
    lenient,
    random_tree,
    train,
)


def assert_same_change(start, found, expected):
    """As closely as the products allow. By default a GPU's are TF32, and a TPU's bfloat16."""
    is_exact = jax.config.jax_default_matmul_precision == "highest"
    mantissa = None if is_exact else products.MANTISSAS.get(jax.default_backend())
    if mantissa is None:
        return assert_close(found, expected, 1e-4, 1e-5)
    for first, ours, theirs in zip(*map(jax.tree.leaves, (start, found, expected)), strict=True):
        first, ours, theirs = map(np.asarray, (first, ours, theirs))
        assert np.linalg.norm(ours - theirs) <= 8 * 2.0**-mantissa * np.linalg.norm(theirs - first)


def mesh():
    """As many devices as divide the test batches."""
    return tokens.mesh_of(max(n for n in (1, 2, 4, 8) if n <= jax.device_count()))


def test_the_optimizers_match_optax():
    shapes = {"kernel": (256, 160), "bias": (160,)}
    params, grads = random_tree(0, shapes), gradients(6, shapes)
    for name in ("sgd", "adagrad", "rmsprop", "adamw", "lars", "lamb", "adafactor", "muon"):
        theirs = getattr(optax.contrib if name == "muon" else optax, name)(0.01)
        with lenient():
            runs = (train(tx, params, grads)[0] for tx in (getattr(gradtx, name)(0.01), theirs))
            assert_same_change(params, *runs)


def test_muon_on_a_gradient_of_low_rank_is_as_exact_as_optaxs():
    left, right = random_tree(0, [(256, 4), (4, 1024)])
    grad = jnp.asarray(np.asarray(left) @ np.asarray(right))
    with lenient():
        found = first_update(gradtx.muon(1.0), grad, grad)
        with jax.default_matmul_precision("highest"):
            expected = first_update(optax.contrib.muon(1.0), grad, grad)
    assert_same_change(0, found, expected)


def test_shampoo_and_sharpness_do_not_depend_on_the_default_precision():
    def results():
        grads = gradients(3, (48, 32))
        steps = train(gradtx.shampoo(0.1), 0 * grads[0], grads)[0]
        return steps, gradtx.sharpness(mixing.contrastive, mixing.PARAMS, mixing.BATCHES[0])

    found = results()
    with jax.default_matmul_precision("highest"):
        assert_same_change((0, 0), found, results())


def test_idle_weights_come_to_rest():
    # A GPU keeps subnormal numbers, so there a decaying float32 momentum never reaches 0.
    grads = jnp.ones((1200, 64, 64)).at[10:, :, ::2].set(0)
    for tx, idle in [
        (gradtx.narrow_moments(gradtx.adam(1e-3, b2=0.95), 8), grads),
        (gradtx.shampoo(0.02, block_size=16), grads.at[10:].set(0)),
    ]:
        params, state = train(tx, jnp.zeros((64, 64)), idle)
        assert_equal(
            train(tx, params, idle[::-1].at[-10:].set(0), state)[0][:, ::2], params[:, ::2]
        )


def test_clipping_where_squares_overflow():
    tx, grads = gradtx.clip_by_global_norm(1.0), jnp.array([3e20, 4e20])
    assert_close(jax.jit(tx.update)(grads, tx.init(grads))[0], np.array([0.6, 0.8]))


def test_small_steps_add_up_in_bfloat16():
    one = jnp.ones((), jnp.bfloat16)
    assert train(gradtx.adam(1e-3), one, jnp.ones(100, one.dtype))[0] == jnp.array(0.9, one.dtype)


def test_microbatches_and_sharding_change_nothing():
    for shard in ("none", "state", "params"):
        tx = tokens.OPTIMIZERS["lamb"]
        dp = gradtx.data_parallel(tokens.loss_fn, tx, mesh(), 2, tokens.count, shard)
        expected = tokens.on_one_device("lamb")[0]
        assert_same_change(tokens.PARAMS, tokens.run(dp)[0].params, expected)


def test_losses_that_mix_examples():
    for loss_fn in mixing.LOSSES.values():
        dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh(), shard="params")
        state, _ = tokens.run(dp, mixing.PARAMS, mixing.BATCHES)
        assert_same_change(mixing.PARAMS, state.params, mixing.on_one_device(loss_fn))


def test_a_bad_step_is_skipped():
    dp = gradtx.data_parallel(lambda w, x: jnp.mean(w * x), gradtx.adam(0.5), mesh())
    state, _ = tokens.run(dp, 0.0, [np.full(8, value, "f") for value in (1, np.nan, 1)])
    assert_close((state.params, state.skips.skipped), (-1, 1))
