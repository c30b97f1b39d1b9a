"""A record of a checkpoint's files, which tells damage from a failure to reach the storage.

TensorStore raises a ValueError for both.
"""

import os
import zlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from gradtx.checkpoint.location import children
from gradtx.checkpoint.manifest import Damage


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    for child in children(path):
        yield from _walk(child) if child.is_dir() else (child,)


def _describe(file: epath.Path, *, with_crc: bool) -> list[Any]:
    with file.open("rb") as stream:
        if with_crc:
            content: Any = stream.read()
            return [len(content), f"{zlib.crc32(content):08x}"]
        stream.seek(0, os.SEEK_END)
        return [stream.tell()]


def data_files(arrays: epath.Path, process: int) -> dict[str, list[Any]]:
    """The size of each file that `process` wrote. Their contents have checksums by the chunk."""
    files = _walk(arrays / f"ocdbt.process_{process}" / "d")
    return {file.relative_to(arrays).as_posix(): _describe(file, with_crc=False) for file in files}


def index_files(arrays: epath.Path) -> dict[str, list[Any]]:
    """The size and checksum of each file that the merge wrote."""
    files = [arrays / "manifest.ocdbt", *_walk(arrays / "d")]
    return {file.relative_to(arrays).as_posix(): _describe(file, with_crc=True) for file in files}


def check(arrays: epath.Path, record: dict[str, list[Any]]) -> None:
    """Raise `Damage` if a file is gone or changed. Other errors, as of permission, pass."""
    for name, written in record.items():
        try:
            found = _describe(arrays / name, with_crc=len(written) > 1)
        except FileNotFoundError:
            raise Damage(f"the file {name} is missing") from None
        if found != written:
            raise Damage(f"the file {name} has changed")


def open_all(arrays: epath.Path) -> None:
    """For format 1, which has no record: at least raise any error of permission."""
    for file in _walk(arrays):
        _describe(file, with_crc=False)
