"""Damage is reported as damage, and no other failure is."""

import errno
import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

import gradtx
from gradtx.checkpoint import arrays
from tests import stored_states
from tests.trees import assert_equal

RNG = np.random.default_rng(0)
TREE = {name: RNG.normal(size=5000).astype(np.float32) for name in ("v", "w")}
ROLL_BACK = "gradtx_2 is damaged or truncated. Pass number=1"


@pytest.fixture
def latest(tmp_path):
    gradtx.save(tmp_path, TREE)
    gradtx.save(tmp_path, TREE)
    return tmp_path / "gradtx_2"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def replace_stored(folder, old, new):
    (file,) = (path for path in files_in(folder) if old in path.read_bytes())
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize("damage", ["truncate", "delete", "flip"])
def test_damage_to_any_file_is_reported_or_harmless(damage, latest):
    reports = 0
    for file in files_in(latest):
        content = file.read_bytes()
        half = len(content) // 2
        flipped = bytes(byte ^ (place == half) for place, byte in enumerate(content))
        file.write_bytes(content[:half] if damage == "truncate" else flipped)
        if damage == "delete":
            file.unlink()
        try:
            assert_equal(gradtx.restore(latest.parent, TREE, missing_ok=True), TREE)
        except OSError as error:
            assert ROLL_BACK in str(error)
            reports += 1
        file.write_bytes(content)
    assert reports >= 3  # the manifest, the index and the data


def test_swapped_halves_of_an_array(latest):
    replace_stored(latest, TREE["w"].tobytes(), np.roll(TREE["w"], 2500).tobytes())
    with pytest.raises(OSError, match=f'{ROLL_BACK}.*"w" does not match its checksum'):
        gradtx.restore(latest.parent, TREE)
    # The damaged leaf is not read.
    assert_equal(gradtx.restore(latest.parent, {"v": TREE["w"]}, partial=True), {"v": TREE["v"]})


def test_two_swapped_shards(tmp_path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data"))
    state = {"w": jax.device_put(TREE["w"], sharding)}
    gradtx.save(tmp_path, state)
    store = ts.KvStore.open(f"file://{tmp_path}/gradtx_1/arrays/|ocdbt:").result()
    store["w/0"], store["w/1"] = store["w/1"], store["w/0"]
    swapped = ocp.PyTreeCheckpointer().restore(tmp_path / "gradtx_1" / "arrays")
    assert_equal(swapped["w"], np.roll(TREE["w"], 2500))
    with pytest.raises(OSError, match='"w" does not match its checksum'):
        gradtx.restore(tmp_path, state)


def edit_manifest(folder, edit):
    file = folder / "manifest" / "metadata"
    content = json.loads(file.read_text())
    edit(content)
    file.write_text(json.dumps(content))


def test_two_swapped_names_in_the_manifest(latest):
    def swap(content):
        v, w = content["leaves"]
        v["path"], w["path"] = w["path"], v["path"]

    edit_manifest(latest, swap)
    with pytest.raises(OSError, match=f"{ROLL_BACK}.*manifest does not match its checksum"):
        gradtx.restore(latest.parent, TREE)


def test_a_newer_format_is_refused(latest):
    edit_manifest(latest, lambda content: content.update(format_version=3))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade gradtx"):
        gradtx.restore(latest.parent, TREE)


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError("timed out"),
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
        ValueError("DEADLINE_EXCEEDED, as TensorStore reports it"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failure_of_the_storage_is_not_taken_for_damage(error, latest, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(ts, "open", fail)
    with pytest.raises(type(error)) as raised:
        gradtx.restore(latest.parent, TREE, missing_ok=True)
    assert raised.value is error


def test_an_unreadable_manifest_is_not_taken_for_damage(latest):
    manifest = latest / "manifest" / "metadata"
    manifest.unlink()
    manifest.symlink_to(manifest)
    with pytest.raises(OSError) as raised:
        gradtx.restore(latest.parent, TREE)
    assert raised.value.errno == errno.ELOOP


def test_a_save_that_does_not_read_back_removes_nothing_but_itself(latest, monkeypatch):
    merge = arrays.merge

    def merge_and_lose_a_bit(folder):
        merge(folder)
        replace_stored(latest.parent / folder.parent.name, TREE["w"].tobytes(), bytes(20000))

    monkeypatch.setattr(arrays, "merge", merge_and_lose_a_bit)
    with pytest.raises(OSError, match="does not read back as written"):
        gradtx.save(latest.parent, TREE, keep=1)
    assert [each.number for each in gradtx.list_checkpoints(latest.parent)] == [1, 2]


@pytest.fixture
def format_1(tmp_path):
    shutil.copytree(stored_states.FIXTURES / "format_1" / "run", tmp_path / "[64,64]")
    return tmp_path / "[64,64]", stored_states.training_run(stored_states.trainer(), 0)


def test_format_1_notices_a_changed_value_only_in_what_it_reads(format_1):
    folder, like = format_1

    def change(content):
        position = [leaf["path"] for leaf in content["leaves"]].index(["step"])
        content["checksums"][str(position)] += 1

    edit_manifest(folder / "gradtx_1", change)
    with pytest.raises(OSError, match=r'damaged.*"step" does not match its checksum'):
        gradtx.restore(folder, like)
    assert gradtx.restore(folder, {"params": like.params}, partial=True)["params"]["bias"][0] > 1


def test_format_1_opens_without_the_index_that_a_path_with_brackets_never_got(format_1):
    folder, like = format_1
    expected = gradtx.restore(folder, like)._replace(key=None)
    (folder / "gradtx_1" / "arrays" / "manifest.ocdbt").unlink()
    shutil.rmtree(folder / "gradtx_1" / "arrays" / "d")
    before = files_in(folder)
    assert_equal(gradtx.restore(folder, like)._replace(key=None), expected)
    assert files_in(folder) == before


def test_a_checkpoint_that_its_run_removes_during_a_restore_is_not_damaged(tmp_path, monkeypatch):
    read = arrays.Reader.read

    def overtaken(*args):
        monkeypatch.undo()
        gradtx.save(tmp_path, {"w": 2}, keep=1)
        return read(*args)

    gradtx.save(tmp_path, {"w": 1})
    monkeypatch.setattr(arrays.Reader, "read", overtaken)
    assert gradtx.restore(tmp_path, {"w": 0}) == {"w": 2}
    monkeypatch.setattr(arrays.Reader, "read", overtaken)
    with pytest.raises(FileNotFoundError, match="removed it while it was being read"):
        gradtx.restore(tmp_path, {"w": 0}, number=2)
