"""One of two processes. The second gets SIGTERM before its loop starts, as during a restore."""

import os
import signal
import sys
import time

import gradtx
from tests.worker import join

if __name__ == "__main__":
    port, process = map(int, sys.argv[1:])
    join(port, process)
    if process:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(4)  # JAX looks for the signal once a second
    print("stopped at", next((step for step in range(5001, 5100) if gradtx.preempted(step)), None))
