"""Saves that overlap with training, with the program's exit, and with other programs."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.checkpoint import arrays, folders, lease, location
from tests.processes import ROOT
from tests.trees import assert_equal


@pytest.fixture
def gate(monkeypatch):
    """Holds up a save's writing until it is set."""
    event, write = threading.Event(), arrays.write

    def write_later(*args):
        assert event.wait(60)
        write(*args)

    monkeypatch.setattr(arrays, "write", write_later)
    yield event
    event.set()


def test_training_goes_on_and_cannot_change_what_is_saved(gate, tmp_path):
    dp = gradtx.data_parallel(lambda w, x: jnp.mean((w - x.mean()) ** 2), gradtx.adam(0.1))
    state, _ = dp.step(dp.init(np.ones(2**16, np.float32)), np.zeros(8, np.float32))
    saved = {"state": state, "seen": np.zeros(3)}
    expected = jax.tree.map(np.array, saved)
    gradtx.save(tmp_path, saved, background=True)
    for _ in range(3):
        state, _ = dp.step(state, np.zeros(8, np.float32))
    saved["seen"] += 1
    assert state.step == 4 and not folders.finished(location.parse(tmp_path))
    gate.set()
    assert_equal(gradtx.restore(tmp_path, {"state": state, "seen": np.ones(3)}), expected)


def test_a_failure_is_raised_by_the_next_save_and_loses_nothing(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError("the disk is gone")

    gradtx.save(tmp_path, {"w": 1})
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "merge", fail)
        gradtx.save(tmp_path, {"w": 2}, keep=1, background=True)
        with pytest.raises(OSError, match=r"(?s)the disk is gone.*save of .*gradtx_2"):
            gradtx.save(tmp_path, {"w": 3}, background=True)
    assert sorted(os.listdir(tmp_path)) == [".writer", "gradtx_1"]
    assert gradtx.save(tmp_path, {"w": 4}) == 2


def start(program, *arguments):
    source = "import gradtx, numpy as np, sys\n" + textwrap.dedent(program)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", source, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


@pytest.mark.slow
def test_a_full_disk_is_an_os_error_and_fails_a_program_that_never_asks(tmp_path):
    process = start(
        """
        import os, resource
        gradtx.save(sys.argv[1], {"w": np.ones(2**20)})
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        try:
            gradtx.save(sys.argv[1], {"w": np.zeros(2**20) + 2}, keep=1)
        except OSError:
            print(sorted(os.listdir(sys.argv[1])))
        gradtx.save(sys.argv[1], {"w": np.zeros(2**20) + 3}, keep=1, background=True)
        """,
        tmp_path,
    )
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (1, "['.writer', 'gradtx_1']\n")
    assert "OSError: save: writing to" in errors and "File too large" in errors
    assert os.listdir(tmp_path) == ["gradtx_1"]
    assert (gradtx.restore(tmp_path, {"w": np.zeros(2**20)})["w"] == 1).all()


@pytest.mark.slow
def test_sigterm_during_a_save_is_seen_at_the_next_step_and_the_exit_waits(tmp_path):
    process = start(
        """
        import os, signal
        from gradtx.checkpoint import arrays
        write = arrays.write
        arrays.write = lambda *args: (os.kill(os.getpid(), signal.SIGTERM), write(*args))
        for step in range(1, 9):
            if (stop := gradtx.preempted(step)) or step == 3:
                gradtx.save(sys.argv[1], {"w": step}, step=step, background=stop)
            if stop:
                break
        """,
        tmp_path,
    )
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)
    assert [each.step for each in gradtx.list_checkpoints(tmp_path)] == [3, 4]


@pytest.mark.slow
def test_a_second_writer_is_refused_until_the_first_has_crashed(tmp_path):
    program = 'print(gradtx.save(sys.argv[1], {"w": 1}), flush=True); input()'
    with start(program, tmp_path) as first:
        assert first.stdout.readline() == "1\n"
        with pytest.raises(OSError, match=f"is being written by process {first.pid}"):
            gradtx.save(tmp_path, {"w": 2}, keep=1)
        assert gradtx.restore(tmp_path, {"w": 0}) == {"w": 1}
        first.send_signal(signal.SIGKILL)
    assert gradtx.save(tmp_path, {"w": 2}) == 2


def write_as_another_host(directory):
    record = {"token": "other", "host": "other", "namespace": None, "pid": 1, "started": 0}
    # Through TensorStore, as a real writer: a plain rename could be lost to a renewal under way.
    file = location.durable_file(directory / ".writer")
    file.write("", json.dumps(record | {"renewed": time.time()})).result()


def test_a_writer_on_another_host_counts_for_as_long_as_it_renews(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    write_as_another_host(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "EXPIRY_SECONDS", 600)
        patch.setattr(lease, "_pause", lambda: write_as_another_host(tmp_path))
        with pytest.raises(OSError, match="is being written by process 1 on other"):
            gradtx.save(tmp_path, {"w": 1})
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    assert gradtx.save(tmp_path, {"w": 1}) == 1


def test_a_writer_that_was_taken_for_dead_commits_and_removes_nothing(gate, tmp_path):
    gate.set()
    gradtx.save(tmp_path, {"w": 1})
    gate.clear()
    gradtx.save(tmp_path, {"w": 2}, keep=1, background=True)
    write_as_another_host(tmp_path)
    gate.set()
    with pytest.raises(OSError, match="is being written by"):
        gradtx.wait_for_saves()
    assert [each.number for each in gradtx.list_checkpoints(tmp_path)] == [1]


@pytest.mark.slow
def test_a_program_that_replaces_itself_is_not_its_own_rival(tmp_path):
    process = start(
        """
        import os
        gradtx.save(sys.argv[1], {"w": 1}, step=1)
        again = "import gradtx, sys; gradtx.save(sys.argv[1], {'w': 2}, step=2)"
        os.execv(sys.executable, [sys.executable, "-c", again, sys.argv[1]])
        """,
        tmp_path,
    )
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)
    assert [each.step for each in gradtx.list_checkpoints(tmp_path)] == [1, 2]


def test_a_write_of_the_lease_that_lands_and_is_retried_is_no_conflict(tmp_path, monkeypatch):
    class Retrying:
        def __init__(self, path):
            self.file = location.durable_file(path)
            self.read = self.file.read

        def write(self, *args, **condition):
            self.file.write(*args, **condition).result()
            return self.file.write(*args, **condition)

    monkeypatch.setattr(lease, "durable_file", Retrying)
    assert [gradtx.save(tmp_path, {"w": w}) for w in (1, 2)] == [1, 2]


@pytest.mark.parametrize("content", [bytes(200), b"", b'{"token": "ab', b"\xff\xfe\xfd"])
def test_a_lease_that_a_crash_has_garbled_names_nobody(content, tmp_path):
    (tmp_path / ".writer").write_bytes(content)
    assert gradtx.save(tmp_path, {"w": 1}) == 1
