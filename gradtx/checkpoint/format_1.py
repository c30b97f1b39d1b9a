"""What reading format 1 takes beyond reading format 2."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from gradtx.checkpoint import arrays, location
from gradtx.checkpoint.chunks import Box
from gradtx.checkpoint.manifest import Damage, Entry

# For each path, the manifest's checksum, and the part of it that each block has.
type Sums = dict[str, tuple[int, dict[Box, int]]]


class Unreadable(OSError):
    """Reading failed, and format 1 has no record of its files that would tell why."""


def sums_of(entry: Entry, blocks: dict[Box, np.ndarray]) -> Sums:
    # An int4 array was summed packed or not, depending on where it was.
    if entry.word_sum is None or jax.dtypes.itemsize_bits(entry.value_dtype) < 8:
        return {}
    word = f"uint{8 * min(entry.value_dtype.itemsize, 4)}"
    parts = {box: int(x.reshape(-1).view(word).sum(dtype=np.uint32)) for box, x in blocks.items()}
    return {"/".join(entry.path): (entry.word_sum, parts)}


def compare(processes: list[Sums]) -> None:
    for path, (expected, _) in processes[0].items():
        parts = {box: part for sums in processes for box, part in sums[path][1].items()}
        if sum(parts.values()) % 2**32 != expected:
            raise Damage(f'"{path}" does not match its checksum')


@contextlib.contextmanager
def indexed(folder: epath.Path) -> Iterator[epath.Path]:
    """The arrays with their index, which was never written under a path with brackets."""
    if location.is_bucket(folder) or (folder / "manifest.ocdbt").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in location.children(folder):
            if path.name.startswith("ocdbt.process_"):
                os.symlink(path, os.path.join(temporary, path.name))
        view = location.parse(temporary)
        try:
            arrays.merge(view)
        except ValueError as error:
            raise Unreadable(error) from error
        yield view
