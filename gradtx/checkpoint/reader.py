"""One restore: choosing a checkpoint, matching it with the target, and reading it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from gradtx.base import PyTree, checks
from gradtx.base.extras import is_instance
from gradtx.checkpoint import arrays, files, folders, format_1, leaves, lineage, location, manifest
from gradtx.checkpoint.agreement import on_all
from gradtx.checkpoint.chunks import Shape
from gradtx.checkpoint.folders import Folder
from gradtx.checkpoint.leaves import TEXT, Target
from gradtx.checkpoint.manifest import Damage, Entry, Manifest
from gradtx.engine.declarations import declaration_of, find_states, instances
from gradtx.train.state import TrainState
from gradtx.tree import FlatTree, Keys
from gradtx.tree.paths import is_box

_OTHER_TARGET = (
    "Restore into the model and optimizer that saved it. You can then cast the arrays, or move to "
    "another optimizer with gradtx.adopt_state."
)


def restore(
    directory: str | os.PathLike[str],
    target: PyTree,
    *,
    number: int | None,
    step: int | None,
    partial: bool,
    missing_ok: bool,
) -> PyTree:
    _refuse_shared_variables(target)
    found: list[Folder] = []
    values: dict[Keys, Any] = {}

    def look() -> list[tuple[int, int | None]]:
        found.extend(folders.restorable(location.parse(directory)))
        return [folder[:2] for folder in found]

    # Only what all see, since a run that is still going may add one between two listings.
    seen = on_all(look)
    common = [folder for folder in found if all(folder[:2] in each for each in seen)]
    checks.require(
        common or not any(seen),
        f"the processes see different checkpoints in {directory}. All must read one shared folder.",
    )
    if not common and missing_ok:
        return target
    chosen = _choose(directory, common, number, step)
    earlier = [folder.number for folder in common if folder.number < chosen.number]
    way_out = f"Pass number={earlier[-1]} for the one before." if earlier else "Use a backup."
    tree = FlatTree(target)

    def read() -> format_1.Sums:
        with _advising(chosen.path, way_out):
            return _read(chosen.path, tree, partial, values)

    try:
        sums = on_all(read)
    except FileNotFoundError:
        is_gone = any(on_all(lambda: _is_gone(chosen.path)))
        if not is_gone or number is not None or step is not None:
            raise
        return restore(directory, target, number=None, step=None, partial=partial, missing_ok=False)
    with _advising(chosen.path, way_out):
        format_1.compare(sums)
    lineage.note_restore(chosen, is_partial=partial)
    return tree.replace(values)


def _refuse_shared_variables(target: PyTree) -> None:
    nodes = jax.tree.leaves(target, is_leaf=is_box)
    variables = [id(node) for node in nodes if is_instance(node, "flax.nnx", "Variable")]
    checks.require(
        len(set(variables)) == len(variables),
        "the target holds one NNX variable twice, and the result would untie them. Save and "
        "restore nnx.state(model), and apply it with nnx.update.",
    )


def _is_gone(folder: epath.Path) -> bool:
    return folder.name not in {each.path.name for each in folders.finished(folder.parent)}


@contextlib.contextmanager
def _advising(folder: epath.Path, way_out: str) -> Iterator[None]:
    try:
        yield
    except (Damage, format_1.Unreadable) as error:
        if _is_gone(folder):
            raise FileNotFoundError(
                f"restore: the run that writes {folder} removed it while it was being read. "
                "Restore the latest checkpoint, or give that run a larger keep."
            ) from error
        raise OSError(
            f"restore: {folder} is damaged or truncated. {way_out} Cause: {error}."
            if isinstance(error, Damage)
            else f"restore: {folder} cannot be read: {error}. Try again first. If the storage is "
            f"sound, the checkpoint is damaged or truncated. {way_out}"
        ) from error


def _choose(directory: Any, found: list[Folder], number: int | None, step: int | None) -> Folder:
    if not found:
        raise FileNotFoundError(
            f"restore: there is no checkpoint in {location.parse(directory)}. Pass the directory "
            "that was given to save, or missing_ok=True to start afresh."
        )
    fitting = [f for f in found if number in (None, f.number) and (step is None or f.step == step)]
    if not fitting:
        raise FileNotFoundError(
            f"restore: {directory} has the checkpoints {[f.number for f in found]}, and no number "
            f"{number}."
            if step is None
            else f"restore: {directory} has checkpoints of the steps "
            f"{[f.step for f in found if f.step is not None]}, and none of step {step}. A "
            "checkpoint has a step if save was given one."
        )
    return fitting[-1]


def _read(
    folder: epath.Path, tree: FlatTree, partial: bool, values: dict[Keys, Any]
) -> format_1.Sums:
    """Fill `values`. The checksums of format 1 are left for all processes to compare."""
    targets = {keys: Target(leaf) for keys, leaf in leaves.leaves_of(tree).items()}
    contents = manifest.read(folder)
    dispensable = None if partial else _dispensable_masters(tree)
    entries = _match(folder, contents, targets, dispensable, _upgrades(tree, contents))
    wanted = [(entry, targets[entry.path].boxes(entry.shape)) for entry in entries]
    sums: format_1.Sums = {}
    is_old, stored = contents.version == 1, folder / folders.ARRAYS
    with format_1.indexed(stored) if is_old else contextlib.nullcontext(stored) as stored:
        reading = arrays.Reader(stored).read(wanted)
        for entry in entries:
            try:
                blocks = next(reading)
            except (IndexError, ValueError) as error:
                if is_old:
                    files.open_all(stored)
                    raise format_1.Unreadable(error) from error
                files.check(stored, contents.files)
                raise
            sums |= format_1.sums_of(entry, blocks)
            target = targets[entry.path]
            values[entry.path] = target.rebuild(entry.dtype, entry.shape, entry.weak, blocks)
    return sums


def _dispensable_masters(target: FlatTree) -> set[Keys]:
    """Frozen parameters once had master weights, which only repeat their values."""
    return {
        (*place, "master", *keys)
        for place, state in instances(target.tree, TrainState).items()
        for keys in FlatTree(state.params).arrays()
    }


def _upgrades(target: FlatTree, contents: Manifest) -> str:
    """The advice of the target's states in whose place the checkpoint has something else."""
    advice = set()
    for place, state in find_states(target.tree, declaration_of):
        if upgrade := declaration_of(state).upgrade:  # type: ignore[union-attr]
            paths = (entry.path for entry in contents.entries)
            fields = {path[len(place)] for path in paths if path[:-1][: len(place)] == place}
            advice |= {upgrade} if fields - set(state._fields) else set()
    return " ".join(sorted(advice))


