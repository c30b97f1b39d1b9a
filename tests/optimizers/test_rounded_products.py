"""Every matrix rule and probe, under the products of a GPU and of a TPU at their defaults."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from tests import products
from tests.trees import first_update, lenient

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)


def of_rank(rank, rows, columns):
    return (RNG.normal(size=(rows, rank)) @ RNG.normal(size=(rank, columns))).astype(np.float32)


# Rounding does most harm at a low rank, where the iterations enlarge directions that hold nothing.
GRADIENTS = {
    "wide": of_rank(4, 256, 1024),
    "tall": of_rank(4, 192, 48),
    "square": of_rank(1, 64, 64),
    "full": of_rank(64, 64, 192),
}
SMALL = {name: x for name, x in GRADIENTS.items() if name != "wide"}
MUONS = {
    "default": ({}, GRADIENTS),
    "dion": ({"ns_coeffs": "dion", "preconditioning": "aol"}, SMALL),
    "schatten": ({"preconditioning": "schatten", "adaptive": True}, SMALL),
    "spectral": ({"preconditioning": "spectral"}, SMALL),
}
OTHERS = {
    "shampoo": gradtx.shampoo(1.0),
    "recipe's shampoo": gradtx.large_batch_optimizer(64, 100, method="shampoo"),
    "recipe's muon": gradtx.large_batch_optimizer(64, 100, method="muon"),
}

PARAMS = {"first": 0.3 * of_rank(8, 8, 16), "second": 0.1 * of_rank(4, 16, 4)}
BATCH = RNG.normal(size=(64, 8)).astype(np.float32)


def loss_fn(params, x):
    return jnp.mean((jnp.tanh(x @ params["first"]) @ params["second"] - x[:, :4]) ** 2)


def updates_of(tx, grads):
    with lenient():
        return jax.device_get(jax.jit(lambda g: first_update(tx, g, g))(grads))


def results():
    muons = {
        (name, library): updates_of(library.muon(1.0, **options), grads)
        for name, (options, grads) in MUONS.items()
        for library in (gradtx, optax.contrib)
    }
    moved = jax.tree.map(lambda x: 1.001 * x, PARAMS)
    probes = {
        "sharpness": gradtx.sharpness(loss_fn, PARAMS, BATCH),
        "keskar": gradtx.keskar_sharpness(loss_fn, PARAMS, BATCH),
        "slice": np.diff(gradtx.loss_slice(loss_fn, PARAMS, moved, BATCH, positions=[0, 1]).losses),
        "noise": gradtx.gradient_noise(loss_fn, PARAMS, BATCH, microbatches=4).variance,
    }
    return muons | {name: updates_of(tx, SMALL) for name, tx in OTHERS.items()} | {"probes": probes}


@pytest.fixture(scope="module")
def exact():
    return results()


def errors(found, expected):
    return jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), found, expected)


@pytest.mark.parametrize("platform", products.MANTISSAS)
def test_rounded_products_do_no_more_harm_than_in_optax(platform, exact):
    with products.rounded_as_on(platform):
        error = {name: errors(found, exact[name]) for name, found in results().items()}
    unit = 2.0 ** -products.MANTISSAS[platform]
    # The stand-in rounds: Optax's error on this gradient is about 0.04% and 0.3%.
    assert 0.2 * unit < error["default", optax.contrib]["wide"] < unit
    assert error["default", gradtx]["wide"] < 1.5 * error["default", optax.contrib]["wide"]

    # One small matrix's error is a noisy draw, whose ratio to Optax's varies from 0.7 to 1.9.
    def total(name):
        return sum(error[name][leaf] for leaf in SMALL)

    for name in MUONS:
        assert total((name, gradtx)) < 1.5 * total((name, optax.contrib)), name
    assert total("recipe's muon") < 1.5 * total(("default", optax.contrib))
    for leaf in SMALL:
        # Shampoo rounds only the products that measure its step's size.
        assert max(error["shampoo"][leaf], error["recipe's shampoo"][leaf]) < unit, leaf
    assert max(error["probes"].values()) == 0
