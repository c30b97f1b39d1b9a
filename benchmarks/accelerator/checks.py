"""The core tests, with exact float32 products and with the device's default ones."""

import traceback
from collections.abc import Iterator

import jax

from benchmarks.timing import machine
from tests import test_any_device


def at_both_precisions() -> Iterator[str]:
    yield f"{jax.device_count()} × {machine()}\n"
    tests = {name: test for name, test in vars(test_any_device).items() if name.startswith("test_")}
    failures = 0
    # A CPU's default is its highest.
    precisions = ["default"] if jax.default_backend() == "cpu" else ["highest", "default"]
    for precision in precisions:
        for name, test in tests.items():
            try:
                with jax.default_matmul_precision(precision):
                    test()
            except Exception:
                failures += 1
                yield f"{name} failed at the {precision} precision:\n{traceback.format_exc()}"
    yield f"{len(precisions) * len(tests) - failures} passed, {failures} failed"
    if failures:
        raise SystemExit(1)
