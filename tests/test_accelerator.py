"""`make accelerator` goes on after a section fails. CI runs its sections on the CPU."""

import sys

from benchmarks.accelerator.__main__ import run_each


def test_a_section_that_fails_crashes_or_hangs_stops_no_other(capfd):
    programs = {
        "fails": "raise ValueError",
        "crashes": "import os; os.kill(os.getpid(), 9)",
        "hangs": "import time; time.sleep(600)",
        "works": "print('a figure')",
    }
    commands = [(name, [sys.executable, "-c", code]) for name, code in programs.items()]
    assert run_each(commands, limit=3) == ["fails", "crashes", "hangs"]
    assert "a figure" in capfd.readouterr().out
