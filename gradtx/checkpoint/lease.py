"""One writer to a directory, on storage that may have no locks.

The writer names itself in a file, and renews it while it lives. A newcomer takes over from a
writer that has died on its own host, or has stopped renewing. The old writer checks the file
before it commits or removes anything, so even a wrong takeover loses nothing.
"""

import atexit
import contextlib
import functools
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil
from etils import epath

from gradtx.base import checks
from gradtx.checkpoint.location import durable_file

FILE = ".writer"
RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 30.0

_held: set[epath.Path] = set()
_lock = threading.RLock()
os.register_at_fork(after_in_child=_held.clear)


@functools.cache
def _identity(pid: int) -> dict[str, Any]:
    namespace = "/proc/self/ns/pid"  # two containers may share a host's name, but not its pids
    return {
        "token": uuid.uuid4().hex,
        "host": socket.gethostname(),
        "namespace": os.readlink(namespace) if os.path.exists(namespace) else None,
        "pid": pid,
        "started": psutil.Process(pid).create_time(),
    }


def token() -> str:
    return _identity(os.getpid())["token"]


def _read(directory: epath.Path) -> tuple[dict[str, Any], bytes]:
    found = durable_file(directory / FILE).read("").result()
    # Writers replace the file whole, so only a crash leaves it garbled. It then names nobody.
    with contextlib.suppress(ValueError):
        return json.loads(found.value), found.stamp.generation
    return {}, found.stamp.generation


def holder(directory: epath.Path) -> str | None:
    return _read(directory)[0].get("token")


def _write(directory: epath.Path, generation: bytes) -> bool:
    """Name this process as the writer, unless the file has changed since it was read."""
    record = _identity(os.getpid()) | {"directory": str(directory), "renewed": time.time()}
    file = durable_file(directory / FILE)
    written = file.write("", json.dumps(record), if_equal=generation).result()
    # A write that landed and was then retried reports a conflict with itself.
    return bool(written.generation) or holder(directory) == token()


def _is_alive(record: dict[str, Any], directory: epath.Path) -> bool | None:
    """Whether the writer still runs, or None if only its renewals can tell."""
    own = _identity(os.getpid())
    if (record["host"], record["namespace"]) == (own["host"], own["namespace"]):
        if record["pid"] == own["pid"]:  # the program that this one replaced by `os.execv`
            return False
        try:
            process = psutil.Process(record["pid"])
            reused = abs(process.create_time() - record["started"]) > 2
            if reused or process.status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        if record["directory"] == str(directory):  # or else this may be a copy of its directory
            return True
    return False if time.time() - record["renewed"] > EXPIRY_SECONDS else None


def _refusal(directory: epath.Path, record: dict[str, Any]) -> OSError:
    writer = f"process {record['pid']} on {record['host']}" if record else "another program"
    return OSError(
        f"{checks.caller()}: {directory} is being written by {writer}. Give each run its own "
        "directory, or let that one exit or call gradtx.wait_for_saves(release=True)."
    )


def _pause() -> None:
    time.sleep(RENEWAL_SECONDS / 20)


def claim(directory: epath.Path) -> bool:
    """Become the directory's writer, or raise. Returns False if this process already was."""
    record, generation = _read(directory)
    is_new = record.get("token") != token()
    deadline = time.monotonic() + EXPIRY_SECONDS
    while is_new and record and (alive := _is_alive(record, directory)) is not False:
        if alive:
            raise _refusal(directory, record)
        if time.monotonic() > deadline:  # its clock is ahead of ours
            break
        _pause()
        before, (record, generation) = record, _read(directory)
        if record and record != before:
            raise _refusal(directory, record)
    if is_new and not _write(directory, generation):
        raise _refusal(directory, _read(directory)[0])
    with _lock:
        _held.add(directory)
    _keep_renewing(os.getpid())
    return is_new


def renew(directory: epath.Path) -> None:
    """Raise unless this process is still the writer."""
    with _lock:
        record, generation = _read(directory)
        if record.get("token") != token() or not _write(directory, generation):
            _held.discard(directory)
            raise _refusal(directory, record)


def release_all() -> None:
    with _lock:
        while _held:
            directory = _held.pop()
            with contextlib.suppress(OSError, ValueError):  # then it expires
                record, generation = _read(directory)
                if record.get("token") == token():
                    durable_file(directory / FILE).write("", None, if_equal=generation).result()


@functools.cache
def _keep_renewing(pid: int) -> None:
    def loop() -> None:
        while True:
            time.sleep(RENEWAL_SECONDS)
            for directory in list(_held):
                # A lease that is lost, or storage that is down, is the next save's to report.
                with _lock, contextlib.suppress(OSError, ValueError):
                    if directory in _held:
                        renew(directory)

    threading.Thread(target=loop, name="gradtx-lease", daemon=True).start()
    atexit.register(release_all)
