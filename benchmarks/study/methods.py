"""The contenders. All but the recipe warm up, and then fall straight to 0."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks.study.runs import Trainer
from benchmarks.study.workloads import WORKLOADS

FACTORS = (1, 8, 64, 128, 256)


def _rate(peak: Any, length: float, first: Any = 0.0) -> Any:
    warmup = max(length // 10, 1)
    return gradtx.with_warmup(gradtx.linear_schedule(peak, 0.0, length - warmup), warmup, first)


def _sgd(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    return gradtx.sgd(_rate(rate, trainer.steps), b1)


def _linearly_scaled(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    growth = trainer.batch_size / trainer.workload.base_batch
    return gradtx.sgd(_rate(growth * rate, trainer.steps, first=rate), b1)


def _adascale(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    # Left to its own pace, AdaScale would take more epochs than the others get.
    schedule, base = _rate(rate, trainer.steps * trainer.batch_size), trainer.workload.base_batch
    return gradtx.count_examples(lambda seen: gradtx.adascale(schedule(seen), base, b1))


def _lars(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    schedule = _rate(rate, trainer.steps)
    return gradtx.lars(schedule, trust_coefficient=0.01, momentum=b1, exclude=gradtx.vectors)


def _lamb(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    return gradtx.lamb(_rate(rate, trainer.steps), b1, b2, exclude=gradtx.vectors)


def rival(build: Callable[..., Any], library: Any = optax) -> Callable[..., Any]:
    """An optimizer after clipping. `decay` is `ηλT`, and `warmup` a share of the run."""

    def tuned(
        trainer: Trainer, rate: Any, b1: Any, b2: Any, decay: Any, clip: Any, warmup: Any
    ) -> Any:
        steps, rise = trainer.steps, warmup * trainer.steps

        def schedule(step: Any) -> Any:
            return rate * jnp.minimum((step + 1) / (rise + 1), (steps - step) / (steps - rise))

        tx = build(schedule, b1, b2, decay / (rate * steps), lambda params: trainer.axes)
        return library.chain(library.clip_by_global_norm(clip), tx)

    return tuned


def adamw(rate: Any, b1: Any, b2: Any, decay: Any, axes: Any, library: Any = optax) -> Any:
    def matrices(params: Any) -> Any:
        return jax.tree.map(lambda each: each.kind != "vector", axes(params))

    return library.adamw(rate, b1, b2, 1e-12, weight_decay=decay, mask=matrices)


def _muon(hidden_only: bool) -> Callable[..., Any]:
    def numbers(each: gradtx.Axes) -> Any:
        is_muons = each.kind == "matrix" if hidden_only else each.kind != "vector"
        return optax.contrib.MuonDimensionNumbers(each.inputs, each.outputs) if is_muons else None

    return lambda rate, b1, b2, decay, axes: optax.contrib.muon(
        rate,
        beta=b1,
        eps=1e-12,
        weight_decay=decay,
        adam_b1=b1,
        adam_b2=b2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(numbers, axes(params)),
    )


def recipe(trainer: Trainer, **overrides: Any) -> Any:
    return gradtx.large_batch_optimizer(trainer.batch_size, trainer.steps, **overrides)


@dataclasses.dataclass(frozen=True)
class Method:
    """A kind of optimizer, and where its settings come from.

    Attributes:
        factors: The multiples of the base batch at which it runs.
        first_rate: Where the search starts at the base batch. With None there is no search.
        is_rival: Whether the search covers weight decay, clipping and warm-up too.
        settings_from: The method whose best settings at the base batch this one takes.
        share: How much of the workload's epochs it gets.
        workloads: Where it runs; by default everywhere.
    """

    build: Callable[..., Any]
    factors: tuple[int, ...]
    first_rate: float | None = None
    is_rival: bool = False
    settings_from: str | None = None
    needs_noise: bool = False
    share: float = 1.0
    workloads: tuple[str, ...] = tuple(WORKLOADS)


_TEXT, _FIRST = ("transformer", "wide", "llama"), ("transformer", "mlp", "convnet")
_LARGER = (8, 64, 256)
METHODS = {
    "Recipe": Method(recipe, FACTORS),
    "Recipe with Shampoo": Method(
        functools.partial(recipe, method="shampoo"), (64, 128, 256), workloads=_TEXT
    ),
    "Recipe with Shampoo in half the steps": Method(
        functools.partial(recipe, method="shampoo"), (64,), share=0.5, workloads=_TEXT
    ),
    "Recipe with Muon": Method(
        functools.partial(recipe, method="muon"), (64,), workloads=("vit", "diffusion")
    ),
    "Optax AdamW": Method(rival(adamw), (1, 64), 0.004, True),
    "Optax Muon": Method(rival(_muon(hidden_only=True)), (64,), 0.004, True),
    "Optax Muon on all matrices": Method(
        rival(_muon(hidden_only=False)), (64,), 0.004, True, workloads=("transformer", "llama")
    ),
    "LAMB": Method(_lamb, (1, *_LARGER), 0.005, workloads=_FIRST),
    "LARS": Method(_lars, (1, *_LARGER), 0.1, workloads=_FIRST),
    "SGD": Method(_sgd, (1,), 0.05, workloads=_FIRST),
    "SGD with the linear rule": Method(
        _linearly_scaled, _LARGER, settings_from="SGD", workloads=_FIRST
    ),
    "AdaScale": Method(_adascale, _LARGER, settings_from="SGD", needs_noise=True, workloads=_FIRST),
}
