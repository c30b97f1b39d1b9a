"""One of every transform, for the tests that apply to all."""

import optax

import gradtx

RATE = gradtx.warmup_cosine_decay_schedule(0.01, 0.05, 2, 10)

OPTIMIZERS = {
    "sgd": gradtx.sgd(RATE, 0.9, dampening=0.1, weight_decay=0.1),
    "nesterov": gradtx.nesterov(RATE),
    "adagrad": gradtx.adagrad(RATE),
    "rmsprop": gradtx.rmsprop(RATE, eps=1e-3, centered=True, momentum=0.5, bias_correction=True),
    "adam": gradtx.adam(0.01),
    "adamw": gradtx.adamw(RATE, weight_decay=RATE, exclude=gradtx.vectors),
    "lars": gradtx.lars(RATE, 0.1, denominator="sum_of_norms", record_ratios=True),
    "lamb": gradtx.lamb(RATE, weight_decay=0.1, max_grad_norm=1.0, record_ratios=True),
    "adafactor": gradtx.adafactor(RATE, 4, momentum=0.5, weight_decay_rate=0.01),
    "muon": gradtx.muon(RATE, weight_decay=0.1),
    "shampoo": gradtx.shampoo(RATE, eps=0.01, weight_decay=0.1, block_size=4),
}


def with_keywords(tx, **keywords):
    """`tx` for callers that do not pass the keywords that it needs."""
    return optax.GradientTransformationExtraArgs(
        tx.init, lambda *arguments, **given: tx.update(*arguments, **keywords | given)
    )


NOISE = gradtx.GradientNoise(variance=40.0, signal=1.0, batch_size=32.0)
TRANSFORMS = OPTIMIZERS | {
    "trace": gradtx.trace(0.9, nesterov=True),
    "ema": gradtx.ema(0.9),
    "scale_by_rss": gradtx.scale_by_rss(),
    "scale_by_rms": gradtx.scale_by_rms(),
    "scale_by_adam": gradtx.scale_by_adam(nesterov=True),
    "scale_by_trust_ratio": gradtx.scale_by_trust_ratio(),
    "add_decayed_weights": gradtx.add_decayed_weights(0.1),
    "clip": gradtx.clip(0.5),
    "clip_by_global_norm": gradtx.clip_by_global_norm(1.0),
    "scale": gradtx.scale(-0.1),
    "scale_by_schedule": gradtx.scale_by_schedule(RATE),
    "scale_by_learning_rate": gradtx.scale_by_learning_rate(RATE),
    "keep_master_weights": gradtx.keep_master_weights(),
    "chain": gradtx.chain(gradtx.trace(0.5), optax.scale(2.0), gradtx.adam(RATE)),
    "masked": gradtx.masked(gradtx.adam(RATE), gradtx.vectors),
    "partition": gradtx.partition(
        {"a": gradtx.adam(RATE), "b": gradtx.lars(RATE)}, {"*kernel": "a", "*": "b"}
    ),
    "freeze": gradtx.chain(gradtx.adamw(RATE), gradtx.freeze(gradtx.vectors)),
    "skip_nonfinite": gradtx.skip_nonfinite(gradtx.lamb(RATE), spike_factor=5),
    "narrow_moments": gradtx.narrow_moments(gradtx.adam(RATE)),
    "average_weights": gradtx.average_weights(gradtx.adam(RATE), 0.9),
    "with_loss_scaling": gradtx.with_loss_scaling(gradtx.adam(RATE)),
    "orthogonalise": gradtx.orthogonalise(),
    "scale_by_shampoo": gradtx.scale_by_shampoo(eps=0.01),
    "scale_by_whitened_muon": gradtx.scale_by_whitened_muon(block_size=4),
    "large_batch_optimizer": gradtx.large_batch_optimizer(1024, 10),
    "track_noise": with_keywords(gradtx.track_noise(), noise=NOISE),
    "scale_by_adascale": with_keywords(gradtx.scale_by_adascale(RATE, 4), noise=NOISE),
    "adascale": with_keywords(gradtx.adascale(RATE, 4, 0.9), noise=NOISE),
    "count_examples": with_keywords(
        gradtx.count_examples(lambda n: gradtx.adam(RATE(n))), weight=2
    ),
    "accumulate": gradtx.accumulate(gradtx.lamb(RATE), 2),
}
