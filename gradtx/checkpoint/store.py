"""Saving and restoring any tree of arrays. docs/checkpoints.md describes the format."""

import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_key
from gradtx.base.extras import import_extra
from gradtx.engine.state import instances
from gradtx.train.parameters import refuse_objects
from gradtx.train.state import TrainState
from gradtx.tree import FlatTree, Keys

FORMAT_VERSION = 1
_PREFIX = "gradtx"


def _orbax() -> Any:
    return import_extra("orbax.checkpoint", "checkpoint")


def _location(directory: str | os.PathLike[str]) -> str:
    """Orbax wants an absolute path, or a URL such as gs://bucket/run."""
    text = os.fspath(directory)
    checks.require(
        not re.match(r"\w{2,}:/(?!/)", text),
        f"{text} looks like a URL whose // a Path has collapsed. Pass it as a string.",
    )
    return text if "://" in text else str(Path(text).expanduser().resolve())


def _arrays_of(tree: FlatTree) -> dict[Keys, Any]:
    refuse_objects(checks.caller(), tree.tree)
    return tree.arrays()


def _raw(leaf: Any) -> Any:
    """The numbers to store: Orbax takes neither typed keys nor Python scalars as arrays."""
    if is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else np.asarray(leaf)


def _is_placed(leaf: Any) -> bool:
    """Whether `leaf` is tied to devices, all of which Orbax can read or write together."""
    if isinstance(leaf, jax.Array):
        return leaf.committed and (jax.process_count() == 1 or not leaf.is_fully_addressable)
    return getattr(leaf, "sharding", None) is not None


def _sum_of_words(array: Any) -> Any:
    """A checksum that does not depend on how the array is split. Orbax keeps none of its own."""
    words = array.reshape(array.shape or 1).view(f"uint{8 * min(array.dtype.itemsize, 4)}")
    return words.sum(dtype=np.uint32)


def _checksums(arrays: dict[str, Any]) -> dict[str, int]:
    on_devices = jax.jit(_sum_of_words)
    # Each is fetched before the next starts: a long queue of sums over CPU devices can deadlock.
    return {
        name: int(
            on_devices(x) if isinstance(x, jax.Array) else _sum_of_words(np.ascontiguousarray(x))
        )
        for name, x in arrays.items()
    }


@checks.checked
def save(directory: str | os.PathLike[str], state: PyTree, *, keep: checks.Count | None = 2) -> int:
    """Add a checkpoint to `directory`, and return its number.

    The checkpoint appears whole or not at all, and older ones are removed only after that. With
    several processes, all must call this, with a directory that they share.

    Args:
        directory: Where a run's checkpoints go. It is made if need be.
        state: Any tree of arrays, sharded or not.
        keep: How many checkpoints to keep, or None for all.

    Examples:
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     number = gradtx.save(directory, {"w": jnp.ones(2)})
        ...     gradtx.restore(directory, {"w": jnp.zeros(2)})["w"].tolist()
        [1.0, 1.0]
    """
    ocp = _orbax()
    # Orbax finds its own files by a glob, which would match none and leave the arrays out.
    checks.require(
        not re.search(r"\[.+\]", _location(directory)),
        f"Orbax cannot write a checkpoint under {_location(directory)}, which has brackets in its "
        "path. Use a directory without them.",
    )
    leaves = {keys: _raw(leaf) for keys, leaf in _arrays_of(FlatTree(state)).items()}
    stored = {
        str(position): leaf if _is_placed(leaf) else np.asarray(leaf)
        for position, leaf in enumerate(leaves.values())
        if leaf.size
    }
    checks.require(stored, "state has no arrays. Call save(directory, state).")
    manifest = {
        "format_version": FORMAT_VERSION,
        "leaves": [
            {"path": keys, "shape": leaf.shape, "dtype": leaf.dtype.name}
            for keys, leaf in leaves.items()
        ],
        "checksums": _checksums(stored),
    }
    options = ocp.CheckpointManagerOptions(
        step_prefix=_PREFIX, max_to_keep=keep, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(_location(directory), options=options) as manager:
        # Numbered by save and not by step, so that no save ever replaces a good checkpoint.
        number = (manager.latest_step() or 0) + 1
        items = {"arrays": ocp.args.PyTreeSave(stored), "manifest": ocp.args.JsonSave(manifest)}
        manager.save(number, args=ocp.args.Composite(**items))
    return number


@checks.checked
def restore(
    directory: str | os.PathLike[str],
    target: PyTree,
    *,
    number: checks.Count | None = None,
    missing_ok: bool = False,
) -> PyTree:
    """Read the latest checkpoint into the structure and shardings of `target`.

    The devices, processes and `shard` setting may differ from those that saved it.

    Args:
        directory: As given to `save`.
        target: A tree like the saved one, such as `dp.init(params)`. Its values are not used.
        number: An earlier checkpoint to read instead.
        missing_ok: Whether to return `target` if there is no checkpoint yet.

    Examples:
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     gradtx.restore(directory, {"step": 0}, missing_ok=True)
        {'step': 0}
    """
    ocp = _orbax()
    location = _location(directory)
    folders = _checkpoints_in(location)
    if not folders and (own := re.fullmatch(rf"(.*)[/\\]{_PREFIX}_(\d+)/?", location)):
        checks.require(
            int(own[2]) not in _checkpoints_in(own[1]),
            f"{location} is one checkpoint. Pass the directory above it, with number={own[2]}.",
        )
    if not folders and missing_ok:
        return target
    number = max(folders, default=None) if number is None else number
    if number not in folders:
        raise FileNotFoundError(
            f"restore: {location} has the checkpoints {sorted(folders)}, and no number {number}."
            if folders
            else f"restore: there is no checkpoint in {location}. Pass the directory that was "
            "given to save, or missing_ok=True to start afresh."
        )
    folder = folders[number]
    earlier = max((other for other in folders if other < number), default=None)
    way_out = f"Pass number={earlier} for the one before." if earlier else "Use a backup."
    damaged = OSError(f"restore: {folder} is damaged or truncated. {way_out}")

    def read(item: str, handler: Any, args: Any) -> Any:
        try:
            with ocp.Checkpointer(handler) as checkpointer:
                return checkpointer.restore(folder / item, args=args)
        except Exception as error:  # Orbax and TensorStore raise many kinds, some bare
            raise damaged from error

    tree = FlatTree(target)
    wanted = _arrays_of(tree)
    manifest = read("manifest", ocp.JsonCheckpointHandler(), ocp.args.JsonRestore())
    names = _match(str(folder), manifest, wanted, _dispensable_masters(tree))
    requests = {names[keys]: _request(_raw(leaf)) for keys, leaf in wanted.items() if np.size(leaf)}
    # What the target lacks is read too, so that every checksum is compared.
    requests |= {n: _request(None) for n in manifest.get("checksums", ()) if n not in requests}
    args = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), restore_args=requests)
    values = read("arrays", ocp.PyTreeCheckpointHandler(), args)
    if _checksums(values) != manifest.get("checksums"):
        raise damaged
    return tree.replace(
        {k: _like(leaf, values[names[k]]) for k, leaf in wanted.items() if names[k] in values}
    )


