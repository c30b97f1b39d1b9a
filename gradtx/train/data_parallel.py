"""`data_parallel`: the whole large-batch step in one call."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
from jax.sharding import Mesh

from gradtx.base import AnyTransform, checks
from gradtx.combinators.bad_steps import SpikeFactor
from gradtx.combinators.chain import chain
from gradtx.engine import as_stage, as_transform
from gradtx.optimizers.gradient_noise import NoiseTracker, track_noise
from gradtx.precision.loss_scaling import LossScaling
from gradtx.sharding.mesh import data_axes
from gradtx.sharding.topology import hybrid_mesh, in_network_order
from gradtx.train.objective import Objective
from gradtx.train.placing import Trainings
from gradtx.train.trainer import DataParallel
from gradtx.tree.shards import as_axes


def _count_or_auto(name: str, value: Any) -> Any:
    return (
        checks.one_of(name, value, ["auto"])
        if isinstance(value, str)
        else checks.count(name, value)
    )


@checks.checked
def data_parallel(
    loss_fn: Callable[..., Any],
    tx: AnyTransform,
    mesh: Mesh | None = None,
    microbatches: Annotated[int | Literal["auto"], _count_or_auto] = 1,
    weight_fn: Callable[..., Any] | None = None,
    shard: Literal["none", "state", "params"] = "state",
    noise_scale: bool = False,
    *,
    has_aux: bool = False,
    axis_name: Any = None,
    shard_over: Any = None,
    span_devices: bool | None = None,
    loss_per_microbatch: bool = False,
    explicit_sharding: bool = False,
    skip_nonfinite: bool = True,
    max_skips: checks.Count = 50,
    spike_factor: SpikeFactor | None = None,
    loss_scaling: LossScaling = LossScaling(),  # noqa: B008 (it is immutable)
    sam_radius: checks.NonNegative | None = None,
) -> DataParallel:
    """Train on all devices, with the result of one device on the whole batch.

    Sources: [Rajbhandari et al., 2019, for ZeRO](https://arxiv.org/abs/1910.02054) and
    [Foret et al., 2021, for SAM](https://arxiv.org/abs/2010.01412).

    Args:
        loss_fn: `loss_fn(params, batch)` returns the loss of the whole batch, which it sees as
            global arrays. With a model state or `has_aux` it returns a tuple: the loss, the state,
            then `aux`. The loss may be a dict of terms, whose sum is minimised.
        tx: Any transform, gradtx's or Optax's, but no line search. It gets the batch's loss and
            weight as the keywords `value` and `weight`.
        mesh: The devices; by default all of them, on one axis.
        microbatches: Into how many parts each device cuts its examples, to save memory. The result
            is still the whole batch's. A model whose layers mix examples is refused. With "auto",
            it is the fewest with which the compiled step fits the device.
        weight_fn: `weight_fn(batch)` counts a batch, such as its unmasked tokens; by default, its
            examples. The optimizer gets that count, and the noise scale and `loss_per_microbatch`
            weigh microbatches by it. For a dict of terms it may return a dict with the same keys.
        shard: What to shard: nothing, the optimizer's state (ZeRO), or the parameters too (FSDP).
        noise_scale: Whether to measure the gradient's noise between devices and microbatches, and
            report a smoothed `noise_scale`. Unless `tx` tracks the noise itself, the optimizer
            becomes `chain(track_noise(), tx)`.
        has_aux: Whether `loss_fn` returns auxiliary outputs. They are the whole batch's too.
        axis_name: The mesh's data axis, or a tuple of them. By default it is "data", or with
            `shard_over` it is `("host", "local")`.
        shard_over: For hybrid sharding (HSDP), the data axis or axes over which `shard="params"`
            shards the weights. They are replicated over the other data axes, which the gradient
            crosses once a step. The optimizer's state is still sharded over all. With no mesh,
            pass "local", for the devices of one host or TPU slice.
        span_devices: With False, you ask for the mean of each device's own loss, inside
            `shard_map`. With True, each microbatch is one array over all devices, at the cost of
            a gradient reduction for each. That is the default with BatchNorm or FSDP.
        loss_per_microbatch: Whether you ask for the weighted mean of the microbatches' own losses,
            in place of the whole batch's loss. Each spans all devices.
        explicit_sharding: Whether the loss is written for the mesh's Explicit axes, with
            `out_sharding=` or `reshard`. Otherwise it runs with all axes Auto.
        skip_nonfinite: Whether a step changes nothing but the counters if its gradient or model
            state is not finite, or its weight is 0. Turning this off turns loss scaling off too.
        max_skips: After this many skipped steps in a row, `step` raises.
        spike_factor: If given, also skip finite spikes, as `gradtx.skip_nonfinite` does.
        loss_scaling: The bounds and pace of the loss scale, for a loss that computes in float16.
        sam_radius: `ρ` for sharpness-aware minimisation: step from `w` with the gradient at
            `w + ρg/‖g‖`, where `g` is the whole batch's. A step then takes two gradients.

    Examples:
        >>> dp = gradtx.data_parallel(lambda w, x: jnp.mean((w - x) ** 2), gradtx.sgd(0.5))
        >>> state, metrics = dp.step(dp.init(0.0), np.full(8 * jax.device_count(), 3.0))
        >>> float(metrics["loss"]), float(state.params)
        (9.0, 3.0)
    """
    stage = as_stage("tx", tx)
    if noise_scale and not stage.holds(NoiseTracker):
        stage = as_stage("tx", chain(track_noise(), tx))
    over = as_axes(shard_over)
    checks.require(shard == "params" or not over, 'shard_over needs shard="params".')
    if axis_name is None:
        axis_name = ("host", "local") if over else "data"
    if mesh is None and over:
        mesh = hybrid_mesh()
    elif mesh is None:
        checks.require(
            len(as_axes(axis_name)) == 1,
            f"axis_name={axis_name!r} must be one name, since the default mesh has one axis. To "
            "use several, pass a mesh that has them.",
        )
        mesh = Mesh(in_network_order(jax.devices()), as_axes(axis_name))
    if not isinstance(loss_scaling, LossScaling):
        raise TypeError(f"data_parallel: loss_scaling must be a LossScaling, not {loss_scaling!r}.")
    checks.require(
        skip_nonfinite or spike_factor is None,
        "spike_factor needs skip_nonfinite=True, since it works by skipping steps.",
    )
    axes = data_axes(mesh, axis_name)
    checks.require(
        set(over) <= set(axes),
        f"shard_over={shard_over!r} is not among the data axes {axes}. Add it to axis_name.",
    )
    by_part = {
        "loss_per_microbatch": loss_per_microbatch,
        "span_devices=False": span_devices is False,
        "noise_scale": noise_scale,
    }
    for option, is_given in by_part.items():
        checks.require(
            not is_given or microbatches != "auto",
            f'with {option}, results depend on the number of microbatches, so it cannot be "auto". '
            "Pass a number.",
        )
    objective = Objective(
        caller=checks.caller(),
        loss_fn=loss_fn,
        weight_fn=weight_fn,
        has_aux=has_aux,
        microbatches=1 if microbatches == "auto" else microbatches,
        is_auto=microbatches == "auto",
        loss_per_microbatch=loss_per_microbatch,
        span_devices=span_devices,
        explicit_sharding=explicit_sharding,
        mesh=mesh.abstract_mesh,
        axes=axes,
        measures_noise=noise_scale,
    )
    trainings = Trainings(
        objective,
        as_transform(stage),
        mesh,
        state_axes=() if shard == "none" else axes,
        param_axes=(over or axes) if shard == "params" else (),
        skip_nonfinite=skip_nonfinite,
        spike_factor=spike_factor,
        loss_scaling=loss_scaling,
        sam_radius=sam_radius,
    )
    return DataParallel(trainings, max_skips if skip_nonfinite else None)
