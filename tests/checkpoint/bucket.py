"""Checkpoints under gs://, in a stand-in on the local disk. test_locations.py starts this.

It has a process to itself, so that no thread outlives the stand-in and reaches for a real bucket.
"""

import importlib.machinery
import os
import sys
import types
from pathlib import Path

import fsspec
import numpy as np
import pytest
from etils import epath
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils

import gradtx
from gradtx.checkpoint import manifest


class Bucket(DirFileSystem):
    """As in a bucket, writing a file needs no folder, and nothing can be renamed."""

    def __init__(self, **options):
        super().__init__(sys.argv[1], LocalFileSystem(auto_mkdir=True))

    def _join(self, path):
        return super()._join(path.removeprefix("gs://") if isinstance(path, str) else path)

    def mkdir(self, *args, **kwargs):
        pass

    makedirs = mkdir

    def mv(self, *args, **kwargs):
        raise AssertionError("a bucket cannot rename")


def refuse_the_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments


def tensorflow():
    """What epath uses of TensorFlow, if it finds that installed. Its errors are no OSErrors."""
    bucket, module = Bucket(), types.ModuleType("tensorflow")

    class NotFoundError(Exception):
        pass

    def raising(function):
        def call(path, *args):
            try:
                return function(os.fspath(path), *args)
            except FileNotFoundError as error:
                raise NotFoundError(error) from None

        return call

    def listdir(path):
        return [os.path.basename(name) for name in bucket.ls(path, detail=False)]

    calls = {
        "GFile": bucket.open,
        "exists": bucket.exists,
        "isdir": bucket.isdir,
        "listdir": listdir,
        "glob": lambda pattern: [f"gs://{name}" for name in bucket.glob(pattern)],
        "makedirs": bucket.makedirs,
        "remove": bucket.rm,
        "rmtree": lambda path: bucket.rm(path, recursive=True),
    }
    module.__spec__ = importlib.machinery.ModuleSpec("tensorflow", None)
    module.errors = types.SimpleNamespace(
        NotFoundError=NotFoundError, FailedPreconditionError=type("Other", (Exception,), {})
    )
    gfile = types.SimpleNamespace(**{name: raising(call) for name, call in calls.items()})
    module.io = types.SimpleNamespace(gfile=gfile)
    return module


def install(has_tensorflow):
    sys.addaudithook(refuse_the_network)
    sys.modules["tensorflow"] = tensorflow() if has_tensorflow else None
    sys.modules["google.cloud"] = sys.modules["gcsfs"] = None
    fsspec.register_implementation("gcs", Bucket, clobber=True)
    # Setting these fails if Orbax has renamed them.
    patch = pytest.MonkeyPatch()
    patch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    patch.setattr(
        gcs_utils,
        "get_kvstore_for_gcs",
        lambda url: {"driver": "file", "path": os.path.join(sys.argv[1], str(url)[len("gs://") :])},
    )


def main():
    url, folder = "gs://stand-in/run", Path(sys.argv[1], "stand-in", "run")
    like = {"w": np.zeros(3), "place": ""}
    assert gradtx.restore(url, like, missing_ok=True) is like
    for step in range(1, 5):
        state = {"w": np.full(3, float(step)), "place": f"at {step}"}
        gradtx.save(epath.Path(url), state, step=step, keep=1, keep_every=2, background=True)
    assert [each.step for each in gradtx.list_checkpoints(url + "/")] == [2, 4]
    assert gradtx.restore(url, like, step=2)["w"].tolist() == [2, 2, 2]

    # A kill leaves a folder under its final name, without the file that commits it.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(manifest, "write", lambda *args: sys.exit())
        gradtx.save(url, like, step=5)
    assert (folder / "gradtx_5_step_5").exists()
    assert gradtx.restore(url, like)["place"] == "at 4"
    gradtx.save(url, like, step=5, keep=1)
    names = [".writer", "gradtx_2_step_2", "gradtx_4_step_4", "gradtx_6_step_5"]
    assert sorted(os.listdir(folder)) == names
    # A download of the bucket opens as a local folder.
    assert gradtx.restore(folder, like, step=4)["place"] == "at 4"


if __name__ == "__main__":
    install(has_tensorflow=sys.argv[2] == "tensorflow")
    main()
