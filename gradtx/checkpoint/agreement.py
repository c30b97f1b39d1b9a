"""Steps that all processes take together, and that fail on all if they fail on one.

The messages go through JAX's coordination service. A collective on the devices could not be sent
from a background thread, where it would cross those of the training step.
"""

import itertools
import pickle
from collections.abc import Callable

import jax
import orbax.checkpoint as ocp

# How long a process waits for the slowest. One that dies is noticed sooner, by JAX.
_TIMEOUT_MS = 3_600_000
_KINDS = (FileNotFoundError, PermissionError, TimeoutError, OSError, TypeError, ValueError)
_rounds = itertools.count()


def is_primary() -> bool:
    return jax.process_index() == 0


def on_all[T](step: Callable[[], T], *, gather: bool = True) -> list[T]:
    """Run `step` on every process, and return their results if this one is to `gather` them."""
    if jax.process_count() == 1:
        return [step()]
    client, index = ocp.multihost.get_jax_distributed_client(), jax.process_index()
    number = next(_rounds)
    name = f"gradtx/checkpoint/{number}"

    def posted(topic: str) -> list:
        messages = sorted(client.key_value_dir_get_bytes(f"{name}/{topic}/"))
        return [pickle.loads(message) for _, message in messages]

    try:
        client.key_value_set_bytes(f"{name}/result/{index:08}", pickle.dumps(step()))
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        report = kind(f"{str(error) or repr(error)} (on process {index})")
        client.key_value_set_bytes(f"{name}/error/{index:08}", pickle.dumps(report))
        client.wait_at_barrier(name, _TIMEOUT_MS)
        raise
    client.wait_at_barrier(name, _TIMEOUT_MS)
    if is_primary():
        client.key_value_delete(f"gradtx/checkpoint/{number - 1}/")
    if errors := posted("error"):
        raise errors[0]
    return posted("result") if gather else []


def on_primary[T](step: Callable[[], T]) -> T:
    """Run `step` on process 0, and give every process its result."""
    return on_all(lambda: [step()] if is_primary() else [])[0][0]
