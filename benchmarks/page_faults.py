"""How much of the gain on a CPU comes from avoiding page faults. It needs Linux with glibc."""

import json
import os
import platform
import subprocess
import sys

import jax

from benchmarks.contenders import measure
from benchmarks.timing import machine, ratio_text, table

# With these, malloc keeps all the memory that it has ever been given.
KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


def measured_with(environment: dict[str, str], method: str) -> str:
    command = [sys.executable, "-m", "benchmarks.page_faults", method]
    output = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, check=True
    )
    return ratio_text(json.loads(output.stdout))


def main() -> None:
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        print("Not measured: this needs a CPU backend and glibc.")
        return
    rows = [
        [f"bert: {method}", measured_with({}, method), measured_with(KEEP_MEMORY, method)]
        for method in ("lars", "lamb")
    ]
    print(f"Measured on {machine()}.\n")
    print(table(["Step", "Optax ÷ gradtx", "The same, with no page faults"], rows))


if __name__ == "__main__":
    if len(sys.argv) > 1 and sys.argv[1] in ("lars", "lamb"):
        print(
            json.dumps(
                measure("bert", sys.argv[1], "float32", 9)["libraries"]["optax"]["over_gradtx"]
            )
        )
    else:
        main()
