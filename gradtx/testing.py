"""Conformance checks for any `(init, update)` transform, to call from a unit test."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import AnyTransform, PyTree, checks
from gradtx.base.dtypes import is_key, is_trainable, widen_tree
from gradtx.base.extras import import_extra
from gradtx.engine import as_stage
from gradtx.sharding.zero import shard_optimizer

chex = import_extra("chex", "testing")

_STEPS = 4


@dataclasses.dataclass
class _Trial:
    tx: AnyTransform
    params: PyTree
    tolerance: float

    def gradients(self, seed: int = 0) -> list[PyTree]:
        rng = np.random.default_rng(seed)

        def draw(param: Any) -> jax.Array:
            return jnp.asarray(rng.normal(size=jnp.shape(param)), jnp.result_type(param))

        return [jax.tree.map(draw, self.params) for _ in range(_STEPS)]

    def run(self, update: Any, grads: list[PyTree]) -> tuple[list[PyTree], Any]:
        """Each step's updates, and the last state."""
        state, history = self.tx.init(self.params), []
        for grad in grads:
            updates, state = update(grad, state, self.params)
            history.append(updates)
        return history, state

    @functools.cached_property
    def jitted(self) -> Any:
        return jax.jit(self.tx.update)

    @functools.cached_property
    def expected(self) -> tuple[list[PyTree], Any]:
        return self.run(self.jitted, self.gradients())

    def assert_close(self, actual: PyTree, expected: PyTree) -> None:
        """Compare relative to each leaf's size, so that tiny updates hide no difference."""
        chex.assert_trees_all_equal_shapes(actual, expected)
        leaves = [jax.tree.leaves(widen_tree(tree)) for tree in (actual, expected)]
        for ours, theirs in zip(*leaves, strict=True):
            if not is_key(theirs):
                slack = self.tolerance * np.abs(np.asarray(theirs)).max(initial=0)
                chex.assert_trees_all_close(ours, theirs, rtol=0, atol=slack)


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _shapes(trial: _Trial) -> None:
    """The updates have the structure and shapes of the gradient."""
    chex.assert_trees_all_equal_shapes(trial.expected[0][0], trial.params)


def _jit(trial: _Trial) -> None:
    """`jit` changes nothing, so no state hides in Python."""
    trial.assert_close(trial.run(trial.tx.update, trial.gradients()), trial.expected)


def _vmap(trial: _Trial) -> None:
    """Runs that are batched with `vmap` equal separate runs."""
    both = _stacked([trial.gradients(), trial.gradients(seed=1)])
    batched = jax.vmap(lambda grads: trial.run(trial.jitted, grads)[0])(both)
    alone = [trial.expected[0], trial.run(trial.jitted, trial.gradients(seed=1))[0]]
    trial.assert_close(batched, _stacked(alone))


def _scan(trial: _Trial) -> None:
    """The state can be the carry of `lax.scan`."""

    def step(state: Any, grad: PyTree) -> tuple[Any, PyTree]:
        return trial.tx.update(grad, state, trial.params)[::-1]

    _, history = jax.lax.scan(step, trial.tx.init(trial.params), _stacked(trial.gradients()))
    trial.assert_close(history, _stacked(trial.expected[0]))


def _one_trace(trial: _Trial) -> None:
    """A jitted step is traced once."""
    traces = []

    def update(*arguments: Any) -> Any:
        traces.append(arguments)
        return trial.tx.update(*arguments)

    trial.run(jax.jit(update), trial.gradients())
    chex.assert_equal(len(traces), 1)


def _stable_types(trial: _Trial) -> None:
    """`update` keeps the state's types, also for bfloat16 parameters with float32 gradients."""

    def types(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: f"{x.dtype}{x.shape}{'~' * x.weak_type}", tree)

    def narrow(leaf: Any) -> Any:
        return leaf.astype(jnp.bfloat16) if leaf.dtype == jnp.float32 else leaf

    for params in (trial.params, jax.tree.map(narrow, trial.params)):
        before = jax.eval_shape(trial.tx.init, params)
        _, after = jax.eval_shape(trial.tx.update, trial.params, before, params)
        chex.assert_equal(types(after), types(before))


def _empty_tree(trial: _Trial) -> None:
    """A tree with no leaves passes, since `masked` and `partition` may hand one over."""
    updates, _ = trial.tx.update({}, trial.tx.init({}), {})
    chex.assert_equal(updates, {})


def _none_leaves(trial: _Trial) -> None:
    """A None in place of a leaf stays None, as Equinox needs."""
    leaves, treedef = jax.tree.flatten(trial.params)
    holed = jax.tree.unflatten(treedef, [*leaves[:-1], None])
    updates, _ = jax.eval_shape(trial.tx.update, holed, trial.tx.init(holed), holed)
    chex.assert_trees_all_equal_structs(updates, holed)


