"""The arrangements for large, huge and many small leaves give the plain result."""

import math

import jax
import jax.numpy as jnp
import pytest

import gradtx
from benchmarks.contenders import step_function
from benchmarks.trees import many_small, resnet_50
from tests.trees import assert_close, random_tree

pytestmark = pytest.mark.compiler

TREES = {
    "huge, in uneven slices": {"blocks": (2, 2051, 2048), "words": (70, 1000)},
    "many small": {"blocks": (2, 3), "layers": [{"kernel": (4, 3), "bias": (3,)}] * 130},
}
CHAINS = {
    "lamb": gradtx.lamb(0.1, weight_decay=0.1, stacked="blocks", record_ratios=True),
    "two ratios": gradtx.chain(
        gradtx.lars(1.0, 0.1), gradtx.scale_by_trust_ratio(stacked="blocks")
    ),
    "narrow": gradtx.narrow_moments(gradtx.lamb(0.1, max_grad_norm=1.0)),
}


def scratch(tx, shapes):
    params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
    lowered = step_function(gradtx, tx).lower(params, jax.eval_shape(tx.init, params), params)
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("tree", TREES)
def test_compiled_equals_eager(tree, chain):
    tx, params, grads = CHAINS[chain], random_tree(0, TREES[tree]), random_tree(1, TREES[tree])
    arguments = grads, tx.init(params), params
    (updates, state), (plain, plain_state) = jax.jit(tx.update)(*arguments), tx.update(*arguments)
    assert_close(updates, plain)
    assert_close(state, plain_state, rtol=2**-7 if chain == "narrow" else 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [gradtx.lamb(0.1, weight_decay=0.1, max_grad_norm=1.0), gradtx.lars(0.1, 0.1)],
    ids=["lamb", "lars"],
)
@pytest.mark.parametrize(
    ("shapes", "share"),
    [(resnet_50(), 1.1), ({"a": (30522, 768), "b": (768, 768)}, 0.25)],
    ids=["resnet", "huge"],
)
def test_scratch_memory_is_at_most_one_leaf(shapes, share, tx):
    assert scratch(tx, shapes) <= share * 4 * max(map(math.prod, shapes.values()))


@pytest.mark.slow
def test_stacks_of_small_leaves_share_their_scratch_memory():
    shapes = many_small(256)
    assert scratch(gradtx.lamb(0.1), shapes) < 4 * sum(map(math.prod, shapes.values()))
