"""Which checkpoints a save removes, and which it must leave."""

import os
import shutil

import pytest

import gradtx
from gradtx.checkpoint import folders, lineage, manifest

STATE = {"w": 1}


def steps_in(directory):
    return [each.step for each in gradtx.list_checkpoints(directory)]


def start_another_program():
    gradtx.wait_for_saves(release=True)
    lineage._visits.clear()
    lineage._continued_by.clear()


@pytest.fixture
def run(tmp_path):
    for step in (900, 1000):
        gradtx.save(tmp_path, STATE, step=step)
    return tmp_path


@pytest.mark.parametrize("rerun", [start_another_program, lambda: None], ids=["new", "a notebook"])
@pytest.mark.parametrize("options", [{}, {"background": True}, {"keep": None}], ids=str)
def test_a_rerun_that_forgets_to_restore_is_refused(run, rerun, options):
    rerun()
    for step in (1, 2, 950):
        with pytest.raises(
            ValueError, match=r"^save: .* of step 1000, .*Call gradtx.restore first"
        ):
            gradtx.save(run, STATE, step=step, **options)
    assert steps_in(run) == [900, 1000] and len(list(run.glob("gradtx_*"))) == 2
    assert (run / ".writer").exists() == (rerun is not start_another_program)


def test_the_latest_step_is_saved_again_only_by_its_own_run(run):
    gradtx.save(run, STATE, step=1000)
    start_another_program()
    with pytest.raises(ValueError, match="without having restored"):
        gradtx.save(run, STATE, step=1000)
    gradtx.restore(run, STATE)
    assert gradtx.save(run, STATE, step=1000) == 4


def test_reading_the_weights_does_not_allow_a_run_from_step_0(run):
    start_another_program()
    gradtx.restore(run, STATE, partial=True)
    with pytest.raises(ValueError, match="without having restored one from that step or before"):
        gradtx.save(run, STATE, step=1)


def test_a_run_that_restored_an_earlier_step_goes_on_from_it(run):
    start_another_program()
    gradtx.restore(run, STATE, step=900)
    for step in (910, 920):
        gradtx.save(run, STATE, step=step)
    assert steps_in(run) == [910, 920]


def test_without_steps_another_runs_checkpoints_are_never_removed(tmp_path):
    for _ in range(2):
        gradtx.save(tmp_path, STATE)
    start_another_program()
    with pytest.warns(UserWarning, match="gradtx_1, gradtx_2 may be another run's") as seen:
        gradtx.save(tmp_path, {"w": 2})
    assert seen[0].filename == __file__
    start_another_program()
    gradtx.restore(tmp_path, STATE)
    for _ in range(2):
        gradtx.save(tmp_path, {"w": 2})
    assert [each.number for each in gradtx.list_checkpoints(tmp_path)] == [1, 2, 4, 5]


@pytest.mark.parametrize("keep", [2, 3])
def test_the_checkpoint_that_a_run_restored_outlives_a_damaged_later_one(run, keep):
    (run / "gradtx_2_step_1000" / "manifest" / "metadata").write_text("{")
    start_another_program()
    gradtx.restore(run, STATE, number=1)
    later = [1100, 1200][: keep - 1]
    for step in later:
        gradtx.save(run, STATE, step=step, keep=keep)
    assert steps_in(run) == [900, *later]


def test_a_half_written_or_half_removed_folder_is_never_listed(run, monkeypatch):
    seen = []

    def after_a_look(function):
        return lambda *args: (
            seen.append([f.step for f in folders.finished(args[0].parent)]),
            function(*args),
        )

    monkeypatch.setattr(manifest, "write", after_a_look(manifest.write))
    kind = type(gradtx.list_checkpoints(run)[0].path)
    monkeypatch.setattr(kind, "rmtree", after_a_look(kind.rmtree))
    gradtx.save(run, STATE, step=1100)
    assert seen == [[900, 1000], [1000, 1100]]


def test_what_a_killed_save_of_any_release_left_is_passed_over_and_then_removed(run):
    for name in ("gradtx_3_step_1100", "gradtx_3_step_1100.orbax-checkpoint-tmp"):
        shutil.copytree(run / "gradtx_2_step_1000" / "arrays", run / name / "arrays")
    assert steps_in(run) == [900, 1000]
    gradtx.save(run, STATE, step=1100)
    assert sorted(os.listdir(run)) == [".writer", "gradtx_2_step_1000", "gradtx_4_step_1100"]


def test_a_copy_that_lacks_the_commit_file_is_still_a_checkpoint(run):
    (run / "gradtx_2_step_1000" / "commit_success.txt").unlink()
    gradtx.save(run, STATE, step=1100)
    assert gradtx.restore(run, {"w": 0}, step=1000) == STATE


@pytest.mark.parametrize("keep", [1, 2])
def test_a_directory_that_was_emptied_forgets_its_old_run(run, keep):
    gradtx.restore(run, STATE)
    shutil.rmtree(run)
    for step in (900, 1000, 1100, 1200):
        gradtx.save(run, STATE, step=step, keep=keep)
    assert steps_in(run) == [1100, 1200][-keep:]


def test_reading_part_of_an_older_checkpoint_does_not_favour_it(run):
    gradtx.restore(run, STATE, step=900, partial=True)
    gradtx.save(run, STATE, step=1100)
    assert steps_in(run) == [1000, 1100]
