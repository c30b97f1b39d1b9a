"""From the directory that a user names to a path that Orbax takes literally."""

import glob
import os
import pathlib
import re
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from gradtx.base import checks

_Path: Any = type(epath.Path())


class _LocalPath(_Path):
    def glob(self, pattern: str) -> Iterator[epath.Path]:
        # Orbax finds its own files by a glob, in which epath takes `[64,64]` for a pattern too.
        return (self / name for name in glob.glob(pattern, root_dir=self))


def is_bucket(path: epath.Path) -> bool:
    return os.fspath(path).startswith("gs://")


def parse(directory: str | os.PathLike[str]) -> epath.Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(
            f"{checks.caller()}: the first argument is the directory, and must be a string or a "
            f"path, not a {type(directory).__name__}."
        )
    text = os.fspath(directory)
    checks.require(
        not re.match(r"\w{2,}:/(?!/)", text),
        f"{text} looks like a URL whose // a Path has collapsed. Pass it as a string, or pass a "
        "local folder of that name by its absolute path.",
    )
    if text.startswith("gs://"):
        checks.require(
            re.fullmatch(r"gs://[\w.-]+(/[^][*?#]*)?", text),
            f"{text} must be gs://bucket/folder, without [ ] * ? or #, which bucket clients take "
            "for patterns.",
        )
        return epath.Path(text)
    if re.match(r"file://(localhost)?/", text):
        text = urllib.request.url2pathname(re.sub("^file://(localhost)?", "", text))
    checks.require(
        not re.match(r"[\w+.-]+://", text),
        f"{text} is neither a local folder nor a gs:// URL. Mount that storage as a folder.",
    )
    local = str(pathlib.Path(text).expanduser().resolve())
    checks.require(
        not re.search(r"\\|gs:/|[\ud800-\udfff]", pathlib.Path(local).as_posix() + "/"),
        f'{local!r} has a backslash or "gs:/" in it, or is not UTF-8. Orbax would write to another '
        "folder, so use another name.",
    )
    # epath takes /gs/... and /s3/... for buckets, unless the slash is doubled.
    return _LocalPath(local if os.fspath(epath.Path(local)) == local else f"/{local}")


def children(folder: epath.Path) -> list[epath.Path]:
    """What is in `folder` now. An error in listing it is never taken for an empty folder."""
    if is_bucket(folder) and hasattr(folder._backend, "fs"):
        # gcsfs keeps a listing for ever, and does not see what TensorStore or other hosts write.
        folder._backend.fs(folder).invalidate_cache()
    # If TensorFlow is installed, epath lists buckets with it, and passes its errors on as they are.
    tf = getattr(folder._backend, "tf", None)
    missing = (FileNotFoundError, tf.errors.NotFoundError) if tf else FileNotFoundError
    try:
        # A bucket may list a folder's own placeholder.
        return sorted(path for path in folder.iterdir() if path != folder)
    except missing:
        return []


def read_spec(path: epath.Path, name: str, context: ts.Context, *, use_ocdbt: bool) -> Any:
    """Where TensorStore finds `name`, with Orbax's settings for this kind of storage."""
    info = ocp.type_handlers.ParamInfo(name=name, parent_dir=path, ts_context=context)
    return ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=use_ocdbt)


def durable_file(path: epath.Path) -> ts.KvStore:
    """A file, under the key "", whose writes are atomic, flushed, and may be conditional."""
    spec = read_spec(path.parent, path.name, ts.Context(), use_ocdbt=False)
    return ts.KvStore.open(spec["kvstore"]).result()
