"""Hides from each elementwise operator how its operands were made.

XLA would turn `(1 - p) + 1e-8` into `1 - p`, and `a / b / c` into `a / (b * c)`. It has no such
rule for inputs and products, and on a GPU it fuses a product with what it sees follow.
"""

from torch_weft.compiler.identities import OPAQUE
from torch_weft.compiler.ir import Function, Value
from torch_weft.compiler.operators import PRODUCTS, WIDE_FLOATS
from torch_weft.compiler.passes import correctness
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.graph.nodes import Builtin


@correctness
def opaque_operands(function: Function) -> Function:
    rewriter = Rewriter(function)
    exposed: set[Value] = set()
    hidden: dict[Value, Value] = {}
    for node in rewriter:
        operands = node.operands
        if node.is_elementwise:
            for operand in operands:
                if operand in exposed and operand not in hidden:
                    (hidden[operand],) = rewriter.apply(OPAQUE, operand)
            operands = tuple(hidden.get(operand, operand) for operand in operands)
        rewriter.keep(node, operands)

        if node.op is OPAQUE or node.op in PRODUCTS:
            continue
        if node.is_identity or node.op is Builtin.READ_VIEW:
            pairs = zip(node.operands, node.results, strict=True)
            exposed.update(result for operand, result in pairs if result and operand in exposed)
        else:
            exposed.update(v for v in node.results if v and v.layout.dtype in WIDE_FLOATS)
    return rewriter.finish()
