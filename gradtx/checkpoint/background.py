"""The one save that may be under way, and what becomes of its failure."""

import concurrent.futures.thread
import contextvars
import ctypes
import functools
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable

# One save at a time bounds the host's memory, and keeps the processes' messages in order.
turn = threading.RLock()
_pending: list[concurrent.futures.Future[None]] = []
os.register_at_fork(after_in_child=_pending.clear)


def start(job: Callable[[], None]) -> None:
    _watch_the_exit()
    pool = concurrent.futures.thread.ThreadPoolExecutor(1, "gradtx-save")
    _pending.append(pool.submit(contextvars.copy_context().run, job))
    pool.shutdown(wait=False)


def wait() -> None:
    """Wait for the save that is under way. Its error is raised once."""
    if _pending:
        save = _pending[0]
        save.exception()  # Ctrl-C here leaves it pending, and a signal handler may take it
        _pending.clear()
        save.result()


@functools.cache
def _watch_the_exit() -> None:
    # `atexit` is too late: Python has stopped the thread pools that a save needs by then.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]


def _finish() -> None:
    try:
        wait()
    except Exception:
        if multiprocessing.parent_process():  # a forked one exits without C's clean-up
            raise
        traceback.print_exc()
        # Python has chosen its exit status. This overrides it after all of Python's clean-up.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
