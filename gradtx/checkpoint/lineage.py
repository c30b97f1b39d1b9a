"""Whether a save continues the run whose checkpoints are in its directory.

A save removes older checkpoints, which is right only if it descends from them. It does if its step
is later than theirs, or if this program saved or restored one of them and has not gone back since.
"""

import os
import warnings
from typing import NamedTuple

from etils import epath

from gradtx.base import checks
from gradtx.checkpoint import folders
from gradtx.checkpoint.folders import Folder


class _Visit(NamedTuple):
    """The checkpoint that this program saved or restored last in a directory."""

    folder: Folder
    is_restored: bool = False
    is_partial: bool = False


_visits: dict[epath.Path, _Visit] = {}
# For each checkpoint that this program went on from, the number of the save that followed.
_continued_by: dict[Folder, int] = {}


def note_restore(folder: Folder, *, is_partial: bool) -> None:
    _visits[folder.path.parent] = _Visit(folder, is_restored=True, is_partial=is_partial)


def note_save(folder: Folder) -> None:
    last = _visits.get(folder.path.parent)
    if last and last.is_restored and not last.is_partial:
        _continued_by[last.folder] = folder.number
    # A directory that was emptied uses its names again.
    _continued_by.pop(folder, None)
    _visits[folder.path.parent] = _Visit(folder)


def continues_latest(directory: epath.Path, step: int | None) -> bool:
    """Whether a save is known to continue the run, if there is one. It raises if it starts over."""
    latest, last = folders.latest(directory), _visits.get(directory)
    if latest is None:
        return True
    origin = last.folder if last and (last.is_restored or last.folder == latest) else None
    if step is None or latest.step is None:
        return origin is not None
    checks.require(
        step > latest.step or (origin and (origin.step or 0) <= step),
        f"{directory} already has a checkpoint of step {latest.step}, but this run is at step "
        f"{step} without having restored one from that step or before. Saving would remove the "
        "other run's checkpoints. Call gradtx.restore first, or give this run another directory.",
    )
    return True


def keep_all(directory: epath.Path) -> None:
    """Spare the checkpoints of what may be another run."""
    if kept := [f.path.name for f in folders.finished(directory) if folders.keep_for_good(f.path)]:
        warnings.warn(
            f"save: this program did not restore from {directory}, so {', '.join(kept)} may be "
            "another run's, and will never be removed. Restore first, or pass step= to each save.",
            skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)) + os.sep,),
        )


def oldest_first(directory: epath.Path) -> list[Folder]:
    """The finished checkpoints, in the order in which to remove them. The latest is always last.

    One that the run restored counts as the last before the run's next save. So it outlives the
    later ones that the run passed over, which may be damaged.
    """

    def place(folder: Folder) -> float:
        if folder in _continued_by and not folders.is_kept(folder.path):
            return _continued_by[folder] - 0.5
        return folder.number

    found = folders.finished(directory)
    return sorted(found[:-1], key=place) + found[-1:]
