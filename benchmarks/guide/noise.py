"""What the gradient's noise is, and what momentum and a falling learning rate do to it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

import gradtx
from benchmarks.study.runs import Trainer
from benchmarks.study.workloads import WORKLOADS
from benchmarks.timing import table
from examples import datasets

MLP = WORKLOADS["mlp"]


def _gradient_errors(folder: Path) -> tuple[Any, gradtx.GradientNoise]:
    """For the MLP after 400 steps: `errors(batch_size, draws)`, and the noise on one batch."""
    trainer = Trainer(MLP, folder, 128, lambda _: gradtx.sgd(0.02, 0.9))
    params = trainer.advance({}, trainer.start({}, 0), trainer.order(0, 400))[0].params
    data, rng = trainer.splits["training"], np.random.default_rng(0)

    @jax.jit
    def gradient(data: Any, rows: jax.Array) -> jax.Array:
        return ravel_pytree(jax.grad(MLP.loss)(params, jax.tree.map(lambda x: x[rows], data)))[0]

    true = gradient(data, jnp.arange(trainer.rows))

    def errors(batch_size: int, draws: int) -> Any:
        return (gradient(data, rng.choice(trainer.rows, batch_size)) - true for _ in range(draws))

    probe = jax.tree.map(lambda x: x[:4096], data)
    return errors, gradtx.gradient_noise(MLP.loss, params, probe)


def variance(folder: Path, figure: Figure) -> str:
    """The variance of a batch's gradient against the batch size"""
    errors, noise = _gradient_errors(folder)
    sizes = 4 ** np.arange(7)
    measured = [np.mean([e @ e for e in errors(size, 100)]) for size in sizes]
    axes = figure.subplots()
    axes.loglog(sizes, measured, "o", label="measured over 100 batches")
    axes.loglog(sizes, float(noise.variance) / sizes, label="gradient_noise's variance / B")
    axes.axhline(noise.signal, color="gray", linestyle="--", label="its signal")
    axes.set(xlabel="batch size B", ylabel="mean ‖g − ∇f‖²")
    axes.legend()
    slope = np.polyfit(np.log(sizes), np.log(measured), 1)[0]
    return f"The fitted slope is {slope:.2f}. The lines cross at {noise.noise_scale:.0f} examples."


def _path(tx: Any, gradient: Any, start: Any, batches: Any) -> Any:
    """The parameters after each batch."""

    def step(carry: Any, batch: Any) -> Any:
        updates, state = tx.update(gradient(carry[0], batch), carry[1])
        params = gradtx.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (start, tx.init(start)), batches)[1]


def momentum(folder: Path, figure: Figure) -> str:
    """Momentum's effect on the variance, and on a path through a narrow valley"""
    errors, noise = _gradient_errors(folder)
    left, right = figure.subplots(1, 2)
    betas, shares = np.array([0, 0.5, 0.8, 0.9, 0.95]), []
    for beta in betas:
        tx = gradtx.ema(beta)
        update, state, squares = jax.jit(tx.update), tx.init(next(errors(32, 1))), []
        for error in errors(32, 800):
            average, state = update(error, state)
            squares.append(float(average @ average))
        shares.append(np.mean(squares[100:]) / float(noise.variance / 32))
    smooth = np.linspace(0, 0.95)
    left.semilogy(betas, shares, "o", label="measured at batch 32")
    left.semilogy(smooth, (1 - smooth) / (1 + smooth), label="(1 − β) / (1 + β)")
    left.set(xlabel="momentum β", ylabel="variance ÷ one batch's")
    left.legend()

    curvatures, start, losses = jnp.array([1.0, 50.0]), jnp.array([-10.0, 1.0]), []
    for name, beta in [("no momentum", 0.0), ("averaged momentum 0.5", 0.5)]:
        tx = gradtx.chain(gradtx.ema(beta, debias=False), gradtx.sgd(0.039))
        path = np.vstack([start, _path(tx, lambda w, _: curvatures * w, start, np.arange(30))])
        right.plot(*path.T, ".-", linewidth=1, label=name)
        losses.append(np.abs(np.diff(path[:, 1])).sum())
    right.plot(0, 0, "k*")
    right.set(
        xlabel="along the valley (curvature 1)", ylabel="across it (curvature 50)", ylim=(-1.1, 1.6)
    )
    right.legend(loc="upper right")
    return (
        f"At β = 0.9 the variance is {shares[3]:.3f} of one batch's, where the formula gives "
        f"{0.1 / 1.9:.3f}. In 30 steps at one learning rate, the path travels {losses[0]:.1f} "
        f"across the valley without momentum and {losses[1]:.1f} with it."
    )


def floor(folder: Path, figure: Figure) -> str:
    """The loss above its minimum, with fixed and falling learning rates"""
    data, decay, steps = datasets.digits()[0], 0.01, 20_000
    x, y = jnp.asarray(data["image"].reshape(-1, 64)), jnp.asarray(data["label"])

    def loss(w: jax.Array, rows: Any = slice(None)) -> jax.Array:
        errors = optax.softmax_cross_entropy_with_integer_labels(x[rows] @ w, y[rows])
        return errors.mean() + decay * jnp.sum(w**2) / 2

    solver = LogisticRegression(C=1 / decay / len(y), fit_intercept=False, tol=1e-9, max_iter=5000)
    least = loss(jnp.asarray(solver.fit(np.asarray(x, float), y).coef_.T))
    shown = np.unique(np.geomspace(1, steps, 300).astype(int))
    axes, rows = figure.subplots(), []
    for name, size, rate in [
        ("fixed learning rate, batch 8", 8, 0.3),
        ("fixed learning rate, batch 64", 64, 0.3),
        ("learning rate falling as 1/t, batch 8", 8, gradtx.inverse_power_schedule(0.3, 1, 300)),
    ]:
        batches = np.random.default_rng(0).choice(len(y), (steps, size))
        path = _path(gradtx.sgd(rate), jax.grad(loss), jnp.zeros((64, 10)), batches)
        excess = jax.lax.map(loss, path[shown - 1]) - least
        axes.loglog(shown, excess, linewidth=1, label=name)
        rows.append([name, f"{excess[-15:].mean():.2g}"])
    axes.set(xlabel="step", ylabel="loss − least loss")
    axes.legend()
    return table(["Run", "Loss above the minimum, at the end"], rows)
