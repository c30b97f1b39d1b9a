"""Real processes: two that train together, and one that is killed."""

import re
import signal

import pytest

import gradtx
from tests import tokens, worker
from tests.processes import free_port, launch
from tests.trees import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def uninterrupted():
    return worker.train(None, 6)


def assert_ends_like(uninterrupted, directory, output):
    state, scores = uninterrupted
    restored = gradtx.restore(directory, state)
    assert restored.key == state.key
    assert_close(restored._replace(key=None), state._replace(key=None), 1e-4, 1e-5)
    loss, tokens = re.search(r"scores (\S+) (\d+)", output).groups()
    assert_close({"loss": float(loss), "tokens": int(tokens)}, scores, 1e-4)


def test_two_processes_continue_a_run_of_one_and_reach_its_result(uninterrupted, tmp_path):
    worker.train(tmp_path, 2)
    gradtx.wait_for_saves(release=True)
    common = [tmp_path, "--devices=2", "--steps=6", "--shard=params", f"--port={free_port()}"]
    for output in launch("tests.worker", [*common, "--process=0"], [*common, "--process=1"]):
        assert "starting at step 2" in output
        assert_ends_like(uninterrupted, tmp_path, output)


def test_a_run_killed_during_a_save_resumes_on_other_devices(uninterrupted, tmp_path):
    killed = [tmp_path, "--devices=8", "--steps=6", "--die-in=2"]
    launch("tests.worker", killed, expect=-signal.SIGKILL)
    assert len(list(tmp_path.glob("gradtx_*"))) == 2  # the whole checkpoint, and the unfinished one
    (output,) = launch("tests.worker", [tmp_path, "--devices=3", "--steps=6"])
    assert "starting at step 2" in output
    assert_ends_like(uninterrupted, tmp_path, output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gradtx_3", "gradtx_4"]


def test_two_processes_are_exact_for_any_loss_and_refuse_uneven_batches():
    port = free_port()
    for output in launch("tests.two_processes", [port, 0], [port, 1]):
        assert {"contrastive", "mixture", "shampoo", "uneven", "evaluate"} <= set(output.split())


def test_hybrid_sharding_on_two_hosts_and_its_checkpoint_on_one(tmp_path):
    port = free_port()
    for output in launch("tests.two_hosts", [port, 0, tmp_path], [port, 1, tmp_path]):
        assert {"sgd", "optax", "shampoo", "auto"} <= set(output.split())
    dp = gradtx.data_parallel(tokens.loss_fn, tokens.OPTIMIZERS["shampoo"], shard="params")
    state = gradtx.restore(tmp_path, dp.init(tokens.PARAMS))
    assert_close((state.params, state.opt_state), tokens.on_one_device("shampoo")[:2], 1e-4, 1e-5)
