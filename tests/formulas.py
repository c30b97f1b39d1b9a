"""Each algorithm in float64 NumPy, straight from its formula.

Each takes the weights of one array and `(t, η, g)` for every step, with `t` counted from 1, and
returns the last weights.
"""

import numpy as np
from numpy.linalg import norm


def sgd(w, steps, momentum=0.0, nesterov=False, weight_decay=0.0, dampening=0.0):
    b = 0
    for t, rate, g in steps:
        d = g + weight_decay * w
        b = d if t == 1 else momentum * b + (1 - dampening) * d
        w = w - rate * (d + momentum * b if nesterov else b)
    return w


def averaged_momentum(w, steps, decay, debias):
    v = 0
    for t, rate, g in steps:
        v = decay * v + (1 - decay) * g
        w = w - rate * v / (1 - decay**t if debias else 1)
    return w


def adagrad(w, steps, initial_accumulator_value=0.1, eps=1e-7, eps_in_sqrt=True):
    total = initial_accumulator_value
    for _, rate, g in steps:
        total = total + abs(g) ** 2
        w = w - rate * g / (np.sqrt(total + eps) if eps_in_sqrt else np.sqrt(total) + eps)
    return w


def rmsprop(w, steps, decay=0.9, eps=1e-8, centered=False, momentum=0.0):
    m = v = b = 0
    for _, rate, g in steps:
        m = decay * m + (1 - decay) * g
        v = decay * v + (1 - decay) * abs(g) ** 2
        b = momentum * b + rate * g / np.sqrt(v - centered * abs(m) ** 2 + eps)
        w = w - b
    return w


def _ratio(weight_norm, denominator, coefficient=1.0, low=0.0, high=np.inf):
    ratio = coefficient * weight_norm / denominator if weight_norm and denominator else 1.0
    return min(max(ratio, low), high)


def adam(w, steps, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0, ratio=lambda w, u: 1):
    m = v = 0
    for t, rate, g in steps:
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * abs(g) ** 2
        u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * w
        w = w - rate * ratio(w, u) * u
    return w


def lamb(w, steps, min_ratio=0.0, max_ratio=np.inf, eps=1e-6, **arguments):
    def ratio(w, u):
        return _ratio(norm(w), norm(u), low=min_ratio, high=max_ratio)

    return adam(w, steps, eps=eps, ratio=ratio, **arguments)


def lars(
    w,
    steps,
    weight_decay=0.0,
    trust_coefficient=0.001,
    eps=0.0,
    momentum=0.9,
    denominator="norm_of_sum",
    max_ratio=np.inf,
):
    v = 0
    for _, rate, g in steps:
        u = g + weight_decay * w
        size = norm(u) if denominator == "norm_of_sum" else norm(g) + weight_decay * norm(w)
        v = momentum * v + rate * _ratio(norm(w), size + eps, trust_coefficient, high=max_ratio) * u
        w = w - v
    return w
