"""Sharpness, stability limits, slices and SAM, against dense Hessians and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType

import gradtx
from tests import tokens
from tests.tokens import BATCHES, PARAMS, count, loss_fn, mesh_of
from tests.trees import assert_close, assert_equal, random_tree

ONES = np.ones(8, np.float32)


def quadratic(curvatures):
    return lambda w, x: x.mean() * jnp.sum(jnp.asarray(curvatures, float) * w**2) / 2


@pytest.fixture(scope="module")
def dense_top():
    flat, unravel = ravel_pytree(PARAMS)
    hessian = jax.jit(jax.hessian(lambda w: loss_fn(unravel(w), BATCHES[0])))(flat)
    return np.linalg.eigvalsh(np.asarray(hessian, np.float64))[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "microbatches"), [(None, 1), ("Auto", 4), ("Explicit", 2)])
def test_sharpness_is_the_dense_hessians_top_eigenvalue(kind, microbatches, dense_top):
    mesh = kind and jax.make_mesh((3,), ("data",), (getattr(AxisType, kind),))
    options = {"microbatches": microbatches, "weight_fn": count, "mesh": mesh}
    assert_close(gradtx.sharpness(loss_fn, PARAMS, BATCHES[0], **options), dense_top, rtol=1e-4)


@pytest.mark.slow
def test_sharpness_of_a_sharded_training_state(dense_top):
    mesh = jax.make_mesh((3,), ("data",))
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh, shard="params")
    top = gradtx.sharpness(loss_fn, dp.init(PARAMS).params, BATCHES[0], weight_fn=count)
    assert_close(top, dense_top, rtol=1e-4)


@pytest.mark.parametrize(
    "values",
    [[-50, *np.linspace(-3, 2, 39)], np.linspace(-9, -1, 40), [0] * 40, [3] * 40],
    ids=["larger negative", "all negative", "flat", "round"],
)
def test_sharpness_of_a_rotated_quadratic(values):
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))
    hessian = jnp.asarray(rotation * values @ rotation.T, float)
    params = {"w": jnp.ones(40, jnp.bfloat16), "calls": jnp.array(3)}
    top = gradtx.sharpness(lambda p, x: x.mean() * p["w"] @ hessian @ p["w"] / 2, params, ONES)
    assert_close(top, max(values), rtol=1e-4)


def test_one_sharp_direction_among_many_is_found():
    curvatures = np.ones(4_000_000, np.float32)
    curvatures[7] = 1.5
    top = gradtx.sharpness(lambda w, c: (c * w**2).sum() / 2, curvatures[None], curvatures[None])
    assert_close(top, 1.5, rtol=1e-3)


def test_sharpness_gives_no_number_that_it_has_not_found():
    with pytest.raises(ArithmeticError, match=r"at least .* Raise max_iterations"):
        gradtx.sharpness(quadratic(np.arange(99)), jnp.ones(99), ONES, max_iterations=3)
    with pytest.raises(ValueError, match="not finite"):
        gradtx.sharpness(quadratic([1, 2]), jnp.ones(2), ONES * np.nan)


def test_the_probes_widen_what_they_can_and_refuse_the_rest():
    narrow = jnp.ones(2, jnp.bfloat16)
    assert_close(gradtx.sharpness(lambda w, x: jax.lax.mul(w, x) @ w, narrow, narrow), 2)
    with pytest.raises(ValueError, match="computes in float16"):
        gradtx.sharpness(lambda w, x: (w.astype(jnp.float16) ** 2).sum(), narrow, ONES)
    with pytest.raises(TypeError, match="the loss alone"):
        gradtx.sharpness(lambda w, x: (w.sum(), {}), narrow, ONES)
    with pytest.raises(TypeError, match="model state"):
        gradtx.sharpness(lambda p, x: 0.0, {"batch_stats": {"mean": narrow}}, ONES)


FORMS = {
    "descent": (0.0, "heavy_ball", gradtx.sgd),
    "heavy ball": (0.9, "heavy_ball", lambda rate: gradtx.sgd(rate, 0.9)),
    "rate outside": (0.9, "nesterov", lambda rate: gradtx.sgd(rate, 0.9, nesterov=True)),
    "look-ahead": (0.6, "nesterov", lambda rate: gradtx.nesterov(rate, 0.6)),
    "averaged": (0.9, "averaged", lambda r: gradtx.chain(gradtx.ema(0.9, False), gradtx.sgd(r))),
}


@pytest.mark.parametrize(("momentum", "form", "build"), FORMS.values(), ids=FORMS)
def test_training_converges_just_under_the_limit_and_diverges_just_over(momentum, form, build):
    loss = quadratic([1, 4, 10])
    limit = gradtx.max_stable_learning_rate(
        gradtx.sharpness(loss, jnp.ones(3), ONES), momentum, form
    )

    @jax.jit
    def distance(rate):
        tx = build(rate)

        def step(_, carry):
            updates, state = tx.update(jax.grad(loss)(carry[0], ONES), carry[1])
            return carry[0] + updates, state

        return jnp.abs(
            jax.lax.fori_loop(0, 1000, step, (jnp.ones(3), tx.init(jnp.ones(3))))[0]
        ).max()

    assert distance(0.99 * limit) < 1e-3
    assert not distance(1.01 * limit) < 1e3


def test_keskars_measure_finds_the_worst_corner_or_an_inner_peak():
    w, curvatures = np.array([0.0, 2.0, -1.0]), np.array([1.0, 4.0, 10.0])
    here, worst = curvatures @ w**2 / 2, curvatures @ (np.abs(w) * 1.1 + 0.1) ** 2 / 2
    options = {"epsilon": 0.1, "microbatches": 2, "mesh": mesh_of(4)}
    measure = gradtx.keskar_sharpness(quadratic(curvatures), w, ONES, **options)
    assert_close(measure, 100 * (worst - here) / (1 + here))
    hill = gradtx.keskar_sharpness(lambda w, x: 1 - (w - 0.3 * x.mean()) ** 2, 0.0, ONES, epsilon=1)
    assert_close(hill, 100 * 0.09 / 1.91, rtol=0.01)


def test_a_slice_is_the_loss_along_the_line():
    end = random_tree(1, tokens.SHAPES, scale=0.3)
    options = {
        "microbatches": 2,
        "weight_fn": count,
        "mesh": mesh_of(3),
        "positions": [-1, 0, 0.25],
    }
    line = gradtx.loss_slice(loss_fn, PARAMS, end, BATCHES[0], **options)
    for at, loss in zip(line.positions.tolist(), line.losses, strict=True):
        point = jax.tree.map(lambda a, b, at=at: a + at * (b - a), PARAMS, end)
        assert_close(loss, jax.jit(loss_fn)(point, BATCHES[0]))
    with pytest.raises(ValueError, match=r'"bias" has shape \(7,\) in start but \(1,\)'):
        gradtx.loss_slice(loss_fn, PARAMS, end | {"bias": jnp.ones(1)}, BATCHES[0])


@pytest.mark.parametrize(
    ("devices", "microbatches", "shard"), [(1, 1, "none"), (3, 4, "state"), (8, 2, "params")]
)
def test_sam_takes_the_gradient_uphill_of_the_whole_batch(devices, microbatches, shard):
    gradient = jax.jit(lambda p: jax.grad(loss_fn)(p, BATCHES[0]) | {"bias": jnp.zeros(7)})
    first = gradient(PARAMS)
    norm = np.linalg.norm(ravel_pytree(first)[0])
    second = gradient(jax.tree.map(lambda w, g: w + 0.5 * g / norm, PARAMS, first))
    tx = gradtx.chain(gradtx.sgd(1.0), gradtx.freeze("bias"))
    mesh = mesh_of(devices)
    dp = gradtx.data_parallel(loss_fn, tx, mesh, microbatches, count, shard, sam_radius=0.5)
    state, (loss,) = tokens.run(dp, batches=BATCHES[:1])
    assert_close(state.params, jax.tree.map(jnp.subtract, PARAMS, second))
    assert_close(loss, jax.jit(loss_fn)(PARAMS, BATCHES[0]))


def test_sam_moves_the_model_state_once_and_copes_with_zero_and_bad_gradients():
    def loss(w, x, model_state):
        return quadratic([1, 1])(w.astype(float), x), model_state + 1

    dp = gradtx.data_parallel(loss, gradtx.sgd(0.5), sam_radius=0.1)
    start = jnp.ones(2, jnp.bfloat16)
    state, _ = tokens.run(dp, start, [0 * ONES, np.nan * ONES], model_state=0.0)
    assert_equal((state.params, state.model_state, state.skips.skipped), (start, 1, 1))


def test_a_jitted_loss_is_compiled_once_and_a_plain_one_sees_what_has_changed():
    curvature, compiled = [2.0], []

    def loss_fn(w, x):
        return curvature[0] * jnp.mean(x) * w**2 / 2

    def note(event, seconds, **details):
        compiled.append(event)

    jitted, batch = jax.jit(loss_fn), np.ones(4, np.float32)
    assert [round(gradtx.sharpness(f, 1.0, batch)) for f in (loss_fn, jitted)] == [2, 2]
    curvature[0] = 5.0
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        assert round(gradtx.sharpness(jitted, 3.0, 2 * batch)) == 4 and not compiled
        assert round(gradtx.sharpness(loss_fn, 1.0, batch)) == 5 and compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_a_slice_pairs_leaves_by_path():
    start = {index: jnp.full(2, float(index)) for index in (2, 10)}
    restored = {str(index): np.full(2, index) for index in start}
    line = gradtx.loss_slice(lambda w, x: jnp.mean(x * (w[2] - w[10])), start, restored, np.ones(2))
    assert_close(line.losses, np.full(31, -8.0))


def test_a_probe_in_microbatches_takes_any_loss():
    def root(w, x):
        return jnp.sqrt(jnp.mean((w * x) ** 4))

    x = np.arange(8, dtype="f")
    assert_close(gradtx.sharpness(root, 1.0, x, microbatches=2), 2 * np.mean(x**4) ** 0.5, 1e-4)
