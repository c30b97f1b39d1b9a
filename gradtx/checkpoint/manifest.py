"""What a checkpoint says of its own contents, in either format."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts
from etils import epath

from gradtx.base import checks
from gradtx.checkpoint.chunks import Shape
from gradtx.checkpoint.folders import MANIFEST
from gradtx.checkpoint.leaves import TEXT
from gradtx.checkpoint.location import durable_file
from gradtx.tree import Keys

FORMAT_VERSION = 2


class Damage(OSError):
    """A checkpoint's files are certainly not those that were written."""


class Entry(NamedTuple):
    """One stored array. Format 1 has no `chunk` and `crc32`, and format 2 no `word_sum`."""

    path: Keys
    name: Keys
    shape: Shape
    dtype: str
    chunk: Shape = ()
    process: int | None = None
    crc32: str = ""
    word_sum: int | None = None
    weak: bool | None = None  # a Python number, or an array that promotes like one

    @property
    def value_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.dtype in TEXT else self.dtype)

    @property
    def stored_dtype(self) -> np.dtype:
        """A dtype that TensorStore lacks is stored as its bits."""
        dtype = self.value_dtype
        return dtype if hasattr(ts, dtype.name) else np.dtype(f"uint{8 * dtype.itemsize}")


class Manifest(NamedTuple):
    """`files` has each file's size and, for the small ones that index the rest, its CRC-32."""

    entries: list[Entry]
    files: dict[str, list[Any]]
    processes: int
    version: int = FORMAT_VERSION


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write(folder: epath.Path, manifest: Manifest, step: int | None) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "processes": manifest.processes,
        "leaves": [
            {k: v for k, v in entry._asdict().items() if v is not None}
            for entry in manifest.entries
        ],
        "files": manifest.files,
    }
    text = json.dumps(content | {"sha256": _digest(content)})
    durable_file(folder / MANIFEST).write("", text).result()


def read(folder: epath.Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content["format_version"]
        is_known = version <= FORMAT_VERSION
        manifest = (_format_1 if version == 1 else _format_2)(content) if is_known else None
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise Damage("its manifest is missing or cannot be parsed") from error
    if manifest is None:
        raise ValueError(
            f"{checks.caller()}: {folder} has format version {version}, and this gradtx reads up "
            f"to {FORMAT_VERSION}. Upgrade gradtx."
        )
    return manifest


def _entry(fields: dict[str, Any]) -> Entry:
    lists: dict[str, Any] = {k: tuple(v) for k, v in fields.items() if isinstance(v, list)}
    return Entry(**(fields | lists))


def _format_2(content: dict[str, Any]) -> Manifest:
    if content.pop("sha256") != _digest(content):
        raise Damage("its manifest does not match its checksum")
    return Manifest(list(map(_entry, content["leaves"])), content["files"], content["processes"])


def _format_1(content: dict[str, Any]) -> Manifest:
    sums = content["checksums"]
    entries = [
        _entry(leaf | {"name": [str(i)], "word_sum": sums[str(i)] if all(leaf["shape"]) else 0})
        for i, leaf in enumerate(content["leaves"])
    ]
    return Manifest(entries, {}, 1, version=1)
