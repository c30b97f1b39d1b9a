import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
from tests.tokens import BATCHES, count, loss_fn, on_one_device
from tests.trees import assert_close, assert_equal, gradients, lenient, random_tree, train

RATE = gradtx.linear_schedule(0.1, 0.0, 20)
START, GRADS = random_tree(0), gradients(10)
EARLY, LATE = (jax.tree.map(lambda g, s=s: g[s], GRADS) for s in (slice(5), slice(5, None)))


@pytest.fixture(autouse=True)
def _optax_is_not_strict():
    with lenient():
        yield


def accumulating(library, tx):
    return optax.MultiSteps(tx, 3) if library is optax else gradtx.accumulate(tx, 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.sgd(RATE, 0.9),
        lambda lib: lib.adagrad(RATE),
        lambda lib: lib.rmsprop(RATE, centered=True, momentum=0.5, bias_correction=True),
        lambda lib: lib.adamw(RATE, weight_decay=RATE, mask=gradtx.vectors),
        lambda lib: lib.lars(1.0, 0.1),
        lambda lib: lib.chain(lib.clip_by_global_norm(1.0), lib.lamb(RATE)),
        lambda lib: lib.chain(lib.ema(0.5), lib.ema(0.9), lib.scale(-0.1)),
        lambda lib: lib.partition({1: lib.adam(RATE), 0: lib.sgd(RATE, 0.9)}, gradtx.vectors),
        lambda lib: accumulating(lib, lib.adam(RATE)),
        lambda lib: optax.inject_hyperparams(lib.adam)(RATE),
    ],
)
def test_a_job_moves_over_from_optax_and_does_not_notice(build):
    params, old = train(build(optax), START, EARLY)
    tx = build(gradtx)
    state = gradtx.adopt_state(tx.init(params), old)
    assert_close(train(tx, params, LATE, state)[0], train(build(optax), START, GRADS)[0])


def after_five(tx):
    return train(tx, START, EARLY)[1]


def adopted(new_tx, old_tx, **options):
    return gradtx.adopt_state(new_tx.init(START), after_five(old_tx), **options)


def test_adding_a_clip_a_schedule_and_skipping_keeps_moments_and_count():
    tx = gradtx.skip_nonfinite(gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adam(RATE)))
    state = adopted(tx, gradtx.adam(0.1))
    assert_equal(state.inner_state[1][0], after_five(gradtx.adam(0.1))[0])
    assert_close(gradtx.metrics(tx.update(START, state)[1])["learning_rate"], RATE(5))


def test_a_new_average_starts_its_own_count():
    state = adopted(gradtx.chain(gradtx.ema(0.9), gradtx.adam(RATE)), gradtx.adam(RATE))
    assert (state[0].count, state[1][0].count, state[1][1].count) == (0, 5, 5)


def test_moments_follow_their_parameters_into_groups():
    tx = gradtx.partition(
        {"a": gradtx.adam(0.1), "b": gradtx.lamb(0.1)}, {"dense": "a", "gain": "b"}
    )
    group = adopted(tx, gradtx.adam(0.1)).inner_states["b"].inner_state[0]
    assert (group.count, group.nu["gain"]) == (5, after_five(gradtx.adam(0.1))[0].nu["gain"])


TWO_TRACES = gradtx.chain(gradtx.trace(0.5), gradtx.trace(0.9), gradtx.scale(-1.0))
FROZEN = gradtx.chain(gradtx.adam(0.1), gradtx.freeze("gain"))


@pytest.mark.parametrize(
    ("new", "old", "message", "way_out"),
    [
        (
            gradtx.sgd(0.1),
            gradtx.adam(0.1),
            '"mu/dense/bias" .* would be lost',
            {"drop": ["mu", "nu"]},
        ),
        (FROZEN, gradtx.adam(0.1), '"mu/gain" .* would be lost', {"drop": "*/gain"}),
        (gradtx.adam(0.1), optax.lion(0.1), "of ScaleByLionState has no place", {"drop": "mu"}),
        (gradtx.lars(0.1), optax.sgd(0.1, 0.9), "would be lost", {"drop": "trace"}),
        (gradtx.sgd(0.1, 0.9), TWO_TRACES, "ambiguous.* 2 times in the old", {"drop": "trace"}),
        (TWO_TRACES, gradtx.sgd(0.1, 0.9), "ambiguous.* 2 in the new", {"drop": "trace"}),
        (gradtx.sgd(RATE, 0.9), optax.sgd(0.1, 0.9), "has none. Pass .* step=", {"step": 5}),
        (gradtx.sgd(0.1), gradtx.accumulate(gradtx.sgd(0.1), 3), "would be lost", {"drop": "*"}),
    ],
)
def test_it_refuses_to_guess_or_to_lose_a_moment(new, old, message, way_out):
    with pytest.raises(ValueError, match=f"^adopt_state: .*{message}"):
        adopted(new, old)
    assert jax.tree.structure(adopted(new, old, **way_out)) == jax.tree.structure(new.init(START))


