"""Saving and restoring any tree of arrays. docs/checkpoints.md describes the format.

The modules that do the work import Orbax, so they are imported at the first call.
"""

import os
import threading
from typing import NamedTuple

from gradtx.base import PyTree, checks
from gradtx.base.extras import import_extra
from gradtx.checkpoint import background as saves


class Checkpoint(NamedTuple):
    """A finished checkpoint.

    Attributes:
        number: What `save` returned. A later save has a higher one.
        step: The training step that was given to `save`, or None.
        path: Its folder.
    """

    number: int
    step: int | None
    path: os.PathLike[str]


def _prepare() -> None:
    checks.require(
        threading.main_thread().is_alive(),
        "Python is shutting down, and has stopped the thread pools that checkpoints need. Save "
        "in a finally block and not through atexit. If you train in a thread, join it before the "
        "program ends.",
    )
    import_extra("orbax.checkpoint", "checkpoint")
    saves.wait()


@checks.checked
def save(
    directory: str | os.PathLike[str],
    state: PyTree,
    *,
    step: checks.Whole | None = None,
    keep: checks.Count | None = 2,
    keep_every: checks.Count | None = None,
    background: bool = False,
) -> int:
    """Add a checkpoint to `directory`, and return its number.

    The checkpoint appears whole or not at all. Older ones are removed only once it has been read
    back. From its first save until it exits, a program is the directory's only writer. With
    several processes, all must call this, with a directory that they share. A run that starts
    over, at a `step` that the directory's checkpoints have passed, is refused.

    Args:
        directory: Where a run's checkpoints go: a local folder, or a `gs://` URL.
        state: Any tree of arrays, sharded or not, numbers, strings and bytes. Each process gets
            its own back of a value that differs between them.
        step: The training step, by which `restore` can then find the checkpoint.
        keep: How many of the latest checkpoints to keep, or None for all.
        keep_every: Keep this checkpoint for good if `step` is a multiple of this.
        background: Whether to return as soon as the state is copied to the host. A failure is
            then raised by the next call that uses checkpoints, or fails the program at its exit.

    Examples:
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     number = gradtx.save(directory, {"w": jnp.ones(2)}, step=100, background=True)
        ...     gradtx.restore(directory, {"w": jnp.zeros(2)}, step=100)["w"].tolist()
        [1.0, 1.0]
    """
    checks.require(keep_every is None or step is not None, "keep_every needs step= as well.")
    for_good = keep_every is not None and step is not None and step % keep_every == 0
    with saves.turn:
        _prepare()
        from gradtx.checkpoint import writer

        job = writer.Save(directory, state, step, keep=keep, for_good=for_good)
        saves.start(job.run)
        if not background:
            saves.wait()
    return job.number


@checks.checked
def restore(
    directory: str | os.PathLike[str],
    target: PyTree,
    *,
    number: checks.Count | None = None,
    step: checks.Whole | None = None,
    partial: bool = False,
    missing_ok: bool = False,
) -> PyTree:
    """Read the latest checkpoint into the structure and shardings of `target`.

    The devices, processes and `shard` setting may differ from those that saved it. With several
    processes, all must call this.

    Args:
        directory: As given to `save`.
        target: A tree like the saved one, such as `dp.init(params)`. Its values are not used, so
            `jax.ShapeDtypeStruct`s will do, and take no memory.
        number: Read the checkpoint of this number instead.
        step: Read the latest checkpoint of this training step instead.
        partial: Whether `target` may leave out leaves, which are then not read.
        missing_ok: Whether to return `target` if there is no checkpoint yet. With a target of
            shapes, ask `list_checkpoints` first instead.

    Examples:
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     number = gradtx.save(directory, {"params": jnp.ones(2), "data": "epoch 3"})
        ...     gradtx.restore(directory, {"data": ""}, partial=True)
        {'data': 'epoch 3'}
    """
    checks.require(number is None or step is None, "pass number or step, not both.")
    with saves.turn:
        _prepare()
        from gradtx.checkpoint import reader

        return reader.restore(
            directory, target, number=number, step=step, partial=partial, missing_ok=missing_ok
        )


@checks.checked
def list_checkpoints(directory: str | os.PathLike[str]) -> list[Checkpoint]:
    """The finished checkpoints in `directory`, the latest last.

    Examples:
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     for step in range(1, 8):
        ...         number = gradtx.save(directory, {"w": 1.0}, step=step, keep=1, keep_every=3)
        ...     [checkpoint.step for checkpoint in gradtx.list_checkpoints(directory)]
        [3, 6, 7]
    """
    with saves.turn:
        _prepare()
        from gradtx.checkpoint import folders, location

        return [Checkpoint(*each) for each in folders.restorable(location.parse(directory))]


@checks.checked
def wait_for_saves(*, release: bool = False) -> None:
    """Wait until the background save is finished, and raise its error if it failed.

    Args:
        release: Whether to let other programs save to the directories that this one has used.

    Examples:
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     number = gradtx.save(directory, {"w": jnp.ones(2)}, background=True)
        ...     gradtx.wait_for_saves()
    """
    with saves.turn:
        _prepare()
        if release:
            from gradtx.checkpoint import lease

            lease.release_all()
