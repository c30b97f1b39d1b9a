import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import gradtx
from tests.tokens import BATCHES, OPTIMIZERS, PARAMS, count, loss_fn, mesh_of, on_one_device, run
from tests.trees import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def trainer(devices, shard):
    return gradtx.data_parallel(loss_fn, OPTIMIZERS["lamb"], mesh_of(devices), 1, count, shard)


@pytest.mark.parametrize(
    ("before", "after"),
    [((8, "state"), (2, "state")), ((3, "params"), (8, "none")), ((1, "none"), (3, "params"))],
    ids=str,
)
def test_a_run_continues_on_other_devices(before, after, tmp_path):
    gradtx.save(tmp_path, run(trainer(*before), batches=BATCHES[:2])[0])
    dp = trainer(*after)
    fresh = dp.init(PARAMS)
    state = gradtx.restore(tmp_path, fresh)
    assert jax.tree.map(lambda x: x.sharding, state) == jax.tree.map(lambda x: x.sharding, fresh)
    state, _ = dp.step(state, BATCHES[int(state.step)])
    assert_close((state.params, state.opt_state), on_one_device("lamb")[:2], 1e-4, 1e-5)


def odd_tree(n):
    return {
        "a/b": {0: jnp.full(2, n, jnp.bfloat16), 1: None},
        "a": {"b": np.full(2, n + 1e-12), "c.d": np.int8(n)},
        "keys": jax.random.split(jax.random.key(n), 2),
        "scalars": (n, n + 0.5, n == 1),
        "empty": jnp.zeros((0, 3)),
        "complex": jnp.full((), n * 1j),
        "nnx": nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(n))),
    }


def test_any_tree_of_arrays_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gradtx.save("a run/é", odd_tree(1))
    restored, expected = gradtx.restore("a run/é", odd_tree(2)), odd_tree(1)
    assert (restored.pop("keys") == expected.pop("keys")).all()
    assert_equal(restored, expected)
    assert restored["scalars"] == (1, 1.5, True)
    assert restored["a/b"][0].dtype == jnp.bfloat16


def test_a_linen_train_state_and_a_target_of_shapes(tmp_path):
    fresh = TrainState.create(apply_fn=None, params=PARAMS, tx=gradtx.adam(0.1))
    state = jax.jit(lambda state: state.apply_gradients(grads=PARAMS))(fresh)
    gradtx.save(tmp_path, state)
    for target in (fresh, jax.eval_shape(lambda: state)):
        assert_equal(gradtx.restore(tmp_path, target), state)


def test_saves_are_numbered_and_old_ones_removed(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    assert [gradtx.save(tmp_path, {"step": n}) for n in (5, 5, 3)] == [1, 2, 3]
    assert sorted(p.name for p in tmp_path.iterdir()) == ["7", "gradtx_2", "gradtx_3", "notes.txt"]
    assert gradtx.restore(tmp_path, {"step": 0}) == {"step": 3}
    assert gradtx.restore(tmp_path, {"step": 0}, number=2) == {"step": 5}
    with pytest.raises(FileNotFoundError, match=r"checkpoints \[2, 3\], and no number 1"):
        gradtx.restore(tmp_path, {"step": 0}, number=1)


def test_a_missing_checkpoint(tmp_path):
    for directory in (tmp_path, tmp_path / "typo"):
        with pytest.raises(FileNotFoundError, match=r"no checkpoint in .*missing_ok=True"):
            gradtx.restore(directory, PARAMS)
        assert gradtx.restore(directory, PARAMS, missing_ok=True) is PARAMS
    assert not list(tmp_path.iterdir())


def test_naming_one_checkpoints_folder_does_not_start_afresh(tmp_path):
    gradtx.save(tmp_path, PARAMS)
    with pytest.raises(ValueError, match="number=1"):
        gradtx.restore(tmp_path / "gradtx_1", PARAMS, missing_ok=True)


@pytest.mark.parametrize("damage", ["truncate", "delete", "flip"])
def test_damage_to_any_file_is_reported_or_harmless(damage, tmp_path):
    tree = {"w": np.random.default_rng(0).normal(size=5000).astype(np.float32)}
    gradtx.save(tmp_path, tree)
    gradtx.save(tmp_path, tree)
    reports = 0
    for file in sorted(path for path in (tmp_path / "gradtx_2").rglob("*") if path.is_file()):
        content = file.read_bytes()
        half = len(content) // 2
        flipped = (
            content[:half] + bytes(byte ^ 1 for byte in content[half:][:1]) + content[half + 1 :]
        )
        file.write_bytes(content[:half] if damage == "truncate" else flipped)
        if damage == "delete":
            file.unlink()
        try:
            assert_equal(gradtx.restore(tmp_path, tree, missing_ok=True), tree)
        except (OSError, ValueError) as error:
            assert str(error).startswith("restore: ")
            reports += "gradtx_2 is damaged or truncated. Pass number=1" in str(error)
        file.write_bytes(content)
    assert reports >= 2


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            {"w": np.zeros(3, np.float32)},
            r'"w" is stored as float32\[2\] but the target has float32\[3\]',
        ),
        ({"w": jnp.zeros(2, jnp.bfloat16)}, "the target has bfloat16"),
        ({"w": jnp.zeros(2), "v": 0}, '"v" is not in the checkpoint'),
        ({}, '"w" is not in the target'),
    ],
)
def test_a_mismatched_target(target, message, tmp_path):
    gradtx.save(tmp_path, {"w": jnp.ones(2)})
    with pytest.raises(ValueError, match=f"restore: .*{message}.*Restore into the model"):
        gradtx.restore(tmp_path, target)


def test_a_newer_format_is_refused(tmp_path):
    gradtx.save(tmp_path, PARAMS)
    manifest = tmp_path / "gradtx_1" / "manifest" / "metadata"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade gradtx"):
        gradtx.restore(tmp_path, PARAMS)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("layers=[64,64]/run", "has brackets"), ("gs://bucket/run", "looks like a URL")],
)
def test_a_directory_that_would_lose_the_run_is_refused(name, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"^save: .*{cause}"):
        gradtx.save(Path(name), {"w": jnp.ones(2)})
    assert not list(tmp_path.iterdir())
