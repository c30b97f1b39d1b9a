"""Each check of gradtx.testing fails on a transform that is broken on purpose."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.testing import CHECKS, check_transform
from tests.trees import lenient


def each_leaf(function):
    return stateful((), lambda grads, state: (jax.tree.map(function, grads), state))


def stateful(first, update):
    return optax.GradientTransformation(lambda _: first, lambda g, s, p=None: update(g, s))


@jax.custom_batching.custom_vmap
def mixes_runs(g):
    return g


@mixes_runs.def_vmap
def _(size, batched, g):
    return jnp.roll(g, 1, axis=0), True


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Opaque:
    value: jax.Array


def counting_in_python():
    calls = itertools.count(1)
    return each_leaf(lambda g: g * next(calls))


def as_zero(g):
    return jnp.zeros(()) if g is None else g


ZERO = np.zeros((), np.float32)
BROKEN = [
    ("shapes", each_leaf(jnp.ravel)),
    ("jit", counting_in_python()),
    ("vmap", each_leaf(mixes_runs)),
    ("scan", stateful(jnp.zeros(1), lambda g, s: (g, jnp.append(s, 0.0)))),
    ("one_trace", stateful(0.0, lambda g, s: (g, s + g["gain"]))),
    ("stable_types", optax.trace(0.9)),
    ("empty_tree", stateful((), lambda g, s: (g, jax.tree.leaves(g)[0].shape[:0]))),
    (
        "none_leaves",
        stateful((), lambda g, s: (jax.tree.map(as_zero, g, is_leaf=lambda x: x is None), s)),
    ),
    ("zero_gradient", each_leaf(lambda g: g / jnp.abs(g))),
    ("storable", stateful(Opaque(ZERO), lambda g, s: (g, s))),
    ("storable", stateful(jax.random.key(0), lambda g, s: (g, s))),
    ("storable", stateful(np.zeros(0, np.float32), lambda g, s: (g, s))),
    ("storable", stateful({1: ZERO}, lambda g, s: (g, s))),
    ("sharded", optax.lamb(1e-9)),
    (
        "sharded",
        gradtx.per_leaf(lambda g, leaf: (g - g.mean(-1, keepdims=True), {}), mask="*kernel"),
    ),
    ("sharded", gradtx.per_leaf(lambda g, leaf: (g / jnp.linalg.norm(g), {}))),
]


def test_every_check_has_a_broken_transform():
    assert {name for name, _ in BROKEN} == set(CHECKS)


@pytest.mark.parametrize(("name", "tx"), BROKEN, ids=[name for name, _ in BROKEN])
def test_the_check_fails(name, tx):
    with lenient(), pytest.raises(AssertionError) as failure:
        check_transform(tx, omit=set(CHECKS) - {name})
    assert re.findall(r"^\[(\w+)\]", str(failure.value), re.MULTILINE) == [name]


def test_a_sound_foreign_transform_passes():
    check_transform(each_leaf(jnp.sign))


def test_a_rule_with_one_norm_after_another_passes():
    def twice_normalised(g, leaf):
        (first,) = leaf.norms(g)
        g = g / (first + 1) + leaf.param
        return g / leaf.norms(g)[0], {}

    check_transform(gradtx.per_leaf(twice_normalised, needs_params=True, stacked="*/kernel"))


def test_a_misspelt_check():
    with pytest.raises(ValueError, match="check_transform: each of omit must be"):
        check_transform(gradtx.sgd(0.1), omit="shard")