def test_other_refusals():
    tx = gradtx.adam(0.1)
    with pytest.raises(ValueError, match=r'"mu" had shape \(3,\) and now has \(2,\)'):
        gradtx.adopt_state(tx.init(jnp.ones(2)), tx.init(jnp.ones(3)))
    with pytest.raises(ValueError, match=r'"mu" had shape \(2, 2\) and now has \(3, 3\)'):
        gradtx.adopt_state(tx.init(jnp.ones((3, 3))), tx.init(jnp.ones((2, 2))))
    with pytest.raises(TypeError, match="Restore a checkpoint into that first"):
        gradtx.adopt_state(tx.init(0.0), {"0": {"count": 1, "mu": 0.0, "nu": 0.0}})
    with pytest.raises(ValueError, match='drop="m" matches nothing'):
        adopted(tx, tx, drop="m")


def test_into_a_sharded_run():
    params, old, _ = on_one_device("optax")
    dp = gradtx.data_parallel(loss_fn, gradtx.lars(10.0), weight_fn=count)
    fresh = dp.init(params)
    state = fresh._replace(opt_state=gradtx.adopt_state(fresh.opt_state, old))
    assert state.opt_state[3].trace["mix"].sharding == fresh.opt_state[3].trace["mix"].sharding
    updates, _ = optax.lars(10.0).update(jax.grad(loss_fn)(params, BATCHES[0]), old[1], params)
    assert_close(dp.step(state, BATCHES[0])[0].params, optax.apply_updates(params, updates))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(old))


def test_between_nnx_optimizers():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    old, new = (nnx.Optimizer(model, lib.adam(RATE), wrt=nnx.Param) for lib in (optax, gradtx))
    old.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    new.opt_state = gradtx.adopt_state(new.opt_state, old.opt_state)
    new.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close(new.opt_state[0].mu["bias"][...], jnp.full(2, 0.19))
    assert_close(gradtx.metrics(new)["learning_rate"], RATE(1))


def test_adafactor_moves_over_from_optax():
    ours, theirs = (lib.adafactor(RATE, 4, momentum=0.5) for lib in (gradtx, optax))
    params, old = train(theirs, START, EARLY)
    state = gradtx.adopt_state(ours.init(params), old)
    assert_close(train(ours, params, LATE, state)[0], train(theirs, START, GRADS)[0])


def test_a_declared_state_is_matched_by_its_kind_and_not_by_its_name():
    def with_kind(kind, name):
        roles = {"seen": "count", "trace": "moment", "hyperparams": "moment"}
        return gradtx.declare_state(kind, **roles)(collections.namedtuple(name, roles))

    old = with_kind("mine", "Old")(jnp.array(5), jnp.ones(2), jnp.ones(2))
    zeros = jax.tree.map(jnp.zeros_like, tuple(old))
    assert_equal(tuple(gradtx.adopt_state(with_kind("mine", "New")(*zeros), old)), tuple(old))
    with pytest.raises(ValueError, match="would be lost"):
        gradtx.adopt_state(with_kind("other", "Old")(*zeros), old)


def injected(library, rate=0.1):
    return optax.inject_hyperparams(library.adamw)(rate, weight_decay=0)


def lowered_by_hand():
    tx = injected(optax)
    _, state = tx.update(1.0, tx.init(2.0), 2.0)
    return optax.tree.set(state, learning_rate=jnp.float32(0.001), weight_decay=jnp.float32(0.5))


@pytest.mark.parametrize(
    ("drop", "step"),
    [((), -0.002), ("hyperparams/weight_decay", -0.001), ("hyperparams", -0.1)],
    ids=str,
)
def test_injected_values_that_were_set_by_hand_are_carried(drop, step):
    tx = injected(gradtx)
    state = gradtx.adopt_state(tx.init(2.0), lowered_by_hand(), drop=drop)
    assert_close(tx.update(1.0, state, 2.0)[0], step, rtol=1e-4, atol=0)


