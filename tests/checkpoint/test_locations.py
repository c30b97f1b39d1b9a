"""Every name of a directory works, or is refused before anything is written."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import gradtx
from gradtx.checkpoint import location
from tests.processes import launch


@pytest.mark.parametrize(
    "name",
    [
        "layers=[64,64]/run",
        "a*b?/{c}",
        "lr=1e-3, 50% #2/é",
        "x|y:z/a%20b",
        "12:30/.run",
        "a/run:/~",
    ],
)
def test_any_local_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in range(3):
        gradtx.save(Path(name), {"w": jnp.full(2000, value)})
    assert (gradtx.restore(name, {"w": jnp.full(2000, 0)}, number=2)["w"] == 1).all()
    assert sorted(os.listdir(name)) == [".writer", "gradtx_2", "gradtx_3"]


def test_one_folder_under_several_names(tmp_path, monkeypatch):
    folder = tmp_path / "a run"
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(folder)
    names = [folder, folder.as_uri(), "~/a run", f"{folder}/", tmp_path / "link"]
    assert [gradtx.save(name, {"w": 1}) for name in names] == [1, 2, 3, 4, 5]


def test_a_local_folder_called_gs_is_no_bucket():
    assert not location.is_bucket(location.parse("/gs/run") / "gradtx_1")


@pytest.mark.parametrize(
    ("directory", "cause"),
    [
        (Path("gs://bucket/run"), "looks like a URL whose // a Path has collapsed"),
        ("gs://bucket/layers=[64,64]", "must be gs://bucket/folder"),
        ("runs\\one", "has a backslash"),
        ("s3://bucket/run", "neither a local folder nor a gs:// URL"),
        ("unknown+scheme://run", "neither a local folder nor a gs:// URL"),
    ],
    ids=str,
)
def test_other_locations_are_refused(directory, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"^save: .*{cause}"):
        gradtx.save(directory, {"w": 1})
    with pytest.raises(ValueError, match=f"^restore: .*{cause}"):
        gradtx.restore(directory, {"w": 1}, missing_ok=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("client", ["fsspec", "tensorflow"])
def test_a_bucket(client, tmp_path):
    launch("tests.checkpoint.bucket", [tmp_path, client])


def test_a_plain_orbax_run_does_not_start_afresh(tmp_path):
    state = {"w": np.ones(2)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(100, args=ocp.args.StandardSave(state))
    for directory in (tmp_path, tmp_path / "100", tmp_path / "100" / "default"):
        with pytest.raises(ValueError, match="holds a run that Orbax or Flax saved"):
            gradtx.restore(directory, state, missing_ok=True)
    gradtx.save(tmp_path, {"w": np.zeros(2)}, keep=1)
    assert gradtx.restore(tmp_path, state)["w"][0] == 0 and (tmp_path / "100").exists()
