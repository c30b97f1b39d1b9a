"""Checkpoints of real processes."""

import pytest

import gradtx
from tests.checkpoint import kills
from tests.processes import free_port, launch

pytestmark = pytest.mark.slow


def test_two_processes_keep_their_own_values_and_fail_and_stop_together(tmp_path):
    common = [tmp_path, free_port()]
    for output in launch("tests.checkpoint.two_processes", [*common, 0], [*common, 1]):
        assert {"own", "different", "unshared", "failure", "stopped_4"} <= set(output.split())
    assert gradtx.restore(tmp_path / "preempted", {"step": 0}, partial=True) == {"step": 4}
    assert gradtx.restore(tmp_path / "own", {"shared": 0}, partial=True) == {"shared": 7}
    with pytest.raises(ValueError, match=r'"n" .* had its own value on each of 2 processes'):
        gradtx.restore(tmp_path / "own", {"n": 0}, partial=True)


def test_a_signal_during_the_restore_stops_a_resumed_run():
    port = free_port()
    for output in launch("tests.checkpoint.early_signal", [port, 0], [port, 1]):
        assert "stopped at 5001" in output


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_that_is_killed_during_background_saves_ends_as_if_it_was_not(processes, tmp_path):
    kills.trial(tmp_path, processes, kills=2, seed=0)
