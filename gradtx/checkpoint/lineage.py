"""Whether a save continues the run whose checkpoints are in its directory.

A save removes older checkpoints, which is right only if it descends from them. It does if its step
is later than theirs, or if this program saved or restored one of them and has not gone back since.
"""

import dataclasses
import warnings

from etils import epath

from gradtx.base import checks
from gradtx.checkpoint import folders
from gradtx.checkpoint.folders import Folder


@dataclasses.dataclass
class _Visit:
    """What this program has done in one directory."""

    # The checkpoint that it saved or restored last.
    last: Folder | None = None
    has_restored_last: bool = False
    # For each checkpoint that the run went on from, the number of the save that followed.
    continued_by: dict[int, int] = dataclasses.field(default_factory=dict)


_visits: dict[epath.Path, _Visit] = {}


def _visit(directory: epath.Path) -> _Visit:
    return _visits.setdefault(directory, _Visit())


def note_restore(folder: Folder) -> None:
    visit = _visit(folder.path.parent)
    visit.last, visit.has_restored_last = folder, True


def note_save(folder: Folder) -> None:
    visit = _visit(folder.path.parent)
    if visit.last and visit.has_restored_last:
        visit.continued_by[visit.last.number] = folder.number
    visit.last, visit.has_restored_last = folder, False


def protect_other_runs(directory: epath.Path, step: int | None) -> None:
    """Refuse a save that starts over. Where no steps show that, keep what it may replace."""
    found, visit = folders.finished(directory), _visit(directory)
    if not found:
        return
    latest = found[-1]
    origin = visit.last if visit.has_restored_last or visit.last == latest else None
    if step is not None and latest.step is not None:
        checks.require(
            step > latest.step or (origin and (origin.step or 0) <= step),
            f"{directory} has a checkpoint of step {latest.step}, and this run is at step {step} "
            "without having restored one from that step or before. Saving would remove the other "
            "run's checkpoints. Call gradtx.restore first, or give this run another directory.",
        )
    elif origin is None and (kept := [f.path.name for f in found if folders.keep_for_good(f.path)]):
        warnings.warn(
            f"save: this program did not restore from {directory}, so {', '.join(kept)} may be "
            "another run's, and will never be removed. Restore first, or pass step= to each save.",
            stacklevel=2,
        )


def oldest_first(directory: epath.Path) -> list[Folder]:
    """The finished checkpoints, in the order in which to remove them.

    One that the run restored counts as the last before the run's next save. So it outlives the
    later ones that the run passed over, which may be damaged.
    """
    continued_by = _visit(directory).continued_by

    def place(folder: Folder) -> float:
        if folder.number in continued_by and not folders.is_kept(folder.path):
            return continued_by[folder.number] - 0.5
        return folder.number

    return sorted(folders.finished(directory), key=place)
