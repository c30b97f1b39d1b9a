"""The checkpoints in a run's directory: naming, finding and removing them.

A folder is written under its final name, and becomes a checkpoint when its last files appear. No
folder is ever renamed: a bucket cannot do that, and one that is mounted moves the files one by one.
"""

import os
import re
from typing import NamedTuple

from etils import epath

from gradtx.base import checks
from gradtx.checkpoint.location import children, durable_file, is_bucket

ARRAYS = "arrays"
MANIFEST = "manifest/metadata"
KEEP = "keep"

_NAME = re.compile(r"gradtx_(\d+)(?:_step_(\d+))?")
# Orbax's names. Saves by gradtx 0.3 that were killed left folders with the suffix.
_COMMITTED = "commit_success.txt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_SIGNS_OF_ORBAX = ("_CHECKPOINT_METADATA", "_METADATA", "default", "checkpoint")


class Folder(NamedTuple):
    number: int
    step: int | None
    path: epath.Path


def name(number: int, step: int | None) -> str:
    # Numbered by save and not by step alone, so that no save ever replaces a good checkpoint.
    return f"gradtx_{number}" + ("" if step is None else f"_step_{step}")


def _named(directory: epath.Path) -> list[Folder]:
    matches = ((_NAME.fullmatch(path.name), path) for path in children(directory))
    found = (Folder(int(m[1]), int(m[2]) if m[2] else None, path) for m, path in matches if m)
    return sorted(found, key=lambda folder: folder.number)


def _has(folder: epath.Path, file: str) -> bool:
    # Unlike `exists`, a listing does not take a failure of the storage for a missing file.
    return folder / file in children((folder / file).parent)


def _is_finished(path: epath.Path) -> bool:
    """On a disk either file will do, so that the loss of one is never taken for a killed save."""
    if is_bucket(path):
        return _has(path, _COMMITTED)
    return os.path.islink(path) or _has(path, _COMMITTED) or _has(path, MANIFEST)


def commit(path: epath.Path) -> None:
    """The last step of a save, after its manifest."""
    durable_file(path / _COMMITTED).write("", "This checkpoint is complete.\n").result()


def is_kept(path: epath.Path) -> bool:
    return _has(path, KEEP)


def keep_for_good(path: epath.Path) -> bool:
    """Spare a checkpoint from removal. Returns False if it was in no danger."""
    if os.path.islink(path) or is_kept(path):
        return False
    durable_file(path / KEEP).write("", "Kept for good.\n").result()
    return True


def finished(directory: epath.Path) -> list[Folder]:
    return [folder for folder in _named(directory) if _is_finished(folder.path)]


def latest(directory: epath.Path) -> Folder | None:
    """The last of `finished`, without a look into all the others."""
    return next((f for f in reversed(_named(directory)) if _is_finished(f.path)), None)


def next_number(directory: epath.Path) -> int:
    return max((folder.number for folder in _named(directory)), default=0) + 1


def restorable(directory: epath.Path) -> list[Folder]:
    """The finished checkpoints. There are none only if it is right to start afresh."""
    if found := finished(directory):
        return found
    inside = children(directory)
    names = {path.name for path in inside}
    if (own := _NAME.fullmatch(directory.name)) and ARRAYS in names:
        raise ValueError(
            f"{checks.caller()}: {directory} is one checkpoint. Pass the directory above it, with "
            f"number={own[1]}."
        )
    steps = [p for p in inside if p.name[-1].isdigit() and not _NAME.fullmatch(p.name)]
    checks.require(
        not names & set(_SIGNS_OF_ORBAX[:2])
        and not any(re.fullmatch(r"checkpoint_\d+", path.name) for path in steps)
        and not any((path / sign).exists() for path in steps for sign in _SIGNS_OF_ORBAX),
        f"{directory} holds a run that Orbax or Flax saved, or a renamed checkpoint. Read it with "
        "the library that wrote it, and then call gradtx.save. To start afresh, use another "
        "directory.",
    )
    return []


def remove(path: epath.Path) -> None:
    """Make a checkpoint unfinished first, so that a kill never leaves half of one to be found."""
    if os.path.islink(path):  # another run's checkpoint, from which this one branched
        return path.unlink()
    (path / _COMMITTED).unlink(missing_ok=True)
    (path / MANIFEST).unlink(missing_ok=True)
    if children(path) or path.exists():
        path.rmtree()


def remove_leftovers(directory: epath.Path) -> None:
    """What killed saves left. A bucket's folder that has a manifest may be somebody's upload."""
    for path in children(directory):
        if _NAME.fullmatch(path.name):
            if not (_is_finished(path) or _has(path, MANIFEST)):
                remove(path)
        elif _NAME.fullmatch(path.name.removesuffix(_TEMPORARY)):
            remove(path)


def remove_unless_kept(folders: list[Folder]) -> None:
    for folder in folders:
        if not is_kept(folder.path):
            remove(folder.path)
