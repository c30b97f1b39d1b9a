"""The contenders. All but the recipe warm up for a tenth of the run, then fall straight to 0."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gradtx
from benchmarks.study.runs import Trainer

FACTORS = (1, 8, 64, 256)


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


def _adam(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    return gradtx.adam(_rate(rate, trainer.steps), b1, b2)


def _lars(exclude: Any) -> Callable[..., Any]:
    return lambda trainer, rate, b1, b2: gradtx.lars(
        _rate(rate, trainer.steps), trust_coefficient=0.01, momentum=b1, exclude=exclude
    )


def _lamb(exclude: Any) -> Callable[..., Any]:
    return lambda trainer, rate, b1, b2: gradtx.lamb(
        _rate(rate, trainer.steps), b1, b2, exclude=exclude
    )


def _muon(trainer: Trainer, rate: Any, b1: Any, b2: Any) -> Any:
    return gradtx.muon(
        _rate(rate, trainer.steps),
        beta=b1,
        adam_b1=b1,
        adam_b2=b2,
        consistent_rms=0.2,
    )


def _recipe(**overrides: Any) -> Callable[..., Any]:
    return lambda trainer: gradtx.large_batch_optimizer(
        trainer.batch_size, trainer.steps, **overrides
    )


@dataclasses.dataclass(frozen=True)
class Method:
    """A kind of optimizer, and where its settings come from.

    Attributes:
        first_rate: Where the search starts at the base batch. With None there is no search.
        settings_from: The method whose best settings at the base batch this one takes.
        factors: The multiples of the base batch at which it runs; by default all.
    """

    build: Callable[..., Any]
    first_rate: float | None = None
    settings_from: str | None = None
    factors: tuple[int, ...] = FACTORS
    needs_noise: bool = False


METHODS = {
    "Adam": Method(_adam, 0.002),
    "Recipe": Method(_recipe()),
    "LAMB": Method(_lamb(gradtx.vectors), 0.005),
    "Muon": Method(_muon, 0.002),
    "LARS": Method(_lars(gradtx.vectors), 0.1),
    "SGD": Method(_sgd, 0.05, factors=(1,)),
    "SGD, same rate": Method(_sgd, settings_from="SGD", factors=FACTORS[1:]),
    "SGD, linear rule": Method(_linearly_scaled, settings_from="SGD", factors=FACTORS[1:]),
    "AdaScale": Method(_adascale, settings_from="SGD", factors=FACTORS[1:], needs_noise=True),
    "Recipe with AdamW": Method(_recipe(method="adamw"), factors=(64,)),
    "LAMB, none excluded": Method(_lamb(None), 0.005, factors=(64,)),
    "LARS, none excluded": Method(_lars(None), 0.1, factors=(64,)),
}
