"""Which outputs are BatchNorm's statistics, which one's own loop gets beside its metrics."""

from collections.abc import Callable
from typing import Any

from gradtx.train.cutting.bodies import bodies_of
from gradtx.train.cutting.dependence import Dependence
from gradtx.tree.programs import traced_shape


def normalising(
    small: Any, large: Any, read: Callable[[Any, Any], Dependence], terms: int
) -> set[Any]:
    """The arrays made of means that return to the examples on their way to the first outputs."""
    pairs = list(zip(small.eqns, large.eqns, strict=False))
    needed, found = _variables(small.outvars[:terms]), set[Any]()
    for eqn, twin in reversed(pairs):
        if not needed & set(eqn.outvars):
            continue
        needed |= _variables(eqn.invars)
        inputs = list(zip(eqn.invars, twin.invars, strict=False))
        outputs = list(zip(eqn.outvars, twin.outvars, strict=False))
        if found & set(eqn.outvars) or any(traced_shape(a) != traced_shape(b) for a, b in outputs):
            found |= {a for a, b in inputs if _is_mean(read(a, b))}
        if bodies_of(eqn) and any(read(*pair).normalised for pair in outputs):  # a scanned block
            found |= {a for a, b in outputs if _is_mean(read(a, b)) and a not in needed}
    for eqn, twin in pairs:
        varying = {a for a, b in zip(eqn.invars, twin.invars, strict=False) if read(a, b).data}
        if varying and varying <= found:
            outputs = list(zip(eqn.outvars, twin.outvars, strict=False))
            is_small = all(traced_shape(a) == traced_shape(b) for a, b in outputs)
            found |= set(eqn.outvars) if is_small else set()
    return {var for var in found if traced_shape(var)}


def _is_mean(value: Dependence) -> bool:
    return value.statistic in ("sum", "other") and value.degree != 1


def _variables(atoms: Any) -> set[Any]:
    return {var for var in atoms if not hasattr(var, "val")}
