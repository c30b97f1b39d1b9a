import numpy as np
import pytest

import gradtx

ROWS = np.arange(10)


def listed(*args, **kwargs):
    return [batch.tolist() for batch in gradtx.minibatches(ROWS, *args, **kwargs)]


@pytest.mark.parametrize("size", range(1, 11))
def test_each_epoch_has_every_row_once_in_a_new_order(size):
    batches = listed(size, epochs=2)
    assert len(batches) == len(gradtx.minibatches(ROWS, size, epochs=2)) == 2 * -(-10 // size)
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_last_short_batch_is_kept_or_dropped():
    assert [len(batch) for batch in listed(4)] == [4, 4, 2]
    assert listed(4, last="drop") == listed(4)[:2]
    assert set(np.concatenate(listed(4, last="drop", epochs=9))) == set(ROWS)


def test_the_seed_fixes_the_order():
    assert listed(3, seed=1) == listed(3, seed=1) != listed(3, seed=2)


def test_leaves_stay_aligned():
    for batch in gradtx.minibatches({"x": ROWS[:, None] * 2, "y": ROWS}, 3):
        assert (batch["x"][:, 0] == 2 * batch["y"]).all()


def test_sampling_with_replacement_is_uniform_and_repeats_rows():
    batches = np.array(listed(10, replace=True, steps=500))
    assert any(len(set(batch)) < 10 for batch in batches[:3])
    assert np.abs(np.bincount(batches.ravel()) / 500 - 1).max() < 0.15


@pytest.mark.parametrize("replace", [False, True])
def test_a_run_resumes_at_its_place(replace):
    whole = listed(3, steps=11, replace=replace)
    for start in (np.int32(5), 11, 20):
        assert listed(3, steps=11, replace=replace, start=start) == whole[start:]


def test_processes_share_one_shuffle():
    shares = [listed(6, epochs=2, process_index=index, process_count=3) for index in range(3)]
    assert [a + b + c for a, b, c in zip(*shares, strict=True)] == listed(6, epochs=2)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (ROWS, {"batch_size": 0}, "batch_size must be a whole number"),
        (ROWS, {"batch_size": 11}, "exceeds the 10 examples"),
        (ROWS, {"batch_size": 2, "last": "pad"}, "'keep' or 'drop'"),
        (ROWS, {"batch_size": 2, "epochs": 1, "steps": 1}, "not both"),
        (ROWS, {"batch_size": 3, "process_count": 2}, "split into 2 processes"),
        ({"x": ROWS, "y": ROWS[1:]}, {"batch_size": 2}, '"x" has 10 but "y" has 9'),
        ([1, 2, 3], {"batch_size": 2}, "np.asarray"),
        (ROWS[:0], {"batch_size": 1}, "no examples"),
    ],
)
def test_bad_input_is_refused_before_the_first_batch(data, arguments, message):
    with pytest.raises(ValueError, match=f"minibatches: .*{message}"):
        gradtx.minibatches(data, **arguments)
