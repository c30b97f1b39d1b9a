"""The checkpoints in a run's directory: naming, finding and removing them."""

import os
import re
from typing import NamedTuple

import orbax.checkpoint as ocp
from etils import epath

from gradtx.base import checks
from gradtx.checkpoint.location import children, is_bucket

ARRAYS = "arrays"
MANIFEST = "manifest/metadata"
KEEP = "keep"

_NAME = re.compile(r"gradtx_(\d+)(?:_step_(\d+))?")
_UNFINISHED = ocp.path.atomicity_types.TMP_DIR_SUFFIX
_COMMITTED = ocp.path.atomicity_types.COMMIT_SUCCESS_FILE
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


def _is_finished(path: epath.Path) -> bool:
    """Orbax commits by a rename on a disk, and by a last file in a bucket."""
    return not is_bucket(path) or any(file.name == _COMMITTED for file in children(path))


def finished(directory: epath.Path) -> list[Folder]:
    return [folder for folder in _named(directory) if _is_finished(folder.path)]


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
        "what wrote it, and continue with gradtx.save. To start afresh, use another directory.",
    )
    return []


def remove(path: epath.Path) -> None:
    """Make a checkpoint unfinished first, so that a kill never leaves half of one to be found."""
    if is_bucket(path):
        (path / _COMMITTED).unlink(missing_ok=True)
        (path / MANIFEST).unlink(missing_ok=True)
    elif os.path.islink(path):  # another run's checkpoint, from which this one branched
        return path.unlink()
    elif path.exists() and not path.name.endswith(_UNFINISHED):
        path = path.rename(path.parent / (path.name + _UNFINISHED))
    if children(path) or path.exists():
        path.rmtree()


def remove_leftovers(directory: epath.Path) -> None:
    """What killed saves left. A bucket's folder that has a manifest may be somebody's upload."""
    for path in children(directory):
        if is_bucket(path):
            if _NAME.fullmatch(path.name) and not (
                _is_finished(path) or (path / MANIFEST).exists()
            ):
                remove(path)
        elif path.name.endswith(_UNFINISHED) and _NAME.fullmatch(path.stem):
            remove(path)


def remove_older(directory: epath.Path, keep: int) -> None:
    for folder in finished(directory)[:-keep]:
        if all(file.name != KEEP for file in children(folder.path)):
            remove(folder.path)
