"""Reading an optimizer's state."""

import jax

from gradtx.base.protocol import PyTree
from gradtx.engine.state import reported_values


def metrics(opt_state: PyTree) -> dict[str, jax.Array]:
    """What the last step did, as a flat dict. It works under `jit`.

    | Key | Value | Present with |
    |---|---|---|
    | `learning_rate` | The rate last applied; before any step, the first | any optimizer |
    | `grad_norm` | The global norm before clipping | `clip_by_global_norm`, `max_grad_norm` |
    | `trust_ratio/<path>` | One ratio for each layer of the leaf | `record_ratios=True` |
    | `noise_scale`, `grad_variance`, `grad_signal` | Smoothed over steps | `track_noise` |
    | `gain`, `base_steps` | The last gain, and the sum of all | `adascale` |
    | `examples` | The examples or tokens seen | `count_examples` |

    If several transforms report one name, each gets its `partition` label, as in
    `learning_rate/head`. If that is not enough, the later ones are numbered: `grad_norm/2`.

    Args:
        opt_state: An optimizer's state, or any tree that holds one, such as the state of an
            Optax wrapper, a `TrainState` or an `nnx.Optimizer`.

    Examples:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: float(value) for name, value in gradtx.metrics(state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5}
    """
    return reported_values(opt_state)
