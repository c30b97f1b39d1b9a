"""Setting a context variable for the length of a block."""

import contextlib
import contextvars
from collections.abc import Iterator


@contextlib.contextmanager
def setting[Value](variable: contextvars.ContextVar[Value], value: Value) -> Iterator[Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
