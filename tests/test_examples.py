"""Each example runs as a user would start it, and learns."""

import gzip
import re

import numpy as np
import pytest

from examples import datasets, texts
from tests.processes import free_port, launch


def accuracy_in(output):
    return float(re.findall(r"held-out accuracy ([\d.]+)%", output)[-1])


@pytest.mark.slow
def test_the_demo_reaches_96_percent_at_a_batch_of_512(tmp_path):
    (output,) = launch("examples.digits", ["--batches", 512, "--plot", tmp_path / "plot.png"])
    assert accuracy_in(output) >= 96
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic_regression", "linen_pmap", "shard_map_loop"])
def test_a_short_example(name):
    assert accuracy_in(*launch(f"examples.{name}", [])) >= 94


@pytest.mark.slow
def test_the_multi_process_example(tmp_path):
    common = ["--port", free_port(), "--checkpoints", tmp_path, "--process"]
    assert accuracy_in(launch("examples.multi_process", [*common, 0], [*common, 1])[0]) >= 94


IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
LABELS = np.array([1, 0, 2, 1], np.uint8)


def write_idx_files(directory, name="{}-idx{}-ubyte", encode=bytes):
    for part in ("train", "t10k"):
        for kind, array in [("images", IMAGES), ("labels", LABELS)]:
            path = directory / name.format(f"{part}-{kind}", array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path.write_bytes(encode(header + array.tobytes()))


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("{}-idx{}-ubyte", bytes),
        ("{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-idx{}-ubyte.gz", bytes),
        ("{}.idx{}-ubyte", bytes),
        ("{0}-idx{1}-ubyte/{0}-idx{1}-ubyte", bytes),
        ("MNIST/raw/{}-idx{}-ubyte", bytes),
    ],
)
def test_mnist_files_as_people_save_them(name, encode, tmp_path):
    write_idx_files(tmp_path, name, encode)
    for data in datasets.mnist_format(tmp_path):
        np.testing.assert_allclose(data["image"], IMAGES / 255, rtol=1e-6)
        np.testing.assert_array_equal(data["label"], LABELS)


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: gzip.compress(content)[:-9], "truncated"),
        (lambda content: b"<html>Not found</html>", "not an IDX file"),
    ],
)
def test_damaged_mnist_files(encode, message, tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images"):
        datasets.mnist_format(tmp_path)
    write_idx_files(tmp_path, encode=encode)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte .*{message}"):
        datasets.mnist_format(tmp_path)


@pytest.mark.slow
def test_the_probes_suggestion_beats_the_unscaled_rate():
    (output,) = launch("examples.probe", ["--epochs", 15])
    scores = dict(re.findall(r"^(.{12}) batch.* accuracy ([\d.]+)%", output, re.MULTILINE))
    assert float(scores["suggested   "]) > max(90, float(scores["same rate   "]))
    assert "limits the learning rate" in output


def test_text_becomes_padded_rows_that_keep_every_byte(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "sub").mkdir()
    files = {"a.txt": "né\r\n".encode("utf-16"), "empty": b"", ".git/HEAD": b"x", "sub/b": b"abc"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    rows = texts.sequences(texts.read_documents([tmp_path]), 4)
    assert bytes(rows["targets"][rows["mask"]].tolist()) == files["a.txt"] + b"abc"
    assert rows["inputs"][-1].tolist() == [texts.BOUNDARY, *b"abc"]
    with pytest.raises(ValueError, match="no text"):
        texts.read_documents([tmp_path / "empty"])
