"""What a step will cost each device, known before anything is allocated."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from gradtx.base import PyTree
from gradtx.jaxprs.searches import flops, kernels_in
from gradtx.sharding.mesh import bytes_on_device
from gradtx.sharding.programs import bytes_between_hosts, bytes_sent, peak_bytes
from gradtx.sharding.topology import host_of
from gradtx.train.accumulated import Report
from gradtx.train.advice import best_change
from gradtx.train.frozen import unfrozen_scope
from gradtx.train.refreshing import Refresh
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.tree import FlatTree

# An array is named from this share of the held memory, or of the peak, on.
_LARGE = 0.01
# The share of a GPU's memory that JAX takes by default.
_DEFAULT_SHARE = 0.75


@dataclasses.dataclass(frozen=True)
class Plan:
    """One device's costs, read from the compiled step. Sizes are in bytes. It prints as a summary.

    Attributes:
        devices: How many there are, and of what kind.
        parameters: The number of parameters.
        microbatches: How many each device runs, also where that was "auto".
        held: The state, between steps.
        accumulators: The sum of the microbatches' gradients, or 0 with one microbatch.
        peak: All that is alive at the worst moment of a step, with `held` and `accumulators`.
        sent: The buffers of one step's collectives, with an all-reduce's counted twice.
        sent_between_hosts: A device's share of those that leave its host or TPU slice.
        capacity: The memory that JAX may use on a device, if that is known.
        replicated: By path, the large arrays of the state that every device holds whole.
        gradient_flops: The arithmetic of the matrix products and convolutions in a step's
            gradient, with what is recomputed.
        optimizer_flops: The same for the optimizer, with any padding and repeated work, and with
            a step's share of whitened Muon's refresh.
        optimizer_share: Those over the gradient's, with each product weighted by the time that an
            H100's peak rate for its precision implies. It is no measured time.
        passes: How often each microbatch goes forward through the model, apart from remats. It is 2
            if the gradient needs a total of the whole batch first, as a contrastive loss's does.
        whole_batch: By the line that makes them, the large arrays that microbatches do not shrink.
        uncounted: The kinds of kernel, such as cuDNN's attention, that the flops leave out.
        advice: If the step does not fit, the change that would help most. For compile-only
            devices, it also says if the step needs more memory than JAX takes by default.
    """

    devices: str
    parameters: int
    microbatches: int
    held: int
    accumulators: int
    peak: int
    sent: int
    sent_between_hosts: int
    capacity: int | None
    replicated: dict[str, int]
    gradient_flops: int
    optimizer_flops: int
    optimizer_share: float
    passes: int
    whole_batch: dict[str, int]
    uncounted: tuple[str, ...]
    advice: str | None

    @property
    def fits(self) -> bool | None:
        """Whether `peak` is within `capacity`, or None if that is unknown."""
        return None if self.capacity is None else self.peak <= self.capacity

    def __str__(self) -> str:
        verdict = "" if self.capacity is None else f"of {_text(self.capacity)}: "
        verdict += {None: "(the device's memory is unknown)", True: "fits", False: "DOES NOT FIT"}[
            self.fits
        ]
        rest, within = (
            self.peak - self.held - self.accumulators,
            self.sent - self.sent_between_hosts,
        )
        left_out = f", without the kernels {', '.join(self.uncounted)}" if self.uncounted else ""
        lines = [
            f"{self.parameters:,} parameters on {self.devices}. For each device:",
            f"  microbatches        {self.microbatches}",
            f"  peak in a step      {_text(self.peak)} {verdict}",
            f"    held between steps  {_text(self.held)}",
            f"    accumulators        {_text(self.accumulators)}",
            f"    the rest            {_text(rest)}",
            f"  sent in a step      {_text(self.sent)}",
            f"    within a host       {_text(within)}",
            f"    between hosts       {_text(self.sent_between_hosts)}",
            f"  gradient's products {_text(self.gradient_flops, 'FLOP')}{left_out}",
        ]
        if self.optimizer_flops:
            share = self.optimizer_flops / max(self.gradient_flops, 1)
            own = _text(self.optimizer_flops, "FLOP")
            lines.append(f"  optimizer's         {own}, or {share:.1%} of that")
            lines.append(f"    by peak rates       {self.optimizer_share:.1%}")
        reason = ", since the gradient needs a total of the whole batch" if self.passes > 1 else ""
        lines.append(f"  forward passes      {self.passes}{reason}")
        lines += _listed("replicated         ", self.replicated)
        lines += _listed("for the whole batch", self.whole_batch)
        return "\n".join(lines + ([self.advice] if self.advice else []))


def _listed(title: str, sizes: dict[str, int]) -> list[str]:
    largest = sorted(sizes.items(), key=lambda item: -item[1])
    lines = [f"  {title} {_text(sum(sizes.values()))} in large arrays:"] if sizes else []
    lines += [f"    {name}  {_text(size)}" for name, size in largest[:5]]
    return lines + ([f"    and {len(largest) - 5} more"] if len(largest) > 5 else [])


def _text(size: int, unit: str = "B") -> str:
    power = min(int(math.log(max(size, 1), 1000)), 3 if unit == "B" else 5)
    return f"{size / 1000**power:,.{1 if power else 0}f} {' kMGTP'[power].strip()}{unit}"


def capacity_of(mesh: Mesh) -> int | None:
    """The memory that JAX may use on one of this process's devices, if that is known."""
    device = _own_device(mesh)
    if device.platform != "cpu" and device in jax.local_devices():
        return (device.memory_stats() or {}).get("bytes_limit")
    # A device that exists only for compiling has this.
    return getattr(device, "device_memory_bytes_limit", None)


