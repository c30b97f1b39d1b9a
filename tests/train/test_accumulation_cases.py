"""Losses and calls whose value a mean over microbatches gets wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests import tokens
from tests.tokens import mesh_of
from tests.train.losses import stepped
from tests.trees import assert_close

RNG = np.random.default_rng(0)


def trainer(loss_fn, rate=0.0, **options):
    return gradtx.data_parallel(loss_fn, gradtx.sgd(rate), mesh_of(4), 2, **options)


def test_a_clipped_count_after_a_first_batch_that_hides_it():
    def positives(batch):
        return jnp.maximum(batch["is_positive"].sum(), 1)

    dp = trainer(lambda w, b: jnp.sum(w * b["x"]) / positives(b), weight_fn=positives)
    ones = np.ones(16, "f")
    state, _ = dp.step(dp.init(1.0), {"x": ones, "is_positive": ones})
    assert dp.step(state, {"x": ones, "is_positive": np.tile([1.0, 0], 8)})[1]["loss"] == 2


def test_a_weight_fn_cannot_change_the_gradient():
    def of_sequences(params, batch):
        one = jax.tree.map(lambda x: x[:, None], batch | {"mask": batch["mask"].at[:, 0].set(1)})
        return jax.vmap(tokens.loss_fn, (None, 0))(params, one).mean()

    params = jax.tree.map(lambda x: 0.02 / 0.3 * x, tokens.PARAMS)
    given = params, jax.tree.map(jnp.asarray, tokens.BATCHES[0])
    grad, _ = stepped(of_sequences, *given, microbatches=2, weight_fn=tokens.count)
    assert_close(grad, jax.jit(jax.grad(of_sequences))(*given), 1e-4, 1e-7)


def test_weights_relative_to_the_largest():
    dp = trainer(lambda w, x: jnp.mean(w * x / x.max()))
    state, _ = dp.step(dp.init(1.0), np.ones(16, "f"))
    x = np.float32([1] * 15 + [4])
    assert_close(dp.step(state, x)[1]["loss"], x.mean() / 4)


def test_normalised_advantages_times_a_trained_vector():
    def loss_fn(params, x):
        advantages = x @ params["value"]
        advantages = (advantages - advantages.mean()) / advantages.std()
        return jnp.mean(jnp.tanh(advantages[:, None] * x * params["scale"][None]))

    given = {"value": jnp.arange(3.0), "scale": jnp.ones(3)}, RNG.normal(size=(16, 3)).astype("f")
    ours = gradtx.value_and_grad(loss_fn, microbatches=2)
    assert_close(jax.jit(ours)(*given), jax.jit(jax.value_and_grad(loss_fn))(*given), 1e-4, 1e-5)


def test_a_key_in_loss_args_draws_for_each_example():
    def loss_fn(w, x, rng):
        steps = jax.random.randint(rng, (len(x),), 0, 10**6)
        return jnp.mean(w * x * steps.astype(float)), steps

    given = {"rng": jax.random.key(0)}
    _, metrics = stepped(loss_fn, 1.0, np.ones(32, "f"), 4, given, microbatches=2, has_aux=True)
    assert metrics["aux"].tolist() == jax.random.randint(given["rng"], (32,), 0, 10**6).tolist()


def test_a_sum_that_is_built_in_a_ref():
    def loss_fn(w, x):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += jnp.sum((w * x) ** 2)
        return total[...]

    x = np.arange(16, dtype="f")
    grad, metrics = stepped(loss_fn, 0.5, x, microbatches=2)
    assert_close((metrics["loss"], grad), (x @ x / 4, x @ x))


def test_evaluate_refuses_a_function_that_names_its_batch_size():
    def perplexity(_, x):
        return jnp.exp(x[jnp.arange(8), x.argmax(1)].mean())

    dp = trainer(lambda w, x: w)
    with pytest.raises(ValueError, match=r"fails on a batch of 16.*per_batch=True"):
        dp.evaluate(dp.init(1.0), [np.ones((8, 3)), np.zeros((8, 3))], perplexity)


@pytest.mark.parametrize("options", [{}, {"loss_per_microbatch": True}], ids=str)
def test_a_sum_over_tokens_that_are_sliced_and_padded_to_a_tile(options):
    def loss_fn(w, x):
        losses = (w * x[:32]).ravel()
        xent_sum = jnp.pad(losses, (0, -len(losses) % 256)).sum()
        return xent_sum / len(losses), {"xent_sum": xent_sum}

    _, metrics = stepped(
        loss_fn, 1.0, np.ones((32, 4), "f"), microbatches=2, has_aux=True, **options
    )
    assert (metrics["loss"], metrics["xent_sum"]) == (1, 128)


def test_a_loss_may_take_its_labels_out_of_the_batch():
    def loss_fn(w, batch):
        return jnp.mean(w * batch.pop("labels") * batch["x"])

    batch, count = dict.fromkeys(["labels", "x"], np.ones(16, "f")), lambda b: b["labels"].sum()
    assert stepped(loss_fn, 1.0, batch, microbatches=2, weight_fn=count)[0] == 1


def test_an_eval_fn_needs_nothing_that_weight_fn_reads():
    dp = trainer(tokens.loss_fn, weight_fn=tokens.count)
    batches = [{"x": np.ones(4)}, {"x": np.zeros(12)}]
    assert dp.evaluate(dp.init(1.0), batches, lambda w, batch: batch["x"].mean()) == 0.25


def test_an_auxiliary_output_may_be_called_loss():
    def loss_fn(w, x):
        return jnp.mean(w * x) + 1, {"loss": jnp.mean(w * x)}

    _, metrics = stepped(loss_fn, 2.0, np.ones(16, "f"), microbatches=2, has_aux=True)
    assert (metrics["loss"], metrics["aux/loss"]) == (3, 2)


def test_the_first_step_runs_only_the_program_that_was_planned(monkeypatch):
    dp = trainer(tokens.loss_fn)
    state, ran = dp.init(tokens.PARAMS), []
    dp.lower(state, tokens.BATCHES[0]).compile()
    jit = jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, **options: ran.append(f) or jit(f, **options))
    _, metrics = dp.step(state, tokens.BATCHES[0])
    assert not ran
    assert_close(jit(dp.step)(dp.init(tokens.PARAMS), tokens.BATCHES[0])[1], metrics)


@pytest.mark.parametrize("shard", ["state", "params"])
def test_a_profile_shows_the_models_own_lines(shard):
    def loss_fn(w, x):
        return jax.lax.erf(x @ w).mean()

    dp = trainer(loss_fn, shard=shard)
    text = dp.lower(dp.init(np.ones((8, 8), "f")), np.ones((16, 8), "f")).as_text(debug_info=True)
    assert f'test_accumulation_cases.py":{loss_fn.__code__.co_firstlineno + 1}:' in text
