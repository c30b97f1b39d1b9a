"""Muon against Optax's and against the SVD, however the work is split."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from optax.contrib import MuonDimensionNumbers as Numbers

import gradtx
from gradtx.jaxprs.searches import flops
from tests import tokens
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train

P = jax.P
FLAT = {"tall": (6, 4), "wide": (3, 8), "twin": (3, 8), "bias": (4,)}
KERNELS = {"conv": (3, 3, 2, 4), "query": (8, 2, 4), "blocks": (3, 4, 6), "bias": (4, 1, 1)}
NUMBERS = {
    "conv": Numbers((0, 1, 2), 3),
    "query": Numbers(0, (1, -1)),
    "blocks": Numbers(1, 2),
    "bias": None,
}
TOLD = {"stacked": "blocks", "axes": {"query": gradtx.Axes(inputs=0)}}
RATE = optax.linear_schedule(0.05, 0.01, 5)


def assert_as_optax(shapes, ours, theirs):
    params, grads = random_tree(0, shapes), gradients(8, shapes)
    with lenient():
        expected, _ = train(theirs, params, grads, apply=optax.apply_updates)
        actual, _ = train(ours, params, grads)
    assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.5, "nesterov": False, "eps": 0.1, "adam_b1": 0.6, "adam_learning_rate": 0.003},
        {"weight_decay": 0.3, "adam_weight_decay": 0.1, "consistent_rms": 0.2, "ns_steps": 3},
        {"ns_coeffs": "dion", "preconditioning": "aol"},
        {"preconditioning": "spectral", "ns_coeffs": (2.0, -1.5, 0.5), "adam_b2": 0.5},
        {"preconditioning": "schatten", "adaptive": True, "adam_eps_root": 0.1},
    ],
    ids=str,
)
def test_matrices_match_optax(options):
    assert_as_optax(FLAT, gradtx.muon(RATE, **options), optax.contrib.muon(RATE, **options))


@pytest.mark.parametrize(
    "options",
    [TOLD, {"muon_weight_dimension_numbers": lambda params: NUMBERS}],
    ids=["found", "given"],
)
def test_kernels_and_stacked_layers_match_optax_told_their_axes(options):
    theirs = optax.contrib.muon(RATE, muon_weight_dimension_numbers=NUMBERS)
    assert_as_optax(KERNELS, gradtx.muon(RATE, **options), theirs)


def test_excluded_matrices_and_stacked_vectors_go_to_adam():
    numbers = {"tall": None, "wide": None, "twin": Numbers(), "bias": None}
    theirs = optax.contrib.muon(RATE, muon_weight_dimension_numbers=numbers)
    assert_as_optax(FLAT, gradtx.muon(RATE, exclude="tall", stacked="wide"), theirs)


def test_the_arguments_start_with_optaxs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(muon).parameters.values()]
        for muon in (gradtx.muon, optax.contrib.muon)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_enough_cubic_steps_give_the_polar_factor(imaginary):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(7, 4)) + imaginary * rng.normal(size=(7, 4))
    u, _, vh = np.linalg.svd(matrix, full_matrices=False)
    grad = jnp.asarray(matrix)
    assert_close(first_update(gradtx.orthogonalise((1.5, -0.5, 0), 30), grad, grad), u @ vh)


def test_a_running_job_moves_from_optax():
    params, grads, theirs = random_tree(0, FLAT), gradients(3, FLAT), optax.contrib.muon(RATE)
    with lenient():
        params, old = train(theirs, params, grads)
        adopted = gradtx.adopt_state(gradtx.muon(RATE).init(params), old)
        ours, _ = train(gradtx.muon(RATE), params, grads, adopted)
        assert_close(ours, train(theirs, params, grads, old)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coeffs": (1, 2)}, "three numbers"),
        ({"ns_coeffs": "dion", "ns_steps": 4}, "at most ns_steps=4"),
        ({"adam_b2": 1.0}, "adam_b2 must be"),
        ({"exclude": "embed*"}, "matches no parameter"),
        ({"muon_weight_dimension_numbers": Numbers()}, 'do not fit "bias"'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"^muon: .*{message}"):
        gradtx.muon(0.1, **options).init(random_tree(0, FLAT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind", "shard"),
    [((3,), "Auto", "none"), ((8,), "Auto", "state"), ((2, 3), "Explicit", "params")],
)
def test_data_parallel_equals_one_device(shape, kind, shard):
    mesh = jax.make_mesh(
        shape, ("data", "model")[: len(shape)], (getattr(AxisType, kind),) * len(shape)
    )
    tx = tokens.MUON
    dp = gradtx.data_parallel(tokens.loss_fn, tx, mesh, 2, tokens.count, shard)
    params = dict(tokens.PARAMS)
    if "model" in mesh.axis_names:
        params["mix"] = jax.device_put(params["mix"], jax.NamedSharding(mesh, P("model")))
    assert_close(tokens.run(dp, params)[0].params, tokens.on_one_device("muon")[0], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pmap", "shard_map", "split parameters", "Auto", "Explicit"])
def test_ones_own_loop_equals_one_device(mode):
    shapes = KERNELS | FLAT | {"whole": (5, 7), "deep": (2, 3, 5)}
    params, grads = random_tree(0, shapes), random_tree(1, shapes)
    tx = gradtx.muon(0.1, **TOLD | {"stacked": ["blocks", "deep"]})
    specs = dict.fromkeys(shapes, P()) | {"query": P(None, None, "model"), "tall": P("model")}
    if mode == "pmap":
        split, on = gradtx.shard_optimizer(tx, "data"), {"devices": jax.devices()[:2]}
        step = jax.pmap(lambda p, g: first_update(split, p, g), "data", **on)
        actual = gradtx.unreplicate(step(*gradtx.replicate((params, grads), **on)))
    elif mode in ("Auto", "Explicit"):
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (getattr(AxisType, mode),) * 2)):
            placed = jax.device_put((params, grads), (specs, specs))
            actual = jax.jit(lambda p, g: first_update(tx, p, g))(*placed)
    else:
        specs = specs if mode == "split parameters" else P()
        split = gradtx.shard_optimizer(tx, "data", param_specs=specs)
        mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
        step = jax.shard_map(
            lambda p, g: first_update(split, p, g),
            mesh=mesh,
            in_specs=(specs, specs),
            out_specs=specs,
        )
        actual = jax.jit(step)(params, grads)
    assert_close(actual, jax.jit(lambda p, g: first_update(tx, p, g))(params, grads), atol=2e-5)


def test_an_oblong_matrix_costs_no_more_than_in_optax():
    grad = jnp.ones((64, 256))
    with lenient():
        ours, theirs = (
            jax.make_jaxpr(lambda g, tx=tx: first_update(tx, g, g))(grad)
            for tx in (gradtx.muon(1.0), optax.contrib.muon(1.0))
        )
    assert flops(ours) <= flops(theirs)