def _own_device(mesh: Mesh) -> Any:
    devices = list(mesh.devices.flat)
    return next((x for x in devices if x.process_index == jax.process_index()), devices[0])


def _traced(
    training: Training, state: TrainState, batch: PyTree, loss_args: Any, tx_args: Any
) -> tuple[Any, Any, Report]:
    """The programs of a gradient and of a whole step, and a report on the loss."""
    # The trial that decides on skipping would count as a second update.
    training = dataclasses.replace(training, skip_nonfinite=False)
    reports = []

    def differentiate(state: TrainState, batch: PyTree, loss_args: Any, tx_args: Any) -> None:
        scope = unfrozen_scope(training.tx, state.params, state.opt_state, tx_args)
        reports.append(training.gradient(state, scope, batch, loss_args)[0].report)

    def program(function: Callable[..., Any]) -> Any:
        run = training.on_mesh(lambda *given: (function(*given), ())[1])
        return jax.make_jaxpr(run)(state, batch, loss_args, tx_args)

    return program(differentiate), program(training.step), reports[0]


def _a_step(count: Callable[[Any], int], programs: list[tuple[Any, float]]) -> int:
    return sum(round(count(program) * runs) for program, runs in programs)


def plan_of(training: Training, state: TrainState, batch: PyTree, *keywords: PyTree) -> Plan:
    """The plan for arguments of these shapes and shardings."""
    compiled, mesh = training.lower(state, batch, *keywords).compile(), training.placement.mesh
    gradient, step, report = _traced(training, state, batch, *keywords)
    arrays = {"/".join(keys): leaf for keys, leaf in FlatTree(state).arrays().items()}
    sizes = {path: bytes_on_device(leaf) for path, leaf in arrays.items()}
    held, peak, capacity = sum(sizes.values()), peak_bytes(compiled), capacity_of(mesh)
    # The programs, each with how often a step runs it.
    gradients = [(gradient, 1.0 if training.sam_radius is None else 2.0)]
    programs, sent = [(step, 1.0)], [(compiled, 1.0)]
    if training.whitened:
        refresh = Refresh(training)
        traced = refresh.jitted.trace(jax.tree.leaves(state), batch, keywords[0])
        programs.append((traced.jaxpr, 1 / refresh.every))
        sent.append((traced.lower().compile(), 1 / refresh.every))
        peak = refresh.peak(state, batch, keywords[0], peak)
    hosts = list(map(host_of, mesh.devices.flat))
    weighted = functools.partial(flops, is_weighted=True)
    whole = [path for path, leaf in arrays.items() if leaf.sharding.is_fully_replicated]
    shares = {line: size // mesh.size for line, size in report.whole_arrays}
    advice, is_compile_only = None, _own_device(mesh) not in jax.local_devices()
    if capacity is not None and peak > capacity:
        change, saved = best_change(training, state, batch, report, peak, peak - capacity)
        advice = (
            f"It needs {_text(peak - capacity)} less. What helps most is to {change}, which frees "
            f"up to {_text(saved)}."
        )
    elif capacity and is_compile_only and peak > _DEFAULT_SHARE * capacity:
        advice = (
            f"It needs {peak / capacity:.1%} of the GPU's memory, and JAX uses "
            f"{_DEFAULT_SHARE:.0%} by default. Raise XLA_PYTHON_CLIENT_MEM_FRACTION, but leave "
            "room for NCCL's buffers."
        )
    return Plan(
        devices=f"{mesh.size} × {_own_device(mesh).device_kind}",
        parameters=sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        microbatches=training.objective.microbatches,
        held=held,
        accumulators=report.accumulators,
        peak=peak,
        sent=_a_step(bytes_sent, sent),
        sent_between_hosts=_a_step(lambda each: bytes_between_hosts(each, hosts), sent),
        capacity=capacity,
        replicated={
            path: sizes[path] for path in whole if mesh.size > 1 and sizes[path] >= _LARGE * held
        },
        gradient_flops=_a_step(flops, gradients) // mesh.size,
        optimizer_flops=(_a_step(flops, programs) - _a_step(flops, gradients)) // mesh.size,
        optimizer_share=_a_step(weighted, programs) / max(_a_step(weighted, gradients), 1) - 1,
        passes=report.passes,
        whole_batch={line: size for line, size in shares.items() if size >= _LARGE * peak},
        uncounted=kernels_in(gradient),
        advice=advice,
    )
