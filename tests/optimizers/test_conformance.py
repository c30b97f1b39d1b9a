"""One suite over every transform."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import gradtx
from gradtx.base import Transform
from gradtx.testing import check_transform
from tests.catalogue import TRANSFORMS
from tests.trees import assert_equal, first_update, gradients, lenient, random_tree, train

every_transform = pytest.mark.parametrize("tx", TRANSFORMS.values(), ids=TRANSFORMS)


def test_the_catalogue_has_every_transform():
    builders = {
        name
        for name in gradtx.__all__
        if getattr(getattr(gradtx, name), "__annotations__", {}).get("return") is Transform
    }
    # The first runs only inside a mapped function, the second needs scanned layers and is checked
    # on some, and the others are behind all the rest.
    apart = {"shard_optimizer", "scale_by_layer", "per_leaf", "per_matrix"}
    assert builders - set(TRANSFORMS) == apart


@pytest.mark.slow
@every_transform
def test_conformance(tx):
    with lenient() if tx is TRANSFORMS["chain"] else jax.numpy_dtype_promotion("strict"):
        check_transform(tx)


@pytest.mark.slow
@every_transform
def test_state_survives_flax_and_orbax(tx, tmp_path):
    params = random_tree(0) | {"gain": jnp.ones((), jnp.bfloat16)}
    grads = gradients(3)
    with lenient():
        _, state = train(tx, params, grads)
    fresh = tx.init(params)
    from_flax = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"params": params, "state": state})
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", {"params": params, "state": fresh})
    for restored in (from_flax, from_orbax["state"]):
        assert_equal(restored, state)
        with lenient():
            assert jax.eval_shape(tx.update, params, restored, params)


@pytest.mark.slow
@every_transform
def test_integer_leaves_are_left_alone(tx):
    params = random_tree(0) | {"calls": jnp.array([5, 7]), "flag": jnp.array(True)}
    real = jax.grad(lambda p: p["gain"], allow_int=True)(params)
    assert real["calls"].dtype == jax.dtypes.float0
    for grads in (real, jax.tree.map(jnp.ones_like, params)):
        updates = first_update(tx, params, grads)
        assert_equal((updates["calls"], updates["flag"]), (np.zeros(2), 0))
        assert_equal(gradtx.apply_updates(params, updates)["calls"], params["calls"])


@pytest.mark.slow
@every_transform
@pytest.mark.parametrize("zeros", ["some", "all"])
def test_a_step_has_a_finite_derivative_where_the_gradient_is_zero(tx, zeros):
    params = random_tree(0)
    grads = jax.tree.map(lambda g: jnp.where((g > 0) & (zeros == "some"), g, 0), random_tree(1))

    def total(grads):
        return sum(leaf.sum() for leaf in jax.tree.leaves(first_update(tx, params, grads)))

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(jax.grad(total))(grads)))
