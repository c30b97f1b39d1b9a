"""Bad arguments fail when the optimizer is built, and bad trees when it is traced."""

import inspect
import re
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.base import Scalar
from tests.catalogue import OPTIMIZERS
from tests.optimizers.test_optax_parity import SCHEDULES, TRANSFORMS
from tests.trees import assert_close, first_update, random_tree

BAD_INPUT = (TypeError, ValueError)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "rate", [-0.1, None, np.nan, np.inf, True, np.array([1, -1]), jnp.array(-1.0)], ids=str
)
def test_a_bad_rate(name, rate):
    if (name, rate is None) == ("adafactor", True):
        rate = "1e-3"  # None is its default, as in Optax
    with pytest.raises(BAD_INPUT, match=f"^{name}: learning_rate(=| must be)"):
        getattr(gradtx, name)(rate)


VALID = {name: cases[0] for name, cases in (TRANSFORMS | SCHEDULES).items()} | {
    "nesterov": (0.1,),
    "muon": (0.1,),
    "orthogonalise": (),
    "shampoo": (0.1,),
    "scale_by_shampoo": (),
    "scale_by_whitened_muon": (),
    "large_batch_optimizer": (64, 100),
    "adascale": (0.1, 8),
    "track_noise": (),
    "inverse_power_schedule": (1.0,),
    "step_decay_schedule": (1.0, 10),
    "cyclic_schedule": (0.0, 1.0, 10),
    "with_warmup": (1.0, 10),
    "skip_nonfinite": (gradtx.sgd(0.1),),
}


def takes_a_number(annotation):
    """Whether it is `Scalar`, or an alias, a union or an `Annotated` that starts with that."""
    if annotation is Scalar:
        return True
    if isinstance(annotation, typing.TypeAliasType):
        return takes_a_number(annotation.__value__)
    wraps = typing.get_origin(annotation) in (typing.Annotated, typing.Union, types.UnionType)
    return wraps and takes_a_number(typing.get_args(annotation)[0])


NUMBERS = [
    (name, argument.name)
    for name in VALID
    for argument in inspect.signature(getattr(gradtx, name)).parameters.values()
    if takes_a_number(argument.annotation)
]


@pytest.mark.parametrize(("name", "argument"), NUMBERS)
def test_every_number_is_checked(name, argument):
    function = getattr(gradtx, name)
    valid = inspect.signature(function).bind(*VALID[name]).arguments
    with pytest.raises(TypeError, match=f"^{name}: {argument}='1e-3' is a string"):
        function(**valid | {argument: "1e-3"})
    with pytest.raises(ValueError, match=f"^{name}: {argument} must be"):
        function(**valid | {argument: np.nan})


def test_the_numbers_were_found():
    assert len(NUMBERS) > 100


