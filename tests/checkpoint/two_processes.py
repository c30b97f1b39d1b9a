"""One of two processes that test_processes.py starts. It names each check that it passes."""

import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.worker import join

if __name__ == "__main__":
    folder, (port, process) = Path(sys.argv[1]), map(int, sys.argv[2:])
    jax.config.update("jax_num_cpu_devices", 2)
    join(port, process)

    import gradtx
    from gradtx.checkpoint import arrays, writer

    own = {"n": 100 + process, "place": "x" * process, "device": jax.numpy.full(3, process)}
    gradtx.save(folder / "own", own | {"shared": 7})
    like = {"n": 0, "place": "", "device": jax.numpy.full(3, 9), "shared": 0}
    restored = gradtx.restore(folder / "own", like)
    assert (restored.pop("device") == own.pop("device")).all() and restored == own | {"shared": 7}
    print("own")

    with pytest.raises(ValueError, match="the processes give different directories"):
        gradtx.save(folder / f"run_{process}", own)
    with pytest.raises(ValueError, match="the processes give different trees"):
        gradtx.save(folder / "run", {f"w{process}": 1})
    with pytest.raises(ValueError, match="the processes see different checkpoints"):
        gradtx.restore(folder / ["own", "none"][process], like, missing_ok=True)
    with pytest.raises(TypeError, match='"w" is a type'):
        gradtx.save(folder / "run", {"w": [1, int][process]})
    print("different")

    # One name for a folder on each host's own disk.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="do not share"):
        patch.setattr(writer, "VISIBILITY_SECONDS", 0)
        if process:
            patch.setattr(writer.lease, "holder", lambda directory: None)
        gradtx.save(folder / "unshared", own)
    print("unshared")

    def fail(*args):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
        if process:
            patch.setattr(arrays, "write", fail)
        gradtx.save(folder / "own", own, keep=1, background=True)
        gradtx.wait_for_saves()
    assert [each.number for each in gradtx.list_checkpoints(folder / "own")] == [1]
    print("failure")

    def write_after_sigterm(*args, write=arrays.write):
        if process and step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3)  # JAX looks for the signal once a second
        write(*args)

    arrays.write = write_after_sigterm
    dp = gradtx.data_parallel(lambda w, x: ((w - x) ** 2).mean(), gradtx.sgd(0.1))
    state = dp.init(0.0)
    for step in range(1, 200):
        state, _ = jax.block_until_ready(dp.step(state, np.ones(2, np.float32)))
        if (stop := gradtx.preempted(step)) or step == 3:
            gradtx.save(folder / "preempted", state, step=step, background=stop)
        if stop:
            print(f"stopped_{step}")
            break
