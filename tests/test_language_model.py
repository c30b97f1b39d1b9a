"""The language model survives signals and a change of devices, and follows one device's run."""

import re
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import gradtx
from examples import language_model, texts
from tests.processes import ROOT, launch
from tests.trees import lenient

pytestmark = pytest.mark.slow

STEPS = 80
SMALL = f"--steps {STEPS} --batch 32 --length 16 --layers 2 --width 16 --save-every 10".split()


def logged(folder, tag):
    """The values by step. A record is its length, a checksum, the event and another checksum."""
    values = {}
    for path in sorted(folder.glob("events*")):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            for value in event.summary.value:
                if value.tag == tag:
                    values[event.step] = value.simple_value
    return values


def test_an_interrupted_run_goes_on_elsewhere_and_follows_float32(tmp_path, monkeypatch):
    out = tmp_path / "run"
    arguments = [*SMALL, "--out", str(out)]
    command = [sys.executable, "-m", "examples.language_model", *arguments]
    command += ["--devices", "8", "--microbatches", "4"]
    for number in (signal.SIGINT, signal.SIGTERM):
        before = gradtx.list_checkpoints(out / "checkpoints")
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            while process.poll() is None and gradtx.list_checkpoints(out / "checkpoints") == before:
                time.sleep(0.01)
            process.send_signal(number)
            stopped = re.search(r"Stopped after step (\d+)", process.communicate()[0])[1]
        assert process.returncode == 0
    assert (
        "another --batch"
        in launch("examples.language_model", [*arguments, "--batch", 16], expect=2)[0]
    )
    (output,) = launch("examples.language_model", [*arguments, "--devices", 2])
    assert output.index("peak in a step") < output.index("From step")
    assert f"From step {stopped} of {STEPS}, on 2 devices" in output and int(stopped) < STEPS

    plain = [*SMALL, "--out", str(tmp_path), "--devices", "1", "--microbatches", "1"]
    args = language_model.argument_parser().parse_args(
        [*plain, "--dtype", "float32", "--save-every", "999"]
    )
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gradtx, "preempted", lambda step: False)
    with lenient():
        expected = language_model.train(
            args, texts.sequences(texts.read_documents(texts.standard_library()), 16)
        )
    losses = logged(out / "tensorboard", "loss")
    np.testing.assert_allclose([losses[step + 1] for step in range(STEPS)], expected, rtol=0.03)
    assert np.mean(expected[-10:]) < 0.6 * expected[0]
    assert logged(out / "tensorboard", "noise_scale")[STEPS] > 0
