"""What a checkpoint holds, and how one is found."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import gradtx
from tests import stored_states
from tests.tokens import BATCHES, OPTIMIZERS, PARAMS, count, loss_fn, mesh_of, on_one_device, run
from tests.trees import assert_close, assert_equal


def trainer(devices, shard):
    return gradtx.data_parallel(loss_fn, OPTIMIZERS["lamb"], mesh_of(devices), 1, count, shard)


@pytest.mark.compiler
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
        "a.b": np.float16(n + 2),  # Orbax joins keys by dots
        "a.b/0": np.int16(n + 3),  # and a chunk's place to its array's name by a slash
        "": np.uint8(n),
        "nnx": nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(n))),
    }


@pytest.mark.compiler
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
    gradtx.wait_for_saves(release=True)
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
    fix = "Restore into the model" if target else "partial=True"
    with pytest.raises(ValueError, match=f"restore: .*{message}.*{fix}"):
        gradtx.restore(tmp_path, target)


def test_checkpoints_are_kept_and_found_by_step(tmp_path):
    for step in (0, 10, 20, 30, 40, 50):
        gradtx.save(tmp_path, {"w": step}, step=step, keep_every=30)
    # A run that was rolled back saves a step again, and that one is the latest.
    gradtx.restore(tmp_path, {"w": 0}, step=30)
    gradtx.save(tmp_path, {"w": -1}, step=30)
    found = gradtx.list_checkpoints(tmp_path)
    assert [(each.number, each.step) for each in found] == [(1, 0), (4, 30), (6, 50), (7, 30)]
    values = [gradtx.restore(tmp_path, {"w": 0}, step=step)["w"] for step in (None, 0, 30, 50)]
    assert values == [-1, 0, -1, 50]
    with pytest.raises(FileNotFoundError, match=r"steps \[0, 30, 50, 30\], and none of step 20"):
        gradtx.restore(tmp_path, {"w": 0}, step=20, missing_ok=True)
    with pytest.raises(ValueError, match="keep_every needs step"):
        gradtx.save(tmp_path, {"w": 0}, keep_every=30)


def test_strings_bytes_and_long_integers(tmp_path):
    rng = np.random.default_rng(0)
    values = {"text": "né \udc80\0", "none": "", "raw": b"\0\xff\0", "rng": rng.bit_generator.state}
    gradtx.save(tmp_path, values)
    like = values | {"text": "", "raw": b"", "rng": np.random.default_rng(1).bit_generator.state}
    assert gradtx.restore(tmp_path, like) == values
    with pytest.raises(ValueError, match='"raw" is stored as bytes but the target has str'):
        gradtx.restore(tmp_path, like | {"raw": ""})


def test_every_dtype_at_an_odd_length(tmp_path):
    names = "int2 int4 uint4 int8 uint32 bool float4_e2m1fn float8_e4m3fn float8_e5m2 "
    names += "float8_e8m0fnu float16 bfloat16 complex64"
    values = {name: np.array([-2, 1, 0, 1, -1]).astype(jnp.dtype(name)) for name in names.split()}
    state = {"host": values, "device": jax.tree.map(jnp.asarray, values)}
    gradtx.save(tmp_path, state)
    restored = gradtx.restore(tmp_path, jax.eval_shape(lambda: state))
    for a, b in zip(jax.tree.leaves(restored), jax.tree.leaves(state), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(np.asarray(a).astype(complex), np.asarray(b).astype(complex))


@pytest.mark.parametrize(
    ("before", "after"),
    [(jax.P("a"), jax.P(None, ("b", "a"))), (jax.P("b", "a"), jax.P()), (jax.P(), jax.P("b"))],
    ids=str,
)
def test_an_array_of_many_chunks_changes_its_sharding(before, after, tmp_path):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    values = np.arange(2308 * 2008, dtype=np.float32).reshape(2308, 2008)
    gradtx.save(tmp_path, jax.device_put(values, jax.NamedSharding(mesh, before)))
    like = jax.ShapeDtypeStruct(values.shape, "float32", sharding=jax.NamedSharding(mesh, after))
    restored = gradtx.restore(tmp_path, like)
    assert restored.sharding == like.sharding
    np.testing.assert_array_equal(restored, values)


def test_plain_orbax_reads_the_parameters_by_name(tmp_path):
    state = run(trainer(8, "params"), batches=BATCHES[:1])[0]
    gradtx.save(tmp_path, state, step=1)
    folder = gradtx.list_checkpoints(tmp_path)[-1].path / "arrays"
    assert_equal(ocp.PyTreeCheckpointer().restore(folder)["params"], state.params)
    like = {"params": state.params}
    requests = ocp.checkpoint_utils.construct_restore_args(like)
    args = ocp.args.PyTreeRestore(like, requests, partial_restore=True)
    assert_equal(ocp.PyTreeCheckpointer().restore(folder, args), like)


@pytest.mark.parametrize("folder", sorted(stored_states.FIXTURES.iterdir()), ids=lambda p: p.name)
def test_only_the_parameters_are_restored_into_shapes(folder):
    like = {"params": jax.eval_shape(stored_states.first_params)}
    whole = gradtx.restore(folder / "run", stored_states.training_run(stored_states.trainer(), 0))
    assert_equal(gradtx.restore(folder / "run", like, partial=True), {"params": whole.params})
    with pytest.raises(ValueError, match=r"is not in the target.*partial=True"):
        gradtx.restore(folder / "run", like)
    with pytest.raises(ValueError, match='"parms/bias" is not in the checkpoint'):
        gradtx.restore(folder / "run", {"parms": like["params"]}, partial=True)


def test_a_folder_holds_both_formats(tmp_path):
    shutil.copytree(stored_states.FIXTURES / "format_1" / "run", tmp_path, dirs_exist_ok=True)
    dp = stored_states.trainer()
    fresh = stored_states.training_run(dp, 0)
    state = stored_states.training_run(dp, 1, gradtx.restore(tmp_path, fresh))
    assert gradtx.save(tmp_path, state, step=4) == 2
    assert [gradtx.restore(tmp_path, fresh, number=n).step for n in (None, 1, 2)] == [4, 3, 4]
    gradtx.save(tmp_path, state)
    assert [each.number for each in gradtx.list_checkpoints(tmp_path)] == [2, 3]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"f": len}, '"f" is a builtin_function_or_method'),
        ({"names": np.array(["a"])}, '"names" is an array of <U1'),
        ({"w": jax.ShapeDtypeStruct((2,), "float32")}, '"w" is only a shape'),
    ],
)
def test_what_cannot_be_stored_is_refused_before_anything_is_written(state, message, tmp_path):
    with pytest.raises(TypeError, match=f"^save: {message}"):
        gradtx.save(tmp_path / "run", state, background=True)
    assert not list(tmp_path.iterdir())


def test_weak_types_and_scalars_keep_their_meaning(tmp_path):
    split = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    weak = {"t": jnp.asarray(0.5), "w": jax.device_put(jnp.full(4, 0.5), split)}
    state = weak | {"strong": jnp.float32(2), "mean": np.float64(0.1), "half": jnp.bfloat16(3)}
    gradtx.save(tmp_path, state)
    found = gradtx.restore(tmp_path, state | {"strong": jnp.asarray(0.0), "half": float("inf")})
    assert [found[name].weak_type for name in ("t", "w", "strong")] == [True, True, False]
    assert found["w"].sharding == split and found["w"].tolist() == [0.5] * 4
    assert type(found["mean"]) is np.float64 and found["half"] == 3.0


def test_python_numbers_restore_into_their_own_shapes(tmp_path):
    state = {"rate": 0.5, "epoch": 3}
    shapes = jax.eval_shape(lambda: state)
    gradtx.save(tmp_path, state)
    assert gradtx.restore(tmp_path, shapes) == state
    gradtx.save(tmp_path, state | {"epoch": 2**40})
    with pytest.raises(ValueError, match="does not fit the target's int32"):
        gradtx.restore(tmp_path, shapes)


def test_tied_nnx_weights_are_not_untied(tmp_path):
    model = nnx.List([nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2)])
    model[1].kernel = model[0].kernel
    gradtx.save(tmp_path, nnx.state(model))
    nnx.update(model, gradtx.restore(tmp_path, nnx.state(model)))
    with pytest.raises(ValueError, match="holds one NNX variable twice"):
        gradtx.restore(tmp_path, model)


def test_a_run_that_branches_from_a_link_leaves_the_original(tmp_path):
    gradtx.save(tmp_path / "old", {"w": 1})
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "gradtx_1").symlink_to(tmp_path / "old" / "gradtx_1")
    assert gradtx.save(tmp_path / "new", {"w": 2}, keep=1) == 2
    assert len(gradtx.list_checkpoints(tmp_path / "new")) == 1
    assert gradtx.restore(tmp_path / "old", {"w": 0}) == {"w": 1}
