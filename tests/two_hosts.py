"""One of two processes with two devices each, which stand for two hosts."""

import sys

import jax
import numpy as np

from tests.worker import join

if __name__ == "__main__":
    port, process = map(int, sys.argv[1:3])
    jax.config.update("jax_num_cpu_devices", 2)
    join(port, process)

    import gradtx
    from gradtx.sharding.hosts import from_all_processes
    from gradtx.train import plan
    from tests import tokens
    from tests.trees import assert_close, lenient

    own = [jax.tree.map(lambda x: np.split(x, 2)[process], batch) for batch in tokens.BATCHES]
    params, hybrid = jax.device_get(tokens.PARAMS), {"shard": "params", "shard_over": "local"}
    for name, microbatches in {"sgd": 1, "optax": 2, "shampoo": 3}.items():
        dp = gradtx.data_parallel(
            tokens.loss_fn, tokens.OPTIMIZERS[name], None, microbatches, **hybrid
        )
        assert dict(dp.mesh.shape) == {"host": 2, "local": 2}
        with lenient():
            state, _ = tokens.run(dp, params, own)
        ours = from_all_processes((state.params, state.opt_state), tiled=True)
        assert_close(ours, tokens.on_one_device(name)[:2], 1e-4, 1e-5)
        print(name)
    gradtx.save(sys.argv[3], state)

    # Alone, the second process would choose one microbatch, and then hang in a collective.
    def trainer(microbatches):
        tx = tokens.OPTIMIZERS["sgd"]
        return gradtx.data_parallel(tokens.loss_fn, tx, None, microbatches, **hybrid)

    own = jax.tree.map(lambda x: np.tile(x, (4, 1)), own)
    whole = jax.tree.map(lambda x: np.tile(x, (4, 1)), tokens.BATCHES[0])
    needed = trainer(4).plan(params, whole).peak
    plan.capacity_of = lambda mesh: 10**9 if process else round(1.06 * needed)
    state, _ = tokens.run(dp := trainer("auto"), params, own)
    ours = from_all_processes(state.params, tiled=True)
    assert_close(ours, tokens.on_one_device("sgd")[0], 1e-4, 1e-5)
    found = dp.plan(params, whole)
    assert found.microbatches > 1 and 0 < found.sent_between_hosts < found.sent
    print("auto")
