"""What a step will cost each device, known before anything is allocated."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from gradtx.base import PyTree
from gradtx.jaxprs.searches import flops
from gradtx.sharding.programs import bytes_between_hosts, bytes_sent, peak_bytes
from gradtx.sharding.topology import host_of
from gradtx.train.accumulated import Report
from gradtx.train.frozen import unfrozen_scope
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.tree import FlatTree

# An array is named from this share of the held memory, or of the peak, on.
_LARGE = 0.01


@dataclasses.dataclass(frozen=True)
class Plan:
    """One device's costs, read from the compiled step. Sizes are in bytes. It prints as a summary.

    Attributes:
        devices: How many there are, and of what kind.
        parameters: The number of parameters.
        held: The state, between steps.
        peak: All that is alive at the worst moment of a step.
        sent: The buffers of one step's collectives, with an all-reduce's counted twice.
        sent_between_hosts: A device's share of those that leave its host or TPU slice.
        capacity: The memory that JAX may use on a device, if that is known.
        replicated: By path, the large arrays of the state that every device holds whole.
        gradient_flops: The arithmetic of the matrix products and convolutions in a step's
            gradient, with what is recomputed.
        optimizer_flops: The same for the optimizer, with any padding and repeated work.
        passes: How often each microbatch goes forward through the model, apart from remats. It is 2
            if the gradient needs a total of the whole batch first, as a contrastive loss's does.
        whole_batch: By the line that makes them, the large arrays that microbatches do not shrink.
    """

    devices: str
    parameters: int
    held: int
    peak: int
    sent: int
    sent_between_hosts: int
    capacity: int | None
    replicated: dict[str, int]
    gradient_flops: int
    optimizer_flops: int
    passes: int
    whole_batch: dict[str, int]

    @property
    def fits(self) -> bool | None:
        """Whether `peak` is within `capacity`, or None if that is unknown."""
        return None if self.capacity is None else self.peak <= self.capacity

    def __str__(self) -> str:
        verdict = "" if self.capacity is None else f"of {_text(self.capacity)}: "
        verdict += {None: "(the device's memory is unknown)", True: "fits", False: "DOES NOT FIT"}[
            self.fits
        ]
        lines = [
            f"{self.parameters:,} parameters on {self.devices}. For each device:",
            f"  held between steps  {_text(self.held)}",
            f"  peak in a step      {_text(self.peak)} {verdict}",
            f"  sent in a step      {_text(self.sent)}",
            f"  gradient's products {_text(self.gradient_flops, 'FLOP')}",
        ]
        if self.optimizer_flops:
            share = self.optimizer_flops / max(self.gradient_flops, 1)
            own = _text(self.optimizer_flops, "FLOP")
            lines.append(f"  optimizer's         {own}, or {share:.1%} of that")
        reason = ", since the gradient needs a total of the whole batch" if self.passes > 1 else ""
        lines.append(f"  forward passes      {self.passes}{reason}")
        lines += _listed("replicated         ", self.replicated)
        lines += _listed("for the whole batch", self.whole_batch)
        return "\n".join(lines)


def _listed(title: str, sizes: dict[str, int]) -> list[str]:
    largest = sorted(sizes.items(), key=lambda item: -item[1])
    lines = [f"  {title} {_text(sum(sizes.values()))} in large arrays:"] if sizes else []
    lines += [f"    {name}  {_text(size)}" for name, size in largest[:5]]
    return lines + ([f"    and {len(largest) - 5} more"] if len(largest) > 5 else [])


def _text(size: int, unit: str = "B") -> str:
    power = min(int(math.log(max(size, 1), 1000)), 3 if unit == "B" else 5)
    return f"{size / 1000**power:,.{1 if power else 0}f} {' kMGTP'[power].strip()}{unit}"


def _capacity(device: Any) -> int | None:
    if device.platform != "cpu" and device in jax.local_devices():
        return (device.memory_stats() or {}).get("bytes_limit")
    # A device that exists only for compiling has this.
    return getattr(device, "device_memory_bytes_limit", None)


def _costs(
    training: Training, state: TrainState, batch: PyTree, loss_args: Any, tx_args: Any
) -> tuple[int, int, Report]:
    """The flops of a step's gradients and of its optimizer on all devices, and a report."""
    # The trial that decides on skipping would count as a second update.
    training = dataclasses.replace(training, skip_nonfinite=False)
    scope = unfrozen_scope(training.tx, state.params, state.opt_state, tx_args)
    reports = []

    def differentiate(state: TrainState, batch: PyTree, loss_args: Any, _: Any) -> None:
        reports.append(training.gradient(state, scope, batch, loss_args)[0].report)

    def count(function: Callable[..., Any]) -> int:
        run = training.on_mesh(lambda *given: (function(*given), ())[1])
        return flops(jax.make_jaxpr(run)(state, batch, loss_args, tx_args))

    gradients = count(differentiate) * (1 if training.sam_radius is None else 2)
    return gradients, count(training.step) - gradients, reports[0]


def plan_of(
    training: Training, compiled: jax.stages.Compiled, state: TrainState, *others: PyTree
) -> Plan:
    """The step's arguments have the shapes and shardings that `compiled` takes."""
    mesh, (gradient, optimizer, report) = training.placement.mesh, _costs(training, state, *others)
    arrays = {"/".join(keys): leaf for keys, leaf in FlatTree(state).arrays().items()}
    sizes = {
        path: math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for path, leaf in arrays.items()
    }
    held, devices = sum(sizes.values()), list(mesh.devices.flat)
    device = next((d for d in devices if d.process_index == jax.process_index()), devices[0])
    whole = [path for path, leaf in arrays.items() if leaf.sharding.is_fully_replicated]
    peak, shares = peak_bytes(compiled), {k: n // mesh.size for k, n in report.whole_arrays}
    return Plan(
        devices=f"{mesh.size} × {device.device_kind}",
        parameters=sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        held=held,
        peak=peak,
        sent=bytes_sent(compiled),
        sent_between_hosts=bytes_between_hosts(compiled, list(map(host_of, devices))),
        capacity=_capacity(device),
        replicated={
            path: sizes[path] for path in whole if mesh.size > 1 and sizes[path] >= _LARGE * held
        },
        gradient_flops=gradient // mesh.size,
        optimizer_flops=optimizer // mesh.size,
        passes=report.passes,
        whole_batch={line: size for line, size in shares.items() if size >= _LARGE * peak},
    )
