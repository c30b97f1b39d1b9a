"""Carrying an optimizer's settings from one batch size to another."""

import difflib
import inspect
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from gradtx.base import checks
from gradtx.optimizers.adafactor import adafactor
from gradtx.optimizers.adagrad import adagrad
from gradtx.optimizers.adam import adam, adamw
from gradtx.optimizers.muon import muon
from gradtx.optimizers.rmsprop import rmsprop
from gradtx.optimizers.sgd import nesterov, sgd
from gradtx.optimizers.shampoo import shampoo
from gradtx.optimizers.trust_ratio import lamb, lars

# The power of the batch's growth by which each rule multiplies the learning rate.
RATE_POWERS = {"linear": 1.0, "sqrt": 0.5, "sde": 0.5}

_DECAY_OF_RATE = {"learning_rate": "weight_decay", "adam_learning_rate": "adam_weight_decay"}
_AVERAGES = ("b1", "b2", "decay", "beta", "adam_b1", "adam_b2")
_EPSILON_POWERS = {"eps": -0.5, "eps_root": -1.0, "adam_eps_root": -1.0}
_STEPS = ("warmup_steps", "decay_steps", "total_steps")
# Arguments that give away whose settings these are.
_OF_LAYERWISE = {"trust_coefficient", "trust_ratio_mask", "denominator", "min_ratio", "max_ratio"}
_OF_EPS_IN_SQRT = {"decay", "centered", "initial_scale", "initial_accumulator_value"}


def _arguments(*optimizers: Any) -> set[str]:
    return {name for each in optimizers for name in inspect.signature(each).parameters}


_SDE_KEYS = {*_STEPS} | _arguments(sgd, nesterov, adagrad, rmsprop, adam, adamw, lars, lamb, muon)
_KEYS = _SDE_KEYS | _arguments(adafactor, shampoo)


@checks.checked
def rescale(
    settings: Mapping[str, Any],
    from_batch: checks.Positive,
    to_batch: checks.Positive,
    rule: Literal["linear", "sqrt", "sde"] = "sqrt",
    *,
    max_learning_rate: checks.Limit | None = None,
    keep_warmup_steps: bool = False,
    layerwise: bool = False,
) -> dict[str, Any]:
    """Settings for a batch `κ` times as large, over the same number of examples.

    | `rule` | For | `η` | `λ` | `β₁`, `β₂` | `ε` | Steps |
    |---|---|---|---|---|---|---|
    | `"linear"` | SGD | `κη` | same | same | same | `/κ` |
    | `"sqrt"` | Adam, Adafactor, Muon, Shampoo | `√κ·η` | `√κ·λ` | same | same | `/κ` |
    | `"sde"` | Adam, RMSProp | `√κ·η` | `√κ·λ` | `β^κ` | `ε/√κ` | `/κ` |

    `λ` keeps the decay for each example, `ηλ/B`, as it was, also when the learning rate is capped.
    It raises a ValueError rather than return settings that cannot train. An `ε` under the root, as
    RMSProp's is by default, is divided by `κ`. Adafactor's `weight_decay_rate` has no factor `η`,
    so it grows by `κ`. Only what you list is scaled, so list the defaults too.

    Args:
        settings: Any of the optimizers' arguments, as numbers and not schedules, and
            `warmup_steps`, `decay_steps` and `total_steps`. The result has the same keys.
        from_batch: The batch size for which they were tuned.
        to_batch: The new one.
        rule: How to scale.
        max_learning_rate: A cap on the new learning rate, such as half of
            `max_stable_learning_rate`.
        keep_warmup_steps: Whether the warm-up keeps its length in steps, and not in examples.
        layerwise: Whether the settings are for LARS or LAMB, whose `λ` stays as it is. An
            argument that only they have, such as `trust_coefficient`, says so too.

    Examples:
        >>> gradtx.rescale({"learning_rate": 0.001, "total_steps": 8000}, 256, 4096, "sqrt")
        {'learning_rate': 0.004, 'total_steps': 500}
    """
    _check_keys(settings)
    checks.require(
        rule != "sde" or settings.keys() <= _SDE_KEYS,
        'rule="sde" does not apply to Adafactor or Shampoo. Use rule="sqrt".',
    )
    growth = float(to_batch / from_batch)
    cap = math.inf if max_learning_rate is None else float(max_learning_rate)
    given = {key: value for key, value in settings.items() if value is not None}
    new = dict(settings)
    layerwise = layerwise or bool(given.keys() & _OF_LAYERWISE)
    new |= _rates(given, growth, RATE_POWERS[rule], cap, layerwise)
    new |= _steps(given, growth, keep_warmup_steps) | _adafactor(given, growth)
    for key in given.keys() & _AVERAGES:
        decay = checks.decay(key, given[key])
        if rule == "sde":
            new[key] = decay**growth
            checks.require(
                np.float32(new[key]) < 1,
                f'{key} would round to 1, and its average would never move. Use rule="sqrt".',
            )
    in_sqrt = given.get("eps_in_sqrt", bool(given.keys() & _OF_EPS_IN_SQRT))
    for key in given.keys() & _EPSILON_POWERS:
        epsilon = checks.non_negative(key, given[key])
        if rule == "sde":
            new[key] = epsilon * growth ** (-1 if in_sqrt else _EPSILON_POWERS[key])
    return new


