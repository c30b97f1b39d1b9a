"""Each leaf has a path of its own."""

import collections

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from tests.trees import assert_close, first_update, lenient


class LikeABox(eqx.Module):
    a: jax.Array
    b: jax.Array

    def get_metadata(self):
        return {}

    def unbox(self):
        return self.a


def test_a_module_with_a_boxs_methods_is_no_box(tmp_path):
    model, grads = LikeABox(jnp.array(1.0), jnp.array(5.0)), LikeABox(jnp.ones(()), -jnp.ones(()))
    assert gradtx.leaf_paths(model) == ["a", "b"]
    with lenient():
        expected = first_update(optax.adamw(0.1, weight_decay=0.5), model, grads)
    assert_close(first_update(gradtx.adamw(0.1, weight_decay=0.5), model, grads), expected)
    gradtx.save(tmp_path, model)
    restored = gradtx.restore(tmp_path, grads)
    assert (restored.a, restored.b) == (1, 5)


def test_a_box_of_two_arrays_keeps_their_names():
    class Scaled(nn.Partitioned):
        scale: jax.Array = None

    assert gradtx.leaf_paths({"w": Scaled(1.0, (), scale=2.0)}) == ["w/value", "w/scale"]


@pytest.mark.parametrize(
    "tree",
    [collections.OrderedDict([(1, 1.0), ("1", 2.0)]), {"a/b": 1.0, "a": {"b": 2.0}}],
    ids=["number and text", "slash"],
)
def test_two_leaves_with_one_path_are_refused(tree, tmp_path):
    with pytest.raises(ValueError, match=r"^adam: two leaves have the path .* Rename"):
        gradtx.adam(0.1).init(tree)
    with pytest.raises(ValueError, match=r"^save: two leaves have the path"):
        gradtx.save(tmp_path, tree)


@pytest.mark.parametrize(
    ("glob", "frozen"),
    [("x[0]", ["x[0]"]), ("y[0]/*", ["y[0]/w"]), ("*[0]", ["x[0]"]), ("x[01]", ["x0"])],
)
def test_brackets_in_a_name(glob, frozen):
    params = {"x0": 1.0, "x[0]": 1.0, "y[0]": {"w": 1.0}}
    updates = first_update(gradtx.freeze(glob), params, params)
    pairs = zip(gradtx.leaf_paths(updates), jax.tree.leaves(updates), strict=True)
    assert [path for path, update in pairs if update == 0] == frozen
