"""Core results on whatever devices JAX has. `make accelerator` calls these without pytest."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from tests import mixing, tokens
from tests.trees import assert_close, gradients, lenient, random_tree, train


def exactly():
    """So that the oracle and the library are not told apart by TF32 or bfloat16 products."""
    return jax.default_matmul_precision("highest")


def mesh():
    """As many devices as divide the test batches."""
    return tokens.mesh_of(max(n for n in (1, 2, 4, 8) if n <= jax.device_count()))


def test_the_optimizers_match_optax():
    shapes = {"kernel": (256, 160), "bias": (160,)}
    params, grads = random_tree(0, shapes), gradients(6, shapes)
    for name in ("sgd", "adagrad", "rmsprop", "adamw", "lars", "lamb", "adafactor", "muon"):
        theirs = getattr(optax.contrib if name == "muon" else optax, name)(0.01)
        with lenient(), exactly():
            assert_close(
                train(getattr(gradtx, name)(0.01), params, grads)[0],
                train(theirs, params, grads)[0],
                1e-4,
                2e-5,
            )


def test_clipping_where_squares_overflow():
    tx, grads = gradtx.clip_by_global_norm(1.0), jnp.array([3e20, 4e20])
    assert_close(jax.jit(tx.update)(grads, tx.init(grads))[0], np.array([0.6, 0.8]))


def test_small_steps_add_up_in_bfloat16():
    one = jnp.ones((), jnp.bfloat16)
    assert train(gradtx.adam(1e-3), one, jnp.ones(100, one.dtype))[0] == jnp.array(0.9, one.dtype)


def test_microbatches_and_sharding_change_nothing():
    for shard in ("none", "state", "params"):
        with exactly():
            dp = gradtx.data_parallel(
                tokens.loss_fn, tokens.OPTIMIZERS["lamb"], mesh(), 2, tokens.count, shard
            )
            assert_close(tokens.run(dp)[0].params, tokens.on_one_device("lamb")[0], 1e-4, 1e-5)


def test_losses_that_mix_examples():
    for loss_fn in mixing.LOSSES.values():
        with exactly():
            dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh(), shard="params")
            state, _ = tokens.run(dp, mixing.PARAMS, mixing.BATCHES)
            assert_close(state.params, mixing.on_one_device(loss_fn), 1e-4, 1e-5)


def test_a_bad_step_is_skipped():
    dp = gradtx.data_parallel(lambda w, x: jnp.mean(w * x), gradtx.adam(0.5), mesh())
    state, _ = tokens.run(dp, 0.0, [np.full(8, value, "f") for value in (1, np.nan, 1)])
    assert_close((state.params, state.skips.skipped), (-1, 1))