def _match(
    folder: epath.Path,
    contents: Manifest,
    targets: dict[Keys, Target],
    dispensable: set[Keys] | None,
    advice: str,
) -> list[Entry]:
    """Each target's entry, once it is certain that nothing is lost unasked, or made up."""
    stored: dict[Keys, list[Entry]] = {}
    for entry in contents.entries:
        stored.setdefault(entry.path, []).append(entry)
    entries, problems = [], []
    if dispensable is not None:
        extra = (keys for keys in stored if keys not in targets and keys not in dispensable)
        problems += [f'"{"/".join(keys)}" is not in the target' for keys in extra]
    extras = len(problems)
    for keys, target in targets.items():
        path, versions = "/".join(keys), stored.get(keys)
        if versions is None:
            problems.append(f'"{path}" is not in the checkpoint')
            continue
        checks.require(
            len(versions) == 1 or (len(versions) == jax.process_count() and not target.is_global),
            f'"{path}" in {folder} had its own value on each of {len(versions)} processes. Leave '
            f"it out of the target and pass partial=True. To read it, use {len(versions)} "
            "processes and a NumPy or Python value as its target.",
        )
        entries.append(entry := versions[jax.process_index() % len(versions)])
        if not target.takes(entry.dtype, entry.shape, entry.weak):
            problems.append(
                f'"{path}" is stored as {_type(entry.dtype, entry.shape)} but the target has '
                f"{_type(target.dtype, target.shape)}"
            )
    fix = _OTHER_TARGET if len(problems) > extras else "To leave those out, pass partial=True."
    shown = 1 if advice else 3
    others = f", and {len(problems) - shown} more" if len(problems) > shown else ""
    checks.require(
        not problems,
        f"{folder} does not match the target: {'; '.join(problems[:shown])}{others}. "
        f"{advice or fix}",
    )
    return entries


def _type(dtype: str, shape: Shape) -> str:
    return dtype if dtype in TEXT else f"{dtype}{list(shape)}"