def test_an_injected_schedules_last_value_does_not_replace_a_constant():
    state = adopted(injected(gradtx, 0.5), injected(optax, RATE))
    assert state.hyperparams["learning_rate"] == 0.5


@pytest.mark.parametrize(
    "tx",
    [gradtx.adamw(0.1), optax.adamw(0.1), optax.inject_hyperparams(gradtx.sgd)(0.1, 0.9)],
    ids=["constants", "Optax's", "another algorithm"],
)
def test_injected_values_are_not_lost_unasked(tx):
    moments = ["mu", "nu"] * hasattr(tx.init(2.0), "hyperparams")
    with pytest.raises(ValueError, match=r'would be lost.* pass drop="hyperparams"'):
        gradtx.adopt_state(tx.init(2.0), lowered_by_hand(), drop=moments)
    state = gradtx.adopt_state(tx.init(2.0), lowered_by_hand(), drop=[*moments, "hyperparams"])
    assert_close(tx.update(1.0, state, 2.0)[0], -0.1, rtol=1e-3)


def test_each_groups_injected_values_follow_its_label():
    def groups(library, *rates):
        each = {label: injected(library, rate) for label, rate in zip("ab", rates, strict=True)}
        return library.partition(each, {"dense": "a", "gain": "b"})

    new = gradtx.chain(gradtx.clip(1.0), groups(gradtx, 1.0, 1.0))
    states = adopted(new, groups(optax, 0.5, 0.25))[1].inner_states
    assert [states[k].inner_state.hyperparams["learning_rate"] for k in "ab"] == [0.5, 0.25]


def steps_on_ones(tx, params, state, count):
    ones = jax.tree.map(jnp.ones_like, params)
    return jax.lax.scan(lambda s, _: tx.update(ones, s, params)[::-1], state, length=count)


@pytest.mark.parametrize(
    ("old_tx", "tx", "width", "error"),
    [
        (optax.adam(1.0), gradtx.adam(1.0), 4, 1e-3),
        (gradtx.adam(1.0), gradtx.adam(1.0), 4, 1e-3),
        (*[gradtx.narrow_moments(gradtx.adam(1.0), 8)] * 2, 512, 0.1),
        (*[gradtx.adagrad(2050**0.5)] * 2, 4, 0.02),
        (*[gradtx.adafactor(1.0, 4, 0.8, 0, False, None)] * 2, 4, 1e-3),
    ],
    ids=["from Optax", "adam", "8 bits", "adagrad", "adafactor"],
)
def test_an_embeddings_new_rows_step_no_further_than_its_old_ones(old_tx, tx, width, error):
    old, new = ({"embed": jnp.zeros((rows, width)), "head": jnp.zeros(3)} for rows in (8, 10))
    state, _ = steps_on_ones(old_tx, old, old_tx.init(old), 2000)
    _, steps = steps_on_ones(tx, new, gradtx.adopt_state(tx.init(new), state), 100)
    by_row = -steps["embed"].mean(-1)
    assert_close(by_row[:, :8], np.ones((100, 8)), rtol=error)
    assert 1 - error < by_row[-1, 8:].min() <= by_row[:, 8:].max() < 1 + error


def test_new_rows_are_refused_in_a_moment_of_unknown_meaning():
    tx = optax.amsgrad(0.1)
    with pytest.raises(ValueError, match=r'"nu_max" had shape \(8,\) and now has \(10,\)'):
        gradtx.adopt_state(tx.init(jnp.ones(10)), tx.init(jnp.ones(8)))


@pytest.mark.parametrize("bits", [32, 8])
def test_grown_leaves_keep_their_master_weights_and_averages_on_a_mesh(bits):
    tx = gradtx.average_weights(gradtx.sgd(1e-3, 0.9), 0.9)
    tx = tx if bits == 32 else gradtx.narrow_moments(tx, 8)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        old = jax.device_put(jnp.ones((64, 64), jnp.bfloat16), jax.P("x"))
        old, state = train(tx, old, old[None])
        new = jax.device_put(np.concatenate([old, np.full((2, 64), 3, old.dtype)]), jax.P("x"))
        fresh = tx.init(new)
        state, grown = jax.device_get(state), gradtx.adopt_state(fresh, state)
    for before, first, after in zip(*map(jax.tree.leaves, (state, fresh, grown)), strict=True):
        assert after.sharding.is_equivalent_to(first.sharding, after.ndim)
        if after.ndim:
            assert_equal(after, np.concatenate([before, np.asarray(first)[64:]]))
