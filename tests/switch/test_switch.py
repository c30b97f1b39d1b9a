"""`from gradtx import optax`."""

import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import optax as switched
from gradtx.engine.declarations import declaration_of, find_states
from tests.catalogue import TRANSFORMS
from tests.trees import assert_close, lenient, random_tree

MODULES = [
    "",
    *(f".{m.name}" for m in pkgutil.iter_modules(optax.__path__) if m.ispkg and m.name[0] != "_"),
]


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("script", ["linen_pmap", "nnx_fine_tune", "equinox_regression"])
def test_a_script_ends_at_optaxs_parameters_with_only_the_import_changed(script):
    def run(line):
        text, names = (Path(__file__).parent / f"{script}.py").read_text(), {"__name__": __name__}
        exec(text.replace("import optax\n", line), names)
        with lenient():
            return names["optax"], *names["main"]()

    (_, first, expected), (used, _, found) = map(
        run, ["import optax\n", "from gradtx import optax\n"]
    )
    assert used.adamw is gradtx.adamw
    assert_close(found, expected, atol=1e-5)
    assert np.abs(jax.tree.leaves(first)[0] - jax.tree.leaves(found)[0]).max() > 1e-2


@pytest.mark.filterwarnings("ignore:optax.* is deprecated")
@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_there_and_is_gradtxs_if_it_has_one(module):
    theirs, ours = (importlib.import_module(root + module) for root in ("optax", "gradtx.optax"))
    # `optax.tree.clip` and `scale` only share a transform's name.
    own = {} if module == ".tree" else vars(gradtx) | vars(gradtx.states)
    if not module:
        own |= {"multi_transform": gradtx.partition, "MultiTransformState": own["PartitionState"]}
        own |= {name: getattr(switched, name) for name in ("nadam", "nadamw")}
    names = {*getattr(theirs, "__all__", ()), *dir(theirs)}
    for name in (name for name in names if not name.startswith("_")):
        found, original = getattr(ours, name), getattr(theirs, name)
        if inspect.ismodule(original):
            assert found.__name__.removeprefix("gradtx.") == original.__name__
        else:
            assert found is own.get(name, original), name
    assert not hasattr(ours, "no_such_name") and set(dir(ours)) <= names


@pytest.mark.slow
def test_importing_it_warns_of_nothing():
    subprocess.run([sys.executable, "-W", "error", "-c", "from gradtx import optax"], check=True)


def test_every_state_has_a_public_class():
    found, public = set(), [getattr(gradtx.states, name) for name in gradtx.states.__all__]
    for tx in TRANSFORMS.values():
        state = jax.eval_shape(tx.init, random_tree(0))
        found |= {type(node) for _, node in find_states(state, declaration_of)}
    assert len(found) > 20 and found <= set(public)


def resumed_at_step_5(library):
    tx = library.sgd(library.linear_schedule(1.0, 0.0, 10))

    def is_place(node):
        return isinstance(node, library.ScaleByScheduleState)

    def moved(node):
        return node._replace(count=np.int32(5)) if is_place(node) else node

    return tx.update(jnp.ones(()), jax.tree.map(moved, tx.init(0.0), is_leaf=is_place))[0]


def states_built_by_hand(library):
    rate = library.scale_by_learning_rate(library.linear_schedule(1.0, 0.0, 10))
    tx = library.chain(library.clip_by_global_norm(1.0), library.scale_by_rms(), rate)
    state = (
        library.ClipByGlobalNormState(),
        library.ScaleByRmsState(nu=jnp.ones(())),
        library.ScaleByScheduleState(count=jnp.int32(5)),
    )
    return tx.update(jnp.ones(()), jax.jit(tx.update)(jnp.ones(()), state)[1])[0]


def step_of_rmsprop(library):
    state = library.rmsprop(library.linear_schedule(1.0, 0.0, 10)).init(jnp.ones(()))
    return library.tree.get(state, "count", filtering=lambda path, value: value is not None)


def private_aggregation(library):
    private = library.contrib.differentially_private_aggregate(1.0, 0.0, 0)
    tx, w = library.named_chain(("private", private), ("sgd", library.sgd(0.1))), jnp.ones(3)
    return tx.update(jnp.ones((2, 3)), tx.init(w), w)[0]


def lookahead(library):
    inner = library.chain(library.clip_by_global_norm(1.0), library.adam(0.1))
    tx, w = library.lookahead(inner, 2, 0.5), library.LookaheadParams.init_synced(jnp.ones(3))
    return tx.update(jnp.ones(3), tx.init(w), w)[0]


def averaged_weights(library):
    weights, ema = {"w": jnp.ones(2), "index": jnp.arange(3)}, library.ema(0.5)
    return ema.update(weights, ema.init(weights))[0]


def decay_after_the_learning_rate(library):
    tx = library.chain(library.scale(-0.1), library.add_decayed_weights(-0.01))
    return tx.update(1.0, tx.init(2.0), 2.0)[0]


@pytest.mark.parametrize(
    "idiom",
    [
        resumed_at_step_5,
        states_built_by_hand,
        step_of_rmsprop,
        private_aggregation,
        lookahead,
        averaged_weights,
        decay_after_the_learning_rate,
    ],
)
def test_an_idiom_of_optaxs_users(idiom):
    with lenient():
        assert_close(idiom(switched), idiom(optax))
