"""Choosing leaves, freezing them, and joining rules."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.trees import assert_close, assert_equal, first_update, gradients, random_tree, train


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        ("dense/kernel", {"dense/kernel"}),
        ("*l", {"dense/kernel"}),
        (["gain", "*/bias"], {"gain", "dense/bias"}),
        ([], set()),
        (gradtx.vectors, {"gain", "dense/bias"}),
        ({"dense": np.True_, "gain": jnp.array(False)}, {"dense/kernel", "dense/bias"}),
        (lambda tree: jax.tree.map(lambda leaf: leaf.ndim == 1, tree), {"dense/bias"}),
        (True, {"gain", "dense/kernel", "dense/bias"}),
    ],
)
def test_ways_to_choose_leaves(choice, chosen):
    params = random_tree(0)
    updates = first_update(gradtx.masked(gradtx.scale(0.0), choice), params, params)
    leaves = zip(gradtx.leaf_paths(updates), jax.tree.leaves(updates), strict=True)
    assert {path for path, update in leaves if not update.any()} == chosen


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("library", [gradtx, optax])
def test_a_frozen_leaf_is_hidden_from_the_whole_chain(position, library):
    parts = [library.clip_by_global_norm(1.0), library.add_decayed_weights(0.5)]
    parts.insert(position, gradtx.chain(gradtx.freeze("frozen")))
    tx = gradtx.chain(*parts, gradtx.sgd(1.0, 0.9))
    params = {"frozen": jnp.ones(7), "trained": jnp.zeros(1)}
    updates = first_update(tx, params, {"frozen": jnp.full(7, 100.0), "trained": jnp.ones(1)})
    assert_equal(updates, {"frozen": np.zeros(7), "trained": -np.ones(1)})
    assert all(leaf.shape != (7,) for leaf in jax.tree.leaves(tx.init(params)))


def test_a_group_can_be_frozen():
    tx = gradtx.partition({"on": gradtx.sgd(1.0), "off": gradtx.freeze(True)}, ["on", "off"])
    assert first_update(tx, [0.0, 0.0], [1.0, 1.0]) == [-1, 0]


def test_a_joined_chain_traces_once_for_each_shape():
    shapes = []

    def spy(update, leaf):
        shapes.append(update.shape)
        return update, {}

    params = {f"layer{n}": {"kernel": jnp.ones((5, 3)), "bias": jnp.ones(3)} for n in range(20)}
    tx = gradtx.chain(gradtx.lamb(0.1), gradtx.masked(gradtx.per_leaf(spy), True))
    jax.jit(tx.update).trace(params, tx.init(params), params)
    assert sorted(shapes) == [(3,), (5, 3)]


@pytest.mark.compiler
def test_large_leaves_share_scratch_memory_but_not_their_nans():
    params = [jnp.ones((512, 256))] * 12
    grads = [jnp.full((512, 256), jnp.nan if n == 3 else 1.0) for n in range(12)]
    tx = gradtx.lamb(0.1, weight_decay=0.1)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state

    program = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), grads).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.1 * params[0].nbytes
    moved, _ = jax.jit(step)(params, tx.init(params), grads)
    assert [bool(jnp.isnan(leaf).any()) for leaf in moved] == [n == 3 for n in range(12)]
    assert_close(moved[4], np.full((512, 256), 0.9))


def test_params_are_optional_where_the_maths_does_not_need_them():
    params = random_tree(0)
    for tx in (gradtx.adam(0.1), gradtx.adamw(0.1, weight_decay=0), gradtx.sgd(0.1, 0.9)):
        assert_equal(tx.update(params, tx.init(params))[0], first_update(tx, params, params))


def test_a_none_gradient_keeps_its_moments():
    tx = gradtx.adam(0.1)
    params, state = train(tx, random_tree(0), gradients(2))
    updates, after = tx.update(params | {"gain": None}, state, params)
    assert updates["gain"] is None
    assert after[0].mu["gain"] == state[0].mu["gain"]
    assert gradtx.apply_updates(params, updates)["gain"] == params["gain"]


def test_importing_starts_no_backend_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import gradtx
gradtx.lamb(gradtx.warmup_cosine_decay_schedule(0, 1, 2, 10), max_grad_norm=1)
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"flax", "orbax", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend is up
"""
    subprocess.run([sys.executable, "-c", code], check=True)
