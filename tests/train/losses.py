"""What the tests of whole and cut batches share."""

import jax
import numpy as np

import gradtx
from tests import mixing
from tests.tokens import mesh_of

ONES = np.ones(8, np.float32)


def stepped(loss_fn, params, batch, devices=4, loss_args=None, **options):
    """The gradient, and the metrics."""
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), mesh_of(devices), **options)
    state, metrics = dp.step(dp.init(params), batch, loss_args=loss_args)
    return jax.tree.map(
        lambda a, b: np.asarray(a, "f") - np.asarray(b, "f"), params, state.params
    ), metrics


def per_example(params, batch):
    return mixing.route(params, batch)[0]
