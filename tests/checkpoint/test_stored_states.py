"""What a released gradtx stored after three steps opens whole, and continues as one run would."""

import flax.serialization
import jax
import pytest

import gradtx
from tests import catalogue
from tests.stored_states import FIXTURES, OPTIMIZERS, own_run, stepped, trainer, training_run
from tests.trees import assert_close

FORMATS = pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)


def test_every_optimizer_has_a_stored_state():
    assert set(catalogue.OPTIMIZERS) <= {path.stem for path in FIXTURES.glob("*/*.msgpack")}


@FORMATS
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state(folder, name):
    tx, content = OPTIMIZERS[name], (folder / f"{name}.msgpack").read_bytes()
    restored = flax.serialization.from_bytes(own_run(tx, 0), content)
    stored = flax.serialization.msgpack_restore(content)
    assert len(jax.tree.leaves(restored)) == len(jax.tree.leaves(stored))
    assert_close(stepped(tx, *restored, 3), own_run(tx, 6))


@FORMATS
def test_a_training_checkpoint(folder):
    dp = trainer()
    resumed = training_run(dp, 3, gradtx.restore(folder / "run", training_run(dp, 0)))
    whole = training_run(dp, 6)
    assert resumed.key == whole.key
    # Each device rounds its bfloat16 gradient, and the checkpoint was made on two, not eight.
    assert_close(resumed._replace(key=None), whole._replace(key=None), rtol=2**-7, atol=1e-4)