def _check_keys(settings: Mapping[str, Any]) -> None:
    if not isinstance(settings, Mapping):
        raise TypeError(f"rescale: settings must be a dict, not {settings!r}.")
    for key, value in settings.items():
        if key not in _KEYS:
            alike = difflib.get_close_matches(str(key), _KEYS, n=1)
            raise ValueError(
                f"rescale: {key!r} is no optimizer's argument that it knows how to scale. "
                f"Use their names, such as {(alike or ['learning_rate'])[0]!r}."
            )
        if callable(value) and key in (*_DECAY_OF_RATE, *_DECAY_OF_RATE.values()):
            raise TypeError(
                f"rescale: {key} is a schedule. Pass its peak, warmup_steps and total_steps, "
                "and build the schedule from the result."
            )


def _rates(
    given: dict[str, Any], growth: float, power: float, cap: float, layerwise: bool
) -> dict[str, float]:
    new = {}
    rate, factor = 0.0, growth**power
    for rate_key, decay_key in _DECAY_OF_RATE.items():
        # Muon's Adam has the main learning rate unless it is given one.
        if rate_key in given:
            old = checks.positive(rate_key, given[rate_key])
            rate = new[rate_key] = min(old * growth**power, cap)
            factor = growth**power if rate < cap else cap / old
        if decay_key in given and not layerwise:
            new[decay_key] = checks.non_negative(decay_key, given[decay_key]) * (growth / factor)
            checks.require(
                rate * new[decay_key] < 1,
                f"the learning rate {rate:.3g} times {decay_key}={new[decay_key]:.3g} would erase "
                "the weights in one step. Use a smaller to_batch, or less decay.",
            )
    return new


def _adafactor(given: dict[str, Any], growth: float) -> dict[str, float]:
    new = {}
    if "weight_decay_rate" in given:
        decay = checks.non_negative("weight_decay_rate", given["weight_decay_rate"]) * growth
        checks.require(decay < 1, f"weight_decay_rate={decay:.3g} would erase the weights.")
        new["weight_decay_rate"] = decay
    if "decay_offset" in given:
        new["decay_offset"] = round(checks.finite("decay_offset", given["decay_offset"]) / growth)
    return new


def _steps(given: dict[str, Any], growth: float, keep_warmup: bool) -> dict[str, int]:
    new = {}
    for key in given.keys() & {"decay_steps", "total_steps"}:
        steps = checks.count(key, given[key]) / growth
        checks.require(steps >= 1, f"{key} would be under one step. Use a smaller to_batch.")
        new[key] = round(steps)
    if "warmup_steps" in given:
        warmup = checks.count("warmup_steps", given["warmup_steps"], 0)
        new["warmup_steps"] = warmup if keep_warmup else max(round(warmup / growth), min(warmup, 1))
        checks.require(
            new["warmup_steps"] < new.get("total_steps", math.inf),
            f"a warm-up of {new['warmup_steps']} steps would fill the run of "
            f"{new.get('total_steps')}. Use a smaller to_batch, or a shorter warm-up.",
        )
    return new
