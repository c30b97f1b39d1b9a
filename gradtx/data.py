"""Batches: trees of arrays whose leading axis counts examples."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from gradtx.base import PyTree, checks
from gradtx.tree import FlatTree
from gradtx.tree.paths import is_hole


def batch_size_of(caller: str, batch: PyTree) -> int:
    """The number of examples that all leaves of `batch` share."""
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(batch)]
    if shapes and all(shape and shape[0] == shapes[0][0] > 0 for shape in shapes):
        return shapes[0][0]
    flat = FlatTree(batch)
    total = {}
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        if is_hole(leaf):
            continue
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f'{caller}: the batch\'s leaf "{path}" is {leaf!r}, not an array with examples. '
                "Convert lists with np.asarray, and keep scalars out of the batch."
            )
        total[leaf.shape[0]] = path
    if len(total) > 1:
        counts = " but ".join(f'"{path}" has {count}' for count, path in total.items())
        raise ValueError(
            f"{caller}: the leaves differ in their number of examples: {counts}. Put examples on "
            "axis 0 of every leaf."
        )
    raise ValueError(f"{caller}: the batch has no examples.")


def check_divides(caller: str, total: int, devices: int, microbatches: int) -> None:
    """Refuse a batch that does not split into equal parts."""
    parts = devices * microbatches
    if total % parts:
        below = total // parts * parts
        sizes = f"{below} or {below + parts}" if below else f"{parts}"
        raise ValueError(
            f"{caller}: {total} examples do not split into {devices} devices x {microbatches} "
            f"microbatches. Use {sizes}, or pad and mask the loss. "
            'If this is an epoch\'s last batch, give minibatches last="drop".'
        )


class Minibatches(Iterator[PyTree]):
    """An iterator that knows how many batches it has left, for progress bars."""

    def __init__(self, batches: Iterator[PyTree], length: int) -> None:
        self._batches = batches
        self._left = length

    def __next__(self) -> PyTree:
        batch = next(self._batches)
        self._left -= 1
        return batch

    def __len__(self) -> int:
        return self._left


@checks.checked
def minibatches(
    data: PyTree,
    batch_size: int,
    *,
    seed: checks.Whole = 0,
    epochs: checks.Whole | None = None,
    steps: checks.Whole | None = None,
    shuffle: bool = True,
    replace: bool = False,
    last: Literal["keep", "drop"] = "keep",
    start: checks.Whole = 0,
    process_index: checks.Whole | None = None,
    process_count: checks.Count | None = None,
) -> Minibatches:
    """Iterate over arrays in memory, one batch of examples at a time.

    Each epoch has a shuffle of its own, which depends only on `seed` and the epoch's number. So
    ask for all epochs in one call, or pass a new seed to each call.

    Args:
        data: An array, or a tree of arrays with the same number of examples.
        batch_size: The examples in a batch, over all processes: from 1 to the whole set.
        seed: Fixes the order.
        epochs: How many passes to make. One, if `steps` is not given either.
        steps: How many batches to give in all, over as many epochs as that takes.
        shuffle: If False, examples come in their own order.
        replace: Whether to draw each batch independently, with replacement. All are then full.
        last: What becomes of the examples that do not fill an epoch's last batch. With "keep" they
            form a short batch. With "drop" they sit out that epoch, so all batches have one shape.
        start: How many batches to pass over, such as `state.step` when resuming.
        process_index: Which share of each batch to give; by default this process's.
        process_count: Into how many shares to cut it; by default one for each JAX process. Every
            process must then pass the same data. Pass 1 if each has loaded different data.

    Examples:
        >>> [batch.tolist() for batch in gradtx.minibatches(np.arange(5), 2, shuffle=False)]
        [[0, 1], [2, 3], [4]]
    """
    total = batch_size_of("minibatches", data)
    index, shares = _share(process_index, process_count)
    batch_size = _checked_size(batch_size, shares)
    checks.require(shuffle or not replace, "replace=True draws at random, so it needs shuffle.")
    checks.require(epochs is None or steps is None, "give epochs or steps, not both.")
    checks.require(
        replace or batch_size <= total,
        f"batch_size={batch_size} exceeds the {total} examples of data. Use {total} or less.",
    )
    per_epoch = max(total // batch_size, 1) if last == "drop" else -(-total // batch_size)
    if steps is None:
        steps = per_epoch * (1 if epochs is None else epochs)
    numbers = range(start, steps)

    def chosen_examples() -> Iterator[np.ndarray]:
        for epoch, group in itertools.groupby(numbers, lambda number: number // per_epoch):
            if replace:
                yield from (
                    np.random.default_rng((seed, n)).choice(total, batch_size) for n in group
                )
                continue
            order = _shuffled(total, seed, epoch) if shuffle else np.arange(total)
            yield from (order[n % per_epoch * batch_size :][:batch_size] for n in group)

    return Minibatches(map(_taker(data, index, shares), chosen_examples()), len(numbers))


@checks.checked
def growing_minibatches(
    data: PyTree,
    batch_size: Callable[[int], int],
    examples: checks.Whole,
    *,
    seed: checks.Whole = 0,
    start: checks.Whole = 0,
    process_index: checks.Whole | None = None,
    process_count: checks.Count | None = None,
) -> Iterator[PyTree]:
    """Like `minibatches`, for a batch size that changes during the run.

    The shuffled epochs form one stream, so every batch is full, and the order of the examples does
    not depend on the sizes.

    Args:
        data: An array, or a tree of arrays with the same number of examples.
        batch_size: Called before each batch with the examples given so far, and returns its size.
        examples: It stops after the batch that reaches this many examples.
        seed: Fixes the order.
        start: How many examples to pass over, when resuming.
        process_index: As in `minibatches`.
        process_count: As in `minibatches`.

    Examples:
        >>> batches = gradtx.growing_minibatches(np.arange(5), lambda n: 2 if n < 4 else 4, 12)
        >>> [len(batch) for batch in batches]
        [2, 2, 4, 4]
    """
    total = batch_size_of("growing_minibatches", data)
    index, shares = _share(process_index, process_count)
    order = functools.lru_cache(maxsize=1)(functools.partial(_shuffled, total, seed))

    def chosen_examples(seen: int) -> Iterator[np.ndarray]:
        while seen < examples:
            with checks.blaming("growing_minibatches"):
                end = seen + _checked_size(batch_size(seen), shares)
            firsts = range(seen - seen % total, end, total)
            yield np.concatenate([order(n // total)[max(seen - n, 0) : end - n] for n in firsts])
            seen = end

    return map(_taker(data, index, shares), chosen_examples(start))


def _shuffled(total: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(total)


def _checked_size(batch_size: int, shares: int) -> int:
    size = checks.count("batch_size", batch_size)
    checks.require(size % shares == 0, f"batch_size={size} does not split into {shares} processes.")
    return size


def _taker(data: PyTree, index: int, shares: int) -> Callable[[np.ndarray], PyTree]:
    """A function from a batch's example numbers to this process's share of it."""
    # Host arrays index faster, and a pandas column would otherwise be read by label.
    arrays = jax.tree.map(np.asarray, data)

    def take(chosen: np.ndarray) -> PyTree:
        own = np.array_split(chosen, shares)[index]
        return jax.tree.map(lambda array: array[own], arrays)

    return take


def _share(index: int | None, count: int | None) -> tuple[int, int]:
    count = jax.process_count() if count is None else count
    if index is None:
        index = jax.process_index() if count > 1 else 0
    checks.require(index < count, f"process_index={index} must be below process_count={count}.")
    return index, count
