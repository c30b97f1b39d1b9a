"""The shapes of the parameter trees that the benchmarks step, by path."""

Shapes = dict[str, tuple[int, ...]]


def _dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/kernel": (inputs, outputs), f"{name}/bias": (outputs,)}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}/scale": (width,), f"{name}/bias": (width,)}


def _convolution(name: str, size: int, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/kernel": (size, size, inputs, outputs), **_norm(f"{name}/norm", outputs)}


def _bert_block(name: str) -> Shapes:
    shapes = _dense(f"{name}/up", 768, 3072) | _dense(f"{name}/down", 3072, 768)
    for projection in ("query", "key", "value", "output"):
        shapes |= _dense(f"{name}/{projection}", 768, 768)
    return shapes | _norm(f"{name}/attention_norm", 768) | _norm(f"{name}/mlp_norm", 768)


def _bert_ends() -> Shapes:
    shapes: Shapes = {"words": (30522, 768), "positions": (512, 768), "segments": (2, 768)}
    return shapes | _norm("embedding_norm", 768) | _dense("pooler", 768, 768)


def bert_base() -> Shapes:
    """199 leaves, 109 million parameters."""
    shapes = _bert_ends()
    for layer in range(12):
        shapes |= _bert_block(f"blocks/{layer}")
    return shapes


def bert_stacked() -> Shapes:
    """BERT-base with its 12 layers stacked along a leading axis, as `scan` wants them."""
    return _bert_ends() | {path: (12, *shape) for path, shape in _bert_block("blocks").items()}


def resnet_50() -> Shapes:
    """161 leaves, 26 million parameters."""
    shapes = _convolution("stem", 7, 3, 64)
    inputs = 64
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)]):
        shapes |= _convolution(f"stage{stage}/shortcut", 1, inputs, 4 * width)
        for block in range(blocks):
            name = f"stage{stage}/{block}"
            shapes |= _convolution(f"{name}/reduce", 1, inputs, width)
            shapes |= _convolution(f"{name}/spatial", 3, width, width)
            shapes |= _convolution(f"{name}/expand", 1, width, 4 * width)
            inputs = 4 * width
    return shapes | _dense("head", inputs, 1000)


def many_small(leaves: int = 1000) -> Shapes:
    """Pairs of a (64, 64) kernel and its bias."""
    shapes: Shapes = {}
    for layer in range(leaves // 2):
        shapes |= _dense(f"layer{layer}", 64, 64)
    return shapes


TREES = {
    "bert": bert_base,
    "resnet": resnet_50,
    "small": many_small,
    "few": lambda: many_small(20),
    "stacked": bert_stacked,
}
