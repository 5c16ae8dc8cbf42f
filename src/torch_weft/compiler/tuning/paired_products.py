"""Has the two products that read one large gradient end together, so that it is freed at once.

XLA would leave the weight's gradient for just before the update, and so keep the gradient of the
logits through the whole backward pass.
"""

from torch_weft.compiler.identities import STORE
from torch_weft.compiler.ir import Function, Node, Value
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules.table import aten
from torch_weft.graph.nodes import Builtin


@tuning
def paired_products(function: Function) -> Function:
    rewriter = Rewriter(function)
    last: Node | None = None
    for node in rewriter:
        rewriter.keep(node)
        if node.op is aten.mm.default:
            if last is not None and _frees_memory(function, last, node):
                rewriter.pass_through(STORE, last.result, node.result)
            last = node
    return rewriter.finish()


def _frees_memory(function: Function, first: Node, second: Node) -> bool:
    def viewed(value: Value) -> Value:
        while view := function.made_by(value, Builtin.READ_VIEW):
            value = view.operands[0]
        return value

    shared = set(map(viewed, first.operands)) & set(map(viewed, second.operands))
    made = first.result.layout.nbytes + second.result.layout.nbytes
    return any(value in function.producers and value.layout.nbytes > made for value in shared)
