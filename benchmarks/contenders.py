"""One optimizer's step in each library, checked for agreement and timed side by side."""

import dataclasses
import importlib.util
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.timing import interleaved, summary
from benchmarks.trees import TREES, Shapes

HAS_TORCH = importlib.util.find_spec("torch") is not None
RATE, DECAY = 0.01, 0.01


@dataclasses.dataclass(frozen=True)
class Method:
    """One optimizer, built from either library.

    `passes` is how often the step must read or write each parameter's worth of float32.
    """

    build: Callable[[Any], Any]
    passes: int
    torch: Callable[[Any, list[Any]], Any] | None = None


def _lamb(library: Any, **ours: Any) -> Any:
    return library.lamb(RATE, weight_decay=DECAY, **ours)


def _nesterov(library: Any) -> Any:
    return gradtx.nesterov(RATE, 0.9) if library is gradtx else optax.sgd(RATE, 0.9, True)


def _lamb_by_layer(library: Any) -> Any:
    if library is gradtx:
        return _lamb(gradtx, stacked="blocks/*")
    # Optax has no notion of stacked layers, so its users map the optimizer over them.
    plain = _lamb(optax)
    mapped = optax.GradientTransformation(jax.vmap(plain.init), jax.vmap(plain.update))
    return optax.partition(
        {True: mapped, False: plain}, lambda tree: {k: k.startswith("blocks/") for k in tree}
    )


METHODS = {
    "sgd": Method(lambda lib: lib.sgd(RATE), 3, lambda o, p: o.SGD(p, RATE, fused=True)),
    "momentum": Method(
        lambda lib: lib.sgd(RATE, 0.9), 5, lambda o, p: o.SGD(p, RATE, 0.9, fused=True)
    ),
    "nesterov": Method(_nesterov, 5),
    "adagrad": Method(lambda lib: lib.adagrad(RATE), 5),
    "rmsprop": Method(lambda lib: lib.rmsprop(RATE), 5),
    "adam": Method(lambda lib: lib.adam(RATE), 7, lambda o, p: o.Adam(p, RATE, fused=True)),
    "adamw": Method(
        lambda lib: lib.adamw(RATE, weight_decay=DECAY),
        7,
        lambda o, p: o.AdamW(p, RATE, weight_decay=DECAY, fused=True),
    ),
    "lars": Method(lambda lib: lib.lars(1.0, DECAY), 7),
    "lamb": Method(_lamb, 10),
    "clip+lamb": Method(lambda lib: lib.chain(lib.clip_by_global_norm(1.0), _lamb(lib)), 11),
    "lamb by layer": Method(_lamb_by_layer, 10),
}


def random_arrays(shapes: Shapes, seed: int, dtype: Any = jnp.float32) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        path: (0.1 * rng.standard_normal(shape, np.float32)).astype(dtype)
        for path, shape in shapes.items()
    }


def step_function(library: Any, tx: Any) -> Any:
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return library.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


class JaxRun:
    """A compiled step with its buffers."""

    def __init__(self, library: Any, tx: Any, params: Any, grads: Any) -> None:
        self.params, self.grads = jax.tree.map(jnp.array, params), grads
        self.state = tx.init(self.params)
        start = time.perf_counter()
        lowered = step_function(library, tx).lower(self.params, self.state, grads)
        traced = time.perf_counter()
        self.step = lowered.compile()
        self.costs = {
            "trace": traced - start,
            "compile": time.perf_counter() - traced,
            "scratch": self.step.memory_analysis().temp_size_in_bytes,
        }

    def __call__(self) -> Any:
        self.params, self.state = self.step(self.params, self.state, self.grads)
        return next(iter(self.params.values()))

    def values(self) -> dict[str, np.ndarray]:
        return {path: np.asarray(value, np.float32) for path, value in self.params.items()}


class TorchRun:
    """The same step by one of PyTorch's fused optimizers."""

    def __init__(self, build: Any, params: Any, grads: Any) -> None:
        import torch

        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self.block_until_ready = torch.cuda.synchronize if device == "cuda" else lambda: None
        self.params = {path: torch.tensor(value, device=device) for path, value in params.items()}
        for path, param in self.params.items():
            param.grad = torch.tensor(np.asarray(grads[path]), device=device)
        self.optimizer = build(torch.optim, list(self.params.values()))
        self.costs: dict[str, float] = {}

    def __call__(self) -> Any:
        self.optimizer.step()
        return self

    def values(self) -> dict[str, np.ndarray]:
        return {path: param.cpu().numpy() for path, param in self.params.items()}


def torch_runs_here() -> bool:
    if not HAS_TORCH:
        return False
    import torch

    backend = jax.default_backend()
    return backend == "cpu" or (backend == "gpu" and torch.cuda.is_available())


def check_agreement(runs: dict[str, Any], start: dict[str, np.ndarray], tolerance: float) -> None:
    """After two steps, every peer must have moved each leaf as gradtx has."""
    for run in runs.values():
        run(), run()
    ours = runs["gradtx"].values()
    for name, run in runs.items():
        for path, theirs in run.values().items():
            moved = np.linalg.norm(theirs - start[path].astype(np.float32))
            if not np.linalg.norm(ours[path] - theirs) <= tolerance * moved:
                raise AssertionError(f"gradtx and {name} disagree on {path}")


def copy_run(size: int) -> Callable[[], Any]:
    """`a += b` on one array: three passes at the speed of this machine's memory."""
    arrays = [jnp.zeros(size), jnp.ones(size)]
    add = jax.jit(jnp.add, donate_argnums=0)

    def run() -> Any:
        arrays[0] = add(*arrays)
        return arrays[0]

    return run


def measure(tree: str, method_name: str, dtype: str, rounds: int) -> dict[str, Any]:
    shapes, method = TREES[tree](), METHODS[method_name]
    params = random_arrays(shapes, 0, jnp.dtype(dtype))
    grads = jax.tree.map(jnp.array, random_arrays(shapes, 1, jnp.dtype(dtype)))
    jax.clear_caches()
    runs: dict[str, Any] = {
        name: JaxRun(library, method.build(library), params, grads)
        for name, library in [("gradtx", gradtx), ("optax", optax)]
    }
    if method.torch and dtype == "float32" and torch_runs_here():
        runs["torch"] = TorchRun(method.torch, params, grads)
    # Optax rounds its moments and every step to bfloat16, so there it agrees only roughly.
    check_agreement(runs, params, 2e-3 if dtype == "float32" else 0.25)
    sizes = [math.prod(shape) for shape in shapes.values()]
    times = interleaved(runs | {"copy": copy_run(sum(sizes))}, rounds)
    # In bfloat16 the gradient and parameter take 1.5 passes, not 3, and the master copy 2.
    passes = method.passes + (0 if dtype == "float32" else 0.5)
    return {
        "tree": tree,
        "method": method_name,
        "dtype": dtype,
        "largest_leaf": 4 * max(sizes),
        "over_floor": summary(times["gradtx"] / (times["copy"] * passes / 3)),
        "libraries": {
            name: run.costs
            | {"step": summary(times[name]), "over_gradtx": summary(times[name] / times["gradtx"])}
            for name, run in runs.items()
        },
    }
