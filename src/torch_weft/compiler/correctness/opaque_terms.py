"""Keeps a sum from taking over the elementwise work before it from XLA's own code.

YNNPACK would compute the terms on the way, and its maximum drops NaN, its casts skip rounding, and
its functions are other approximations. Only its plain arithmetic is the same. Wide floats with
only elementwise readers are left to `opaque_operands`, which costs an output no extra kernel.
"""

from torch_weft.compiler.identities import OPAQUE
from torch_weft.compiler.ir import Function, Node, Value
from torch_weft.compiler.operators import WIDE_FLOATS
from torch_weft.compiler.passes import correctness
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules.table import aten

_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.abs, aten.pow, aten.clone)


@correctness
def opaque_terms(function: Function) -> Function:
    terms: set[Value] = set()
    for reader in function.nodes:
        for value in () if reader.is_identity else map(function.source, reader.operands):
            maker = function.producers.get(value)
            if maker and maker.is_elementwise and not _is_safe(value, maker, reader):
                terms.add(value)
    rewriter = Rewriter(function)
    for node in rewriter:
        rewriter.keep(node)
        for value in filter(None, node.results):
            if value in terms and value.layout.dtype.is_floating_point:
                rewriter.pass_through(OPAQUE, value)
    return rewriter.finish()


def _is_safe(value: Value, maker: Node, reader: Node) -> bool:
    is_plain = reader.is_elementwise or maker.call.op.overloadpacket in _ARITHMETIC
    return is_plain and value.layout.dtype in WIDE_FLOATS
