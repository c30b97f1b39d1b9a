"""What a released gradtx stored after three steps opens whole, and continues as one run would."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests import catalogue
from tests.stored_states import (
    FIXTURES,
    IS_IDLE,
    OLD_READINGS,
    OPTIMIZERS,
    VALUES,
    attention_run,
    eight_bit_run,
    frozen_trainer,
    idle_eight_bit_run,
    old_reading_run,
    own_run,
    stepped,
    trainer,
    training_run,
    whitened_run,
)
from tests.trees import assert_close, assert_equal

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("optimised")]

FORMATS = pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)


def test_every_optimizer_has_a_stored_state():
    assert set(catalogue.OPTIMIZERS) <= {path.stem for path in FIXTURES.glob("*/*.msgpack")}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state(name):
    (file,) = FIXTURES.glob(f"*/{name}.msgpack")
    tx, content = OPTIMIZERS[name], file.read_bytes()
    restored = flax.serialization.from_bytes(own_run(tx, 0), content)
    stored = flax.serialization.msgpack_restore(content)
    assert len(jax.tree.leaves(restored)) == len(jax.tree.leaves(stored))
    assert_close(stepped(tx, *restored, 3), own_run(tx, 6))


def stored_under_the_old_reading(name):
    start = old_reading_run(name, 0, axes=OLD_READINGS[name][1])
    content = (FIXTURES / "format_2" / f"reading_{name}.msgpack").read_bytes()
    return flax.serialization.from_bytes((start, start), content)


@pytest.mark.parametrize("name", OLD_READINGS)
def test_the_changelogs_axes_continue_a_run_that_was_read_in_another_way(name):
    after_three, after_six = stored_under_the_old_reading(name)
    assert_close(old_reading_run(name, 3, after_three, axes=OLD_READINGS[name][1]), after_six)


def test_a_run_moves_on_to_the_new_reading():
    (params, old), _ = stored_under_the_old_reading("untied")
    axes = {"stem/kernel": gradtx.Axes(outputs=-1), "Dense_0/kernel": gradtx.Axes(kind="head")}
    tx = gradtx.large_batch_optimizer(64, 10, method="muon", axes=axes)
    with pytest.raises(ValueError, match="tok_emb"):
        gradtx.adopt_state(tx.init(params), old)
    new = gradtx.adopt_state(tx.init(params), old, drop="mu/tok_emb")
    kept = (x[1].recipe_2[0].inner_states["muon"].inner_state[0].mu["c_fc"] for x in (old, new))
    assert_equal(*kept)
    moved, _ = old_reading_run("untied", 1, (params, new), axes=axes)
    assert np.isfinite(moved["tok_emb"]).all() and (moved["tok_emb"] != params["tok_emb"]).all()


def test_a_state_of_whitened_muon():
    content = (FIXTURES / "format_2" / "whitened.msgpack").read_bytes()
    after_three, after_six = flax.serialization.from_bytes((whitened_run(0),) * 2, content)
    assert_close(whitened_run(3, after_three), after_six)


def test_an_8_bit_state():
    restored = gradtx.restore(FIXTURES / "format_2" / "eight_bits", eight_bit_run(0))
    found, expected = eight_bit_run(3, restored), eight_bit_run(6)
    assert_close(found[0]["kernel"], expected[0]["kernel"], rtol=2**-7)
    for moment in "mu", "nu":
        codes = (getattr(s.inner_state[0], moment).codes["kernel"] for _, s in (found, expected))
        assert np.not_equal(*codes).mean() < 0.01


def test_an_8_bit_state_whose_idle_weights_drifted_continues_and_rests():
    content = (FIXTURES / "format_2" / "eight_bits_idle.msgpack").read_bytes()
    stored = flax.serialization.from_bytes(idle_eight_bit_run(0), content)
    assert stored[1].inner_state[0].mu.codes[IS_IDLE].all()
    later = idle_eight_bit_run(200, stored)
    assert_equal(idle_eight_bit_run(200, later)[0][IS_IDLE], later[0][IS_IDLE])
    assert_close(later[0], idle_eight_bit_run(400)[0], atol=1e-3)


@FORMATS
def test_a_training_checkpoint(folder):
    dp = trainer()
    resumed = training_run(dp, 3, gradtx.restore(folder / "run", training_run(dp, 0)))
    whole = training_run(dp, 6)
    assert resumed.key == whole.key
    # Each device rounds its bfloat16 gradient, and the checkpoint was made on two, not eight.
    assert_close(resumed._replace(key=None), whole._replace(key=None), rtol=2**-7, atol=1e-4)


def test_the_first_recipes_state_is_refused_by_the_second_with_the_way_out(tmp_path):
    content = (FIXTURES / "format_1" / "large_batch_optimizer.msgpack").read_bytes()
    old = flax.serialization.from_bytes(own_run(OPTIMIZERS["large_batch_optimizer"], 0), content)
    tx = gradtx.large_batch_optimizer(1024, 10)
    with pytest.raises(ValueError, match="changelog gives the chain"):
        stepped(tx, *old, 1)
    gradtx.save(tmp_path, old)
    with pytest.raises(ValueError, match="changelog gives the chain"):
        gradtx.restore(tmp_path, own_run(tx, 0))
    gradtx.save(tmp_path, own_run(tx, 0))
    with pytest.raises(ValueError, match=r"does not match(?!.*changelog)"):
        gradtx.restore(tmp_path, own_run(gradtx.large_batch_optimizer(1, 10), 0))


def test_values_that_are_not_arrays():
    blank = jax.tree.map(lambda x: x[:0] if isinstance(x, str | bytes) else x * 0, VALUES)
    blank["int4"] = np.zeros_like(VALUES["int4"])
    np.testing.assert_equal(gradtx.restore(FIXTURES / "format_2" / "values", blank, step=3), VALUES)


def test_a_checkpoint_that_has_master_weights_for_frozen_leaves():
    dp = frozen_trainer()
    restored = gradtx.restore(FIXTURES / "format_1" / "frozen_run", training_run(dp, 0))
    assert restored.master is None
    resumed, whole = training_run(dp, 3, restored), training_run(dp, 6)
    assert_close((resumed.params, resumed.opt_state), (whole.params, whole.opt_state), rtol=1e-4)


def test_a_muon_that_took_attention_biases_for_matrices():
    """The changelog's two upgrade steps."""
    as_before = gradtx.muon(0.1, axes={"*/bias": gradtx.Axes(kind="matrix")})
    content = (FIXTURES / "format_1" / "muon_attention.msgpack").read_bytes()
    params, old = flax.serialization.from_bytes(attention_run(as_before, 0), content)
    assert_close(attention_run(as_before, 3, (params, old)), attention_run(as_before, 6), atol=2e-5)

    state = gradtx.adopt_state(gradtx.muon(0.1).init(params), old, drop="*/bias")
    new, old = (s[0].inner_states["muon"].inner_state[0] for s in (state, old))
    assert_equal((new.count, new.mu["out"]), (old.count, old.mu["out"]))


def test_flax_still_reads_master_weights_for_frozen_leaves():
    params = {"base": jnp.ones(2, jnp.bfloat16), "head": jnp.ones(2, jnp.bfloat16)}
    tx = gradtx.chain(gradtx.sgd(0.1), gradtx.freeze("base"))
    state = gradtx.data_parallel(lambda p, x: 0.0, tx).init(params)
    old = state._replace(master=dict.fromkeys(params, jnp.ones(2)))
    assert_equal(flax.serialization.from_bytes(state, flax.serialization.to_bytes(old)), old)
