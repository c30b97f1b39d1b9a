"""One of two processes that test_processes.py starts. It names each check that it passes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.worker import join

if __name__ == "__main__":
    port, process = map(int, sys.argv[1:])
    jax.config.update("jax_num_cpu_devices", 1)
    join(port, process)

    import gradtx
    from gradtx.sharding.hosts import from_all_processes
    from tests import mixing, tokens
    from tests.trees import assert_close

    device_put = jax.device_put

    def put_without_comparing(x, device=None, **options):
        spans = not getattr(device, "is_fully_addressable", True)
        assert not spans or (isinstance(x, jax.Array) and not x.is_fully_addressable), (
            "gathers copies"
        )
        return device_put(x, device, **options)

    jax.device_put = put_without_comparing
    for name, loss_fn in mixing.LOSSES.items():
        dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), shard="params")
        state = dp.init(jax.device_get(mixing.PARAMS))
        assert state.params["left"].addressable_data(0).shape == (3, 24)
        for batch in mixing.BATCHES:
            state, _ = dp.step(state, jax.tree.map(lambda x: np.split(x, 2)[process], batch))
        params = from_all_processes(state.params, tiled=True)
        assert_close(params, mixing.on_one_device(loss_fn), 1e-4, 1e-5)
        print(name)

    tx = tokens.OPTIMIZERS["shampoo"]
    dp = gradtx.data_parallel(tokens.loss_fn, tx, shard="params")
    own = [jax.tree.map(lambda x: np.split(x, 2)[process], batch) for batch in tokens.BATCHES]
    state, _ = tokens.run(dp, jax.device_get(tokens.PARAMS), own)
    ours = from_all_processes((state.params, state.opt_state), tiled=True)
    assert_close(ours, tokens.on_one_device("shampoo")[:2], 1e-4, 1e-5)
    print("shampoo")

    dp = gradtx.data_parallel(lambda w, x: jnp.mean((w - x) ** 2), gradtx.sgd(0.1))
    state = dp.init(0.0)
    with pytest.raises(ValueError, match=r'batches of \[1, 2\] examples.* last="drop"'):
        dp.step(
            state, list(gradtx.minibatches(np.float32([1] * 4 + [0, 0, 9]), 4, shuffle=False))[-1]
        )
    state, _ = dp.step(state, np.ones(3, "f"))
    # In each of these, the first process repeats the batch of the step before.
    for other, cause in [
        (np.ones(2, "f"), r"batches of \[2, 3\] examples"),
        (np.ones(0, "f"), r"batches of \[0, 3\] examples"),
        (np.ones((3, 2), "f"), "different shapes or dtypes"),
        (np.ones(3, "i"), "different shapes or dtypes"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dp.step(state, other if process else np.ones(3, "f"))
    state, _ = dp.step(state, np.ones(3, "f"))
    assert_close((state.step, state.params), (2, 0.36))
    print("uneven")
    with pytest.raises(ValueError, match="different numbers of batches"):
        dp.evaluate(state, [np.ones(2)] * (1 + process))
    with pytest.raises(ValueError, match="different shapes or dtypes"):
        dp.evaluate(state, [np.ones((2, 1 + process))])
    print("evaluate")