LINE = gradtx.linear_schedule(0, 1, 10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gradtx.adam(0.1, b2=1.5), "adam: b2 must be a number from 0 up to"),
        (lambda: gradtx.lamb(0.1, b1=1), "lamb: b1 must be"),
        (lambda: gradtx.sgd(0.1, 9), "sgd: momentum must be"),
        (lambda: gradtx.sgd(0.1, 0.9, "false"), "sgd: nesterov must be True or False"),
        (lambda: gradtx.sgd(0.1, exclude="bias"), "sgd: exclude only spares"),
        (lambda: gradtx.adamw(0.1, 0.9, 0.999, 1e-8, 0, 0.01), "adamw: mu_dtype must be"),
        (lambda: gradtx.adam(0.1, b2=jnp.bfloat16(0.99)), "adam: b2 is a bfloat16 array"),
        (lambda: gradtx.lars(0.1, denominator="sum"), "lars: denominator must be"),
        (lambda: gradtx.lamb(0.1, min_ratio=2, max_ratio=1), "lamb: min_ratio=2 exceeds"),
        (lambda: gradtx.clip_by_global_norm(0), "clip_by_global_norm: max_norm must be"),
        (lambda: gradtx.accumulate(gradtx.sgd(0.1), 0), "accumulate: every must be"),
        (lambda: gradtx.accumulate(gradtx.sgd(0.1), 2.5), "accumulate: every must be"),
        (lambda: gradtx.chain(gradtx.sgd(0.1), None), "chain: argument 2 must be a transform"),
        (lambda: gradtx.narrow_moments(optax.adam(0.1)), "narrow_moments: tx holds"),
        (lambda: gradtx.skip_nonfinite(optax.adam(1), spike_factor=1), "skip_nonfinite: spike"),
        (lambda: gradtx.join_schedules([LINE] * 3, [20, 10]), "join_schedules: boundaries must"),
        (lambda: gradtx.join_schedules([LINE] * 3, [20]), "join_schedules: 3 schedules"),
        (lambda: gradtx.warmup_cosine_decay_schedule(0, 1, 10, 10), "warmup_cosine_decay_sch"),
        (lambda: gradtx.LossScaling(initial=0.5), "LossScaling: initial=0.5 must lie"),
        (lambda: gradtx.sgd(lambda step: -0.1).init(0.0), "sgd: learning_rate gives -0.1"),
    ],
)
def test_a_bad_argument(build, message):
    with pytest.raises(BAD_INPUT, match=f"^{re.escape(message)}"):
        build()


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (
            gradtx.lamb(0.1, stacked="dnese/k*"),
            'lamb: stacked="dnese/k*" matches no parameter. Closest path: "dense/kernel".',
        ),
        (gradtx.lars(0.1, 0.1, ["*/kernel", "bias"]), 'lars: weight_decay_mask="bias" matches no'),
        (gradtx.adamw(0.1, exclude="dense"), 'adamw: exclude="dense" matches no'),
        (gradtx.chain(gradtx.sgd(0.1), gradtx.freeze("head")), 'freeze: mask="head" matches no'),
        (gradtx.lamb(0.1, stacked="*"), 'lamb: stacked chooses "gain", whose shape () has no axis'),
        (gradtx.adamw(0.1, mask={"dense": True}), 'adamw: mask has no entry for "gain"'),
        (gradtx.freeze(random_tree(0)), "freeze: mask must give a plain True or False"),
        (gradtx.partition({"a": gradtx.sgd(1)}, "b"), 'partition: "dense/bias" has the label'),
        (gradtx.partition({"a": gradtx.sgd(1)}, {"dense/*": "a"}), "partition: no pattern in"),
    ],
)
def test_a_bad_choice_of_leaves(tx, message):
    with pytest.raises(BAD_INPUT, match=f"^{re.escape(message)}"):
        tx.init(random_tree(0))


W, ADAM = {"w": jnp.ones(3)}, gradtx.adamw(0.1, weight_decay=0)
COLUMN, NARROW = {"w": jnp.ones((3, 1))}, {"w": jnp.ones(3, jnp.bfloat16)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: first_update(gradtx.sgd(0.1), W, COLUMN),
            'sgd: the gradient of "w" has shape (3, 1)',
        ),
        (lambda: ADAM.update(COLUMN, ADAM.init(W)), 'adamw: the gradient of "w" has shape (3, 1)'),
        (lambda: gradtx.apply_updates(W, COLUMN), 'apply_updates: the update of "w" has shape'),
        (lambda: gradtx.apply_updates(W, {}), 'apply_updates: "w" has no update'),
        (lambda: gradtx.apply_updates(W, (W, ())), 'apply_updates: there is an update for "0/w"'),
        (lambda: first_update(ADAM, W, {"v": 1.0}), 'adamw: there is a gradient for "v" but no'),
        (lambda: ADAM.update({"v": 1.0}, ADAM.init(W)), 'adamw: the state has nothing for "v"'),
        (lambda: ADAM.update(W, W), "adamw: the state does not belong"),
        (lambda: ADAM.update(W, optax.adamw(0.1).init(W)), "adamw: the state does not belong"),
        (
            lambda: ADAM.update(NARROW, ADAM.init(W), NARROW),
            'adamw: "w" is bfloat16, but was wider',
        ),
        (
            lambda: gradtx.lamb(0.1).update(W, gradtx.lamb(0.1).init(W)),
            "lamb: needs the parameters",
        ),
    ],
)
def test_a_bad_tree(call, message):
    with pytest.raises(BAD_INPUT, match=f"^{re.escape(message)}"):
        jax.jit(call).trace()


@pytest.mark.parametrize("number", [np.float32, np.float64, np.array, jnp.array])
def test_numpy_and_jax_scalars(number):
    params = random_tree(0)
    tx = gradtx.accumulate(
        gradtx.lamb(number(0.5), number(0.5), max_ratio=number(2.0)), np.int64(1)
    )
    expected = first_update(gradtx.lamb(0.5, 0.5, max_ratio=2), params, params)
    assert_close(first_update(tx, params, params), expected)


def test_traced_hyperparameters():
    params = random_tree(0)

    def update(rate, decay):
        return first_update(gradtx.lamb(rate, b2=decay, weight_decay=decay), params, params)

    swept = jax.jit(jax.vmap(update))(jnp.array([0.1, 0.2]), jnp.array([0.0, 0.5]))
    assert_close(jax.tree.map(lambda leaf: leaf[1], swept), update(0.2, 0.5))
