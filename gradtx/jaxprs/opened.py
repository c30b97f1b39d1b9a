"""A graph with every body written out, for analyses that only read it."""

from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from gradtx.jaxprs.graph import Block, Graph, Value
from gradtx.jaxprs.opaque import BODIES


class OpenGraph(Graph):
    """It cannot be run: a branch's result is linked to those of all branches, and so on."""

    def _add_equation(
        self, eqn: JaxprEqn, inputs: list[Value], blocks: tuple[Block, ...], source: SourceInfo
    ) -> list[Value]:
        name = eqn.primitive.name
        if name not in BODIES:
            return super()._add_equation(eqn, inputs, blocks, source)
        body = eqn.params[BODIES[name]]
        if name == "cond":
            results = zip(
                *(self._add(own, inputs[1:], blocks, source) for own in body), strict=True
            )
            return [self._value(each[0].aval, blocks=blocks, links=each) for each in results]
        if name != "while":
            return self._add(body, inputs, blocks, source)
        count = len(inputs) - len(eqn.outvars)
        carries = [self._value(x.aval, blocks=blocks, links=[x]) for x in inputs[count:]]
        following = self._add(
            body, inputs[eqn.params["cond_nconsts"] : count] + carries, blocks, source
        )
        for carry, value in zip(carries, following, strict=True):
            carry.links = [*carry.links, value]
        return carries