def _checkpoints_in(location: str) -> dict[int, Any]:
    step = _orbax().step
    found = step.standard_name_format(step_prefix=_PREFIX).find_all(location)
    return {checkpoint.step: checkpoint.path for checkpoint in found}


def _dispensable_masters(target: FlatTree) -> set[Keys]:
    """Frozen parameters once had master weights, which only repeat their values."""
    return {
        (*place, "master", *keys)
        for place, state in instances(target.tree, TrainState).items()
        for keys in FlatTree(state.params).arrays()
    }


def _match(
    folder: str, manifest: dict[str, Any], wanted: dict[Keys, Any], dispensable: set[Keys]
) -> dict[Keys, str]:
    """The stored name of each wanted leaf, once it is certain that nothing is lost or made up."""
    checks.require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"{folder} has format version {manifest['format_version']}, and this gradtx reads up to "
        f"{FORMAT_VERSION}. Upgrade gradtx.",
    )
    stored = {tuple(entry["path"]): entry for entry in manifest["leaves"]}
    extra = [keys for keys in stored if keys not in wanted and keys not in dispensable]
    problems = [f'"{"/".join(keys)}" is not in the target' for keys in extra]
    for keys, leaf in wanted.items():
        path, raw, entry = "/".join(keys), _raw(leaf), stored.get(keys)
        if entry is None:
            problems.append(f'"{path}" is not in the checkpoint')
        elif tuple(entry["shape"]) != raw.shape or not _same_type(entry["dtype"], leaf):
            problems.append(
                f'"{path}" is stored as {entry["dtype"]}{entry["shape"]} but the target has '
                f"{raw.dtype.name}{list(raw.shape)}"
            )
    checks.require(
        not problems,
        f"{folder} does not match the target: {'; '.join(problems[:3])}"
        f"{f', and {len(problems) - 3} more' if len(problems) > 3 else ''}. Restore into the model "
        "and optimizer that saved it. gradtx.adopt_state can then change the optimizer.",
    )
    return {keys: str(position) for position, keys in enumerate(stored)}


def _same_type(stored: str, leaf: Any) -> bool:
    """A Python number, such as a new TrainState's step, matches any width of its kind."""
    dtype = _raw(leaf).dtype
    return stored == dtype.name or (
        not hasattr(leaf, "dtype") and np.dtype(stored).kind == dtype.kind
    )


def _request(raw: Any) -> Any:
    ocp = _orbax()
    if _is_placed(raw):
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=raw.sharding)
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _like(leaf: Any, value: Any) -> Any:
    """`value` as the kind of object that `leaf` is."""
    if is_key(leaf):
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
    if isinstance(leaf, np.ndarray | np.generic) or isinstance(value, jax.Array):
        return value
    if not hasattr(leaf, "dtype"):
        return value.item()
    return (
        jax.device_put(value, leaf.sharding)
        if getattr(leaf, "committed", False)
        else jnp.asarray(value)
    )
