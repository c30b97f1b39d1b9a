"""With microbatches, any loss is plain JAX's on the whole batch, unless its layers mix examples."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import gradtx
from gradtx.jaxprs.positions import _high_word
from tests import mixing
from tests.pairs import all_pairs
from tests.tokens import mesh_of
from tests.train.cut_losses import LOSSES, hidden, positive, sorted_by_expert
from tests.train.losses import per_example, stepped
from tests.trees import assert_close, assert_equal, lenient

GIVEN = mixing.PARAMS, mixing.BATCHES[0]
# These sort the examples before a layer.
REFUSED = {"sorted by expert", "experts by search"}


def assert_exact(loss_fn, microbatches=2, given=GIVEN, **options):
    ours = gradtx.value_and_grad(loss_fn, microbatches=microbatches, **options)
    plain = jax.value_and_grad(loss_fn, has_aux=options.get("has_aux", False))
    assert_close(*jax.jit(lambda *x: (ours(*x), plain(*x)))(*given), 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(LOSSES.keys() - REFUSED))
def test_a_loss_is_the_whole_batchs(name):
    loss_fn, tolerance = LOSSES[name], 2e-2 if name == "faint balance" else 1e-4  # in bfloat16
    # XLA itself gives a wrong gradient for a padded max-pool along a sharded axis.
    grad, metrics = stepped(loss_fn, *GIVEN, 1 if name == "pooled" else 4, microbatches=2)
    expected = jax.jit(jax.value_and_grad(loss_fn))(*GIVEN)
    assert_close((metrics["loss"], grad), expected, tolerance, tolerance)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_layers_that_mix_examples_are_refused_with_the_line_and_run_once_marked(name):
    ways_out = (
        r"cut_losses.py:\d+ may mix.*cut_losses.py:\d+.*per_example.*loss_per_microbatch=True"
    )
    with pytest.raises(ValueError, match=f"^data_parallel: .*{ways_out}"):
        stepped(LOSSES[name], *GIVEN, microbatches=2)


def dispatched(x, router, experts):
    chosen = (x @ router).argmax(-1)
    order = jnp.argsort(chosen)
    sorted_rows = jax.lax.ragged_dot(x[order], experts, jnp.bincount(chosen, length=4))
    return sorted_rows[jnp.argsort(order)]


def scanned_experts(params, batch):
    @jax.checkpoint
    def layer(x, scale):
        chances = jax.nn.softmax(x @ params["router"])
        load = jax.nn.one_hot(chances.argmax(-1), 4).mean(0)
        y = gradtx.per_example(dispatched)(x, params["router"], scale * params["experts"])
        return jnp.tanh(y[:, :6]) * chances.max(-1, keepdims=True), 4 * load @ chances.mean(0)

    x, balance = jax.lax.scan(layer, batch["x"], jnp.array([1.0, 0.5, 2.0]))
    return jnp.mean((x - batch["y"]) ** 2) + balance.sum()


@pytest.mark.compiler
@pytest.mark.parametrize(("shard", "microbatches"), [("state", 12), ("params", 3)])
def test_a_marked_mixture_with_a_balance_term_in_scanned_layers(shard, microbatches):
    grad, _ = stepped(scanned_experts, *GIVEN, microbatches=microbatches, shard=shard)
    assert_close(grad, jax.jit(jax.grad(scanned_experts))(*GIVEN), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [
        (lambda p, b: jnp.mean((hidden(p, b) - hidden(p, b).mean()) @ p["left"].T), "statistic"),
        (lambda p, b: sum(hidden(p, {"x": x[None]}).sum() for x in b["x"]), "other operations"),
        (lambda p, b: hidden(p, b).reshape(48, 24).mean(), r"exact.py:\d+ fails on a batch of 24"),
        (gradtx.per_example(sorted_by_expert), "no entry for each example"),
    ],
    ids=["batch norm", "Python loop", "fixed size", "marked sum"],
)
def test_a_refusal_names_its_cause(loss_fn, cause):
    with lenient(), pytest.raises(ValueError, match=f"^value_and_grad: .*{cause}"):
        jax.eval_shape(gradtx.value_and_grad(loss_fn, microbatches=2), *GIVEN)


def with_gradient(change):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return function


def test_a_custom_derivative_that_mixes_examples_sees_the_whole_batch():
    centred = with_gradient(lambda g: g - g.mean(0, keepdims=True))
    assert_exact(lambda p, b: jnp.mean(jnp.sin(centred(hidden(p, b)))))
    clipped = with_gradient(lambda g: jnp.clip(g, -1e-3, 1e-3))
    assert_exact(lambda p, b: jnp.mean(jnp.sin(clipped(hidden(p, b))) @ p["right"].T), 48)
    with pytest.raises(ValueError, match="custom_vjp_call"):
        assert_exact(lambda p, b: jnp.mean(b["x"] @ clipped(p["left"])))
    halved = with_gradient(lambda g: g / 2)
    assert_exact(lambda p, b: jnp.mean(b["x"] @ halved(p["left"])))


def test_a_maximum_shares_its_gradient_among_its_ties():
    x = np.float32([[1, 0], [0, 1], [1, 0], [0, 0.5]])
    assert_exact(lambda w, x: jnp.max(x @ w), given=(jnp.ones(2), x))


def test_a_kernel_is_trusted_before_a_layer_and_gets_the_whole_batch_after():
    def kernel(function, x):
        def body(x, out):
            out[...] = function(x[...])

        return pallas.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    def loss_fn(params, batch):
        z = hidden(params, {"x": kernel(jnp.sin, batch["x"])})
        return jnp.mean(z * kernel(lambda z: z - z.mean(), jax.lax.stop_gradient(z)))

    assert_exact(loss_fn, 48)


@pytest.mark.compiler
@pytest.mark.parametrize(("microbatches", "shard"), [(3, "params"), (12, "state")])
@pytest.mark.parametrize(
    "draw",
    [
        lambda key, x: jax.random.bernoulli(key, 0.5, x.shape).astype(float),
        lambda key, x: jax.random.normal(key, x.T.shape, jnp.bfloat16).T.astype(float),
        lambda key, x: jax.vmap(lambda k: jax.random.uniform(k, (6,)))(
            jax.random.split(key, len(x))
        ),
        lambda key, x: jax.random.uniform(jax.random.key(0, impl="rbg"), x.shape),
        lambda key, x: x[jax.random.permutation(key, len(x))],
    ],
    ids=["dropout", "time-major", "a key each", "rbg", "mixup"],
)
def test_random_draws_are_the_whole_batchs(draw, microbatches, shard):
    def loss_fn(params, batch, key):
        noise = draw(key, batch["x"])
        return jnp.mean(hidden(params, {"x": batch["x"] * noise}) ** 2), noise

    given = {"key": jax.random.key(1)}
    _, metrics = stepped(
        loss_fn, *GIVEN, 4, given, microbatches=microbatches, shard=shard, has_aux=True
    )
    assert_equal(metrics["aux"], jax.jit(draw)(given["key"], GIVEN[1]["x"]))


def test_draws_past_four_billion_have_the_right_counters():
    rows = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32)
    for length in (1, 4096, 2**32 - 1, 123_456_789):
        assert _high_word(jnp.asarray(rows), length).tolist() == [
            int(row) * length >> 32 for row in rows
        ]


def test_a_marked_function_draws_anew_in_each_microbatch():
    noisy = gradtx.per_example(lambda x, key: x * jax.random.uniform(key, x.shape))
    function = gradtx.value_and_grad(lambda w, x, key: (w, noisy(x, key)), None, 4, has_aux=True)
    (_, draws), _ = function(1.0, np.ones(8, "f"), jax.random.key(0))
    assert len(set(draws.tolist())) == 8


def test_an_effect_happens_once_and_sees_the_whole_batch():
    seen = []

    def loss_fn(params, batch):
        loss = jnp.sqrt(per_example(params, batch).mean())
        jax.debug.callback(seen.append, loss)
        return loss

    loss, _ = jax.jit(gradtx.value_and_grad(loss_fn, microbatches=4))(*GIVEN)
    jax.effects_barrier()
    assert_close(seen, [loss])


def masked_sum(params, batch):
    return per_example(params, batch) @ positive(batch)


def masked_mean(params, batch):
    return masked_sum(params, batch) / positive(batch).sum()


def on_two_devices(loss_fn, microbatches=1, check_vma=True):
    ours = gradtx.value_and_grad(loss_fn, "data", microbatches)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": check_vma}
    return jax.jit(jax.shard_map(ours, mesh=mesh_of(2), **specs))(*GIVEN)


MAPPED = ["masked mean", "free bits", "penalty over the size", "mixup", "discounted"]


@all_pairs(name=[*MAPPED, "indexed", "listwise"], microbatches=[1, 2], check_vma=[True, False])
def test_inside_shard_map_the_loss_is_that_of_all_devices(name, microbatches, check_vma):
    expected = jax.jit(jax.value_and_grad(LOSSES[name]))(*GIVEN)
    assert_close(on_two_devices(LOSSES[name], microbatches, check_vma), expected, 1e-4, 1e-4)


psum, pmean = (functools.partial(f, axis_name="data") for f in (jax.lax.psum, jax.lax.pmean))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, b: psum(masked_sum(p, b)) / psum(positive(b).sum()),
        lambda p, b: masked_sum(p, b) / pmean(positive(b).sum()),
    ],
    ids=["the same on all", "over the mean count"],
)
def test_a_loss_with_collectives_of_its_own_is_averaged_over_the_devices(loss_fn, check_vma):
    expected = jax.jit(jax.value_and_grad(masked_mean))(*GIVEN)
    assert_close(on_two_devices(loss_fn, 1, check_vma), expected, 1e-4, 1e-5)
    with pytest.raises(ValueError, match=r"test_exact.py:\d+ has a collective"):
        on_two_devices(loss_fn, 2, check_vma)


def test_batch_norm_takes_each_microbatchs_statistics_under_an_exact_loss():
    def losses(params, batch, mean):
        z = hidden(params, batch)
        own = z.mean(0, keepdims=True)
        return jnp.mean(((z - own) @ params["right"].T) ** 2, 1), 0.5 * mean + 0.5 * own[0]

    def loss_fn(params, batch, model_state):
        each, mean = losses(params, batch, model_state)
        return jnp.sqrt(each @ positive(batch)), mean

    def by_hand(params, batch, mean):
        total = 0
        for first in range(3):
            part = jax.tree.map(lambda x, first=first: x[first::3], batch)
            each, mean = losses(params, part, mean)
            total += each @ positive(part)
        return jnp.sqrt(total), mean

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(4), 3)
    state, _ = dp.step(dp.init(mixing.PARAMS, model_state=np.ones(24)), mixing.BATCHES[0])
    grads, mean = jax.jit(jax.grad(by_hand, has_aux=True))(*GIVEN, np.ones(24))
    expected = jax.tree.map(jnp.subtract, mixing.PARAMS, grads), mean
    assert_close((state.params, state.model_state), expected, 1e-4, 1e-4)


def test_beside_batch_norm_other_state_moves_once_and_the_datas_statistics_are_exact():
    def loss_fn(w, batch, model_state):
        teacher, count = model_state["teacher"], model_state["count"]
        z = batch["same"] @ w
        mean, baseline = z.mean((0, 1)), batch["reward"].mean()
        kept = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), count), 0.5, z.shape)
        error = jnp.where(kept, z - mean[None, None], 0) @ w - batch["same"] @ teacher
        new = {"teacher": 0.5 * (teacher + w), "count": count + 1, "baseline": baseline}
        loss = jnp.mean(error.mean((1, 2)) * (batch["reward"] - baseline))
        return loss, jax.lax.stop_gradient(new | {"mean": mean})

    w, teacher, rows = np.random.default_rng(0).normal(size=(3, 4, 4)).astype("f")
    # Every microbatch has the same mean of activations, so plain JAX is the oracle.
    batch = {"same": np.tile(rows, (8, 1, 1)), "reward": np.arange(8, dtype="f")}
    first = {"teacher": teacher, "count": 0, "baseline": 0.0, "mean": np.zeros(4, "f")}
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(2), 4)
    state, metrics = dp.step(dp.init(w, model_state=first), batch)
    assert_close((metrics["loss"], state.model_state), loss_fn(w, batch, first), 1e-5, 1e-5)


def test_a_largest_activation_in_the_model_state_is_no_batch_norm():
    def loss_fn(w, x, model_state):
        largest = jax.lax.stop_gradient((x @ w).max())
        return jnp.mean((x @ w / largest) @ w), largest

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(2), 2)
    with pytest.raises(ValueError, match="computes a statistic over the batch"):
        dp.step(dp.init(np.eye(2), model_state=0.0), np.ones((8, 2)))


def test_microbatched_is_exact_for_the_batch_and_for_closed_over_weights():
    unit = jax.custom_vjp(lambda x: x)
    unit.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

    def loss(x, v, wrap):
        return wrap(lambda w, x: w * (unit(x).sum() + (v * x).max()))(1.0, x)

    x, gradient = jnp.float32([1, 1, 0, 0, 1, 0, 0, 0]), jax.grad(loss, (0, 1))
    ours = gradient(x, 1.0, lambda f: gradtx.microbatched(f, 4))
    assert_close(ours, gradient(x, 1.0, lambda f: f))


def test_a_plan_counts_the_passes_and_names_the_arrays_of_the_whole_batch():
    def plan(loss_fn):
        dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(2), 8)
        return dp.plan(mixing.PARAMS, dict.fromkeys("xy", np.ones((512, 6), "f")))

    mean, contrastive = plan(masked_mean), plan(mixing.contrastive)
    assert (mean.passes, contrastive.passes) == (1, 2)
    line, size = max(contrastive.whole_batch.items(), key=lambda item: item[1])
    assert "mixing.py:" in line and size == 4 * 512 * 512 / 2 and line in str(contrastive)


def test_the_first_step_calls_the_loss_three_times_at_most():
    sizes = []

    def loss_fn(params, batch):
        sizes.append(len(batch["x"]))
        return jax.nn.relu(hidden(params, batch)).mean()

    stepped(loss_fn, *GIVEN, microbatches=12)
    assert sorted(sizes) == [1, 2, 48]


def test_one_example_may_trace_to_other_shapes():
    assert_exact(lambda p, b: jax.nn.softplus(hidden(p, b)[:, :1].squeeze()).mean(), 48)


def test_a_derivative_of_the_weights_alone_may_name_the_batch_size():
    def loss_fn(params, batch):
        scaled = jax.custom_jvp(lambda w: w)
        scaled.defjvps(lambda tangent, *_: tangent / len(batch["x"]))
        return jnp.mean(hidden(params, batch) * scaled(params["right"][0, 0]))

    assert_exact(loss_fn)


def test_a_bitwise_reduction_is_no_maximum():
    def flags(w, x):
        return w * jax.lax.reduce_or((x * w).astype(int), (0,)).astype(float)

    assert_exact(flags, given=(1.0, np.float32([1, 1, 2, 4])))


def test_equinoxs_batch_norm_takes_each_microbatchs_statistics():
    def loss_fn(params, batch, model_state):
        each = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
        z, model_state = each(hidden(params, batch), model_state)
        return jnp.mean(jnp.sin(z @ params["right"].T)), model_state

    with lenient():
        norm, first = eqx.nn.make_with_state(eqx.nn.BatchNorm)(24, "batch", mode="batch")
        options = [{}, {"loss_per_microbatch": True}]
        dps = [gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), None, 2, **own) for own in options]
        ends = [dp.step(dp.init(GIVEN[0], model_state=first), GIVEN[1])[0] for dp in dps]
    assert_close(*ends, 1e-4, 1e-5)


def test_devices_with_keys_of_their_own_report_one_loss():
    ours = gradtx.value_and_grad(lambda w, x, key: jax.random.uniform(key) * (w * x).mean(), "data")
    keys = jax.random.split(jax.random.key(0), 4)
    losses, _ = jax.pmap(ours, "data", in_axes=(None, 0, 0))(1.0, np.ones((4, 2)), keys)
    assert_close(losses, np.full(4, jax.random.uniform(keys[0])))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_microbatched_draws_and_counts_as_the_whole_batch_would(microbatches):
    def noisy(params, batch):
        kept = jax.random.bernoulli(jax.random.key(0), 0.5, batch["x"].shape)
        place = jnp.arange(len(kept), dtype=float)[:, None]
        return hidden(params, {"x": jnp.where(kept, batch["x"], place / len(kept))})

    in_parts = gradtx.microbatched(noisy, 4)

    def loss_fn(params, batch, function=in_parts):
        return jnp.mean(function(params, batch) ** 2)

    ours = jax.jit(gradtx.value_and_grad(loss_fn, microbatches=microbatches))(*GIVEN)
    assert_close(ours, jax.jit(jax.value_and_grad(lambda *x: loss_fn(*x, noisy)))(*GIVEN), 1e-4)


def test_evaluate_refuses_a_training_loss_whose_layers_mix_examples():
    dp = gradtx.data_parallel(sorted_by_expert, gradtx.sgd(1.0))
    with pytest.raises(ValueError, match=r"per_example.*per_batch=True"):
        dp.evaluate(dp.init(mixing.PARAMS), mixing.BATCHES)
