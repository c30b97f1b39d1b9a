"""Optax's name, Optax's arguments and Optax's numbers."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests.trees import assert_close, gradients, lenient, random_tree, train

SHARED = sorted(
    name
    for name in gradtx.__all__
    if hasattr(optax, name) and inspect.isfunction(getattr(gradtx, name))
)
RATE = optax.linear_schedule(0.05, 0.01, 20)
DECAY = optax.linear_schedule(0.0, 0.5, 10)
MASK = {"dense": {"kernel": True, "bias": False}, "gain": False}
PREFIX_MASK = {"dense": False, "gain": True}


def matrices(tree):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)


TRANSFORMS = {
    "sgd": [(0.1,), (RATE, 0.9), (RATE, 0.9, True), (0.1, None, True)],
    "adagrad": [(RATE,), (0.1, 0.0, 1e-2)],
    "rmsprop": [
        (RATE,),
        (RATE, 0.8, 1e-2, 0.5, False),
        (RATE, 0.8, 1e-2, 0.5, True, True, 0.7, True),
        (RATE, 0.8, 1e-2, 0.1, False, True, None, False, True),
        (RATE, 0.8, 1e-2, 0.0, True, False, 0.7, False, True),
    ],
    "adam": [(RATE,), (0.01, 0.5, 0.9, 1e-2, 1e-1), (RATE, {"nesterov": True})],
    "adamw": [
        (RATE,),
        (RATE, 0.5, 0.9, 1e-2, 1e-1, None, 0.3, matrices),
        (RATE, {"weight_decay": DECAY, "mask": MASK, "nesterov": True}),
    ],
    "adafactor": [
        (RATE,),
        (None, 4, 0.5, -3, False, None),
        (RATE, 4, 0.8, 0, True, 0.5, 0.9, jnp.float32, DECAY, 1e-2, True, MASK),
        (0.01, 4, {"factored": False}),
    ],
    "lars": [(RATE,), (RATE, 0.2, MASK, 0.1, 0.05, PREFIX_MASK, 0.7, True), (1.0, DECAY, matrices)],
    "lamb": [(RATE,), (RATE, 0.5, 0.9, 1e-2, 1e-1, 0.3, matrices), (0.01, {"weight_decay": DECAY})],
    "trace": [(0.9,), (0.5, True), (1.0,)],
    "ema": [(0.9,), (0.5, False)],
    "scale_by_rss": [(), (0.0, 0.1)],
    "scale_by_rms": [(), (0.5, 0.1, 1.0, False, True)],
    "scale_by_adam": [(), (0.0, 0.9, 0.1, 0.1), ({"nesterov": True},)],
    "scale_by_trust_ratio": [(), (3.0, 0.1, 0.5)],
    "add_decayed_weights": [(), (0.1,), (DECAY, PREFIX_MASK)],
    "clip": [(0.5,)],
    "clip_by_global_norm": [(3.0,)],
    "scale": [(-0.3,)],
    "scale_by_schedule": [(RATE,)],
    "scale_by_learning_rate": [(), (0.1,), (RATE, {"flip_sign": False})],
    "freeze": [(MASK,), (PREFIX_MASK,), (True,)],
    "chain": [(optax.clip(1.0), optax.adam(RATE))],
    "masked": [(optax.lamb(RATE), MASK), (optax.clip_by_global_norm(1.0), matrices)],
    "partition": [
        ({"a": optax.adam(RATE), "b": optax.sgd(0.1)}, {"dense": "a", "gain": "b"}),
        ({True: optax.lamb(RATE), False: optax.set_to_zero()}, matrices),
    ],
}
CYCLE = {"init_value": 0.1, "peak_value": 1.0, "warmup_steps": 3, "decay_steps": 20}
SCHEDULES = {
    "constant_schedule": [(0.3,)],
    "linear_schedule": [(1.0, 0.1, 40), (0.0, 1.0, 10, 5), (1.0, 0.0, 0), (1.0, 0.0, 10, -3)],
    "polynomial_schedule": [(1.0, 0.1, 2, 40), (0.0, -1.0, 0.5, 10, 5), (1.0, 0.0, 2, -4)],
    "piecewise_constant_schedule": [(1.0,), (2.0, {30: 0.1, 10: 0.5, 50: 0.0})],
    "exponential_decay": [
        (1.0, 10, 0.5),
        (1.0, 7, 0.5, 5, True, 0.01),
        (1.0, 10, 2.0, -2, False, 9.0),
        (1.0, 0, 0.5),
        (1.0, 10, 0.0),
    ],
    "cosine_decay_schedule": [(1.0, 50), (2.0, 30, 0.1, 2.0)],
    "warmup_constant_schedule": [(0.1, 1.0, 10)],
    "warmup_cosine_decay_schedule": [(0.0, 1.0, 10, 50), (0.1, 1.0, 0, 40, 0.2, 3.0)],
    "sgdr_schedule": [([CYCLE],), ([CYCLE, CYCLE | {"decay_steps": 30, "end_value": 0.2}, CYCLE],)],
    "cosine_onecycle_schedule": [(50, 1.0), (45, 2.0, 0.1, 10.0, 100.0)],
    "join_schedules": [([RATE, DECAY, RATE], [10, 30]), ([RATE, DECAY], [0]), ([RATE], [])],
}


def build(library, name, arguments):
    if arguments and isinstance(arguments[-1], dict):
        keywords = inspect.signature(getattr(optax, name)).parameters
        if all(key in keywords for key in arguments[-1]):
            return getattr(library, name)(*arguments[:-1], **arguments[-1])
    return getattr(library, name)(*arguments)


def each(table):
    return [
        pytest.param(name, arguments, id=f"{name}-{number}")
        for name, cases in table.items()
        for number, arguments in enumerate(cases)
    ]


def test_every_shared_name_is_compared():
    compared = {*TRANSFORMS, *SCHEDULES, "apply_updates", "global_norm"}
    assert set(SHARED) <= compared


@pytest.mark.parametrize("name", sorted({*TRANSFORMS, *SCHEDULES, "apply_updates"}))
def test_arguments_start_with_optaxs_and_ours_are_keyword_only(name):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = described(getattr(gradtx, name)), described(getattr(optax, name))
    assert ours[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


@pytest.mark.parametrize(("name", "arguments"), each(TRANSFORMS))
def test_transform_matches_optax(name, arguments):
    params, grads = random_tree(0), gradients(25)
    with lenient():
        expected, _ = train(build(optax, name, arguments), params, grads, apply=optax.apply_updates)
        # Optax's own transforms and schedules are among the arguments.
        actual, _ = train(build(gradtx, name, arguments), params, grads)
    assert_close(actual, expected, atol=2e-5)


@pytest.mark.parametrize(("name", "arguments"), each(SCHEDULES))
def test_schedule_matches_optax(name, arguments):
    with lenient():
        ours, theirs = build(gradtx, name, arguments), build(optax, name, arguments)
        expected = np.array([theirs(step) for step in range(70)])
        assert_close(jax.jit(jax.vmap(ours))(jnp.arange(70)), expected, atol=3e-7)
        assert_close(np.array([ours(step) for step in range(70)]), expected, atol=3e-7)


@pytest.mark.parametrize(
    ("name", "argument"),
    [("adam", "mu_dtype"), ("sgd", "accumulator_dtype"), ("ema", "accumulator_dtype")],
)
def test_narrow_moments_match_optax_to_their_precision(name, argument):
    params, grads = random_tree(0), gradients(10)
    first = (0.9,) if name == "ema" else (0.01, 0.9)
    actual, state = train(getattr(gradtx, name)(*first, **{argument: jnp.bfloat16}), params, grads)
    with lenient():
        expected, _ = train(getattr(optax, name)(*first, **{argument: jnp.bfloat16}), params, grads)
    assert sum(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(state)) == 3
    moved = [jax.tree.map(jnp.subtract, result, params) for result in (actual, expected)]
    gap = gradtx.global_norm(jax.tree.map(jnp.subtract, *moved))
    assert gap < 0.02 * gradtx.global_norm(moved[1])


def test_global_norm_matches_optax():
    assert_close(gradtx.global_norm(random_tree(0)), optax.tree.norm(random_tree(0)))
