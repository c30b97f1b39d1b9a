"""`per_example`: the user's word that a function keeps the examples apart."""

import functools
from collections.abc import Callable

import jax

from gradtx.jaxprs.graph import MARK


def per_example[**Args, Result](fn: Callable[Args, Result]) -> Callable[Args, Result]:
    """`fn`, with your promise that each example's results depend on no other example.

    Gradient accumulation then runs `fn` on each microbatch without looking inside, so it may sort
    tokens by expert or pad them to a tile. Use it where the layers seem to mix examples and do not,
    as in a dropless mixture of experts. If the promise is false, as with an expert's capacity, the
    result depends on the microbatches. Random numbers that `fn` draws do too, and so do Python and
    NumPy numbers that you compute from the batch size, so divide by `len(x)` outside `fn`.

    `fn` is not transformed, so it may call Flax modules and close over weights.

    Args:
        fn: A function whose results have an entry for each example or token, in the order of its
            arguments. Take sums and means over the batch outside it.

    Examples:
        >>> def by_rank(w, x):  # sorts the examples, and puts them back
        ...     order = jnp.argsort(x[:, 0])
        ...     return (x[order] @ w)[jnp.argsort(order)]
        >>> loss_fn = lambda w, x: gradtx.per_example(by_rank)(w, x).mean()
        >>> loss, _ = gradtx.value_and_grad(loss_fn, microbatches=2)(jnp.eye(2), jnp.ones((4, 2)))
        >>> float(loss)
        1.0
    """
    if not callable(fn):
        raise TypeError(f"per_example: fn must be a function, not {type(fn).__name__}.")

    # `updated=()` leaves a module's attributes where they are.
    @functools.wraps(fn, updated=())
    def marked(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        with jax.named_scope(MARK):
            return fn(*args, **kwargs)

    return marked