def _zero_gradient(trial: _Trial) -> None:
    """A gradient of zero gives finite updates and state."""
    zeros = [jax.tree.map(jnp.zeros_like, trial.params)] * _STEPS
    results = jax.tree.leaves(trial.run(trial.jitted, zeros))
    chex.assert_tree_all_finite([leaf for leaf in results if is_trainable(leaf)])


def _storable(trial: _Trial) -> None:
    """The state holds only what both `flax.serialization` and Orbax can store."""

    def check(node: Any) -> None:
        if isinstance(node, dict):
            assert all(isinstance(key, str) for key in node), f"keys {list(node)} are not strings"
            check(tuple(node.values()))
        elif isinstance(node, tuple | list):
            for child in node:
                check(child)
        elif isinstance(node, jax.Array):
            assert node.size and not is_key(node), "an array is empty, or a typed random key"
        else:
            # A moment has the parameters' own class, such as a model's, which is theirs to store.
            assert node is None or isinstance(node, type(trial.params)), f"it holds a {type(node)}"

    check(trial.expected[1])


def _sharded(trial: _Trial) -> None:
    """Sharded over two devices along any axis, the transform gives its whole result."""
    for axis in range(max([1, *map(jnp.ndim, jax.tree.leaves(trial.params))])):
        _sharded_along(trial, axis)


def _sharded_along(trial: _Trial, axis: int) -> None:
    def divides(x: jax.Array) -> bool:
        return x.ndim > axis and x.shape[axis] % 2 == 0

    def halves(x: jax.Array) -> jax.Array:
        return jnp.stack(jnp.split(x, 2, axis) if divides(x) else [x, x])

    along = jax.P(*[None] * axis, "device")
    specs = jax.tree.map(lambda x: along if divides(x) else jax.P(), trial.params)
    split = shard_optimizer(trial.tx, "device", elementwise=True, param_specs=specs)

    def run(params: PyTree, grads: list[PyTree]) -> list[PyTree]:
        return _Trial(split, params, trial.tolerance).run(jax.jit(split.update), grads)[0]

    # `vmap` stands in for the devices, so that this runs on any machine. Its collectives work
    # only where JAX does not track which values vary, as inside this one-device `shard_map`.
    shards = jax.jit(
        jax.shard_map(
            jax.vmap(run, axis_name="device"),
            mesh=jax.sharding.Mesh(np.array(jax.local_devices()[:1]), "host"),
            in_specs=jax.P(),
            out_specs=jax.P(),
            check_vma=False,
        )
    )(*jax.tree.map(halves, (trial.params, trial.gradients())))
    trial.assert_close(shards, jax.tree.map(halves, trial.expected[0]))


CHECKS: dict[str, Callable[[_Trial], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        _shapes,
        _jit,
        _vmap,
        _scan,
        _one_trace,
        _stable_types,
        _empty_tree,
        _none_leaves,
        _zero_gradient,
        _storable,
        _sharded,
    )
}


@checks.checked
def check_transform(
    tx: AnyTransform, params: PyTree = None, *, omit: Collection[str] = (), tolerance: float = 1e-4
) -> None:
    """Run the conformance checks on `tx`, and raise an AssertionError that names each failure.

    Args:
        tx: The transform.
        params: Floating parameters to try it on, which its patterns must match. By default
            `dense/kernel`, `dense/bias` and the scalar `gain`.
        omit: The checks that `tx` is not meant to pass, by the names that a failure shows.
        tolerance: The largest difference allowed, relative to a leaf's largest element.
    """
    as_stage("tx", tx)
    omit = [omit] if isinstance(omit, str) else omit
    for name in omit:
        checks.one_of("each of omit", name, CHECKS)
    if params is None:
        kernel = np.linspace(-1, 2, 24, dtype=np.float32).reshape(6, 4)
        params = {"dense": {"kernel": kernel, "bias": kernel[1]}, "gain": np.float32(1.5)}
    trial = _Trial(tx, jax.tree.map(jnp.asarray, params), tolerance)
    failures = {}
    for name, check in CHECKS.items():
        if name not in omit:
            try:
                check(trial)
            except Exception as error:  # a transform that crashes has failed the check too
                failures[name] = error
    if failures:
        report = "".join(
            f"\n[{name}] {CHECKS[name].__doc__}\n    {error!r:.400}"
            for name, error in failures.items()
        )
        raise AssertionError(f"check_transform: failed{report}") from next(iter(failures.values()))
