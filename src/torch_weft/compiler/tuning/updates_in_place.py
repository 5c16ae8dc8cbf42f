"""Has the update of a donated weight wait for the last product that reads it.

Unless XLA can see that the update comes after it, it copies the weight at every step.
"""

from torch_weft.compiler.identities import STORE
from torch_weft.compiler.ir import Function
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules.table import aten
from torch_weft.graph.nodes import Builtin


@tuning
def updates_in_place(function: Function) -> Function:
    last_readers = {}
    for node in function.nodes:
        if node.op is aten.mm.default:
            view = function.made_by(node.operands[1], Builtin.READ_VIEW)
            if (weight := view.operands[0] if view else node.operands[1]) in function.donated:
                last_readers[weight] = node
    weights = {node: weight for weight, node in last_readers.items()}
    rewriter = Rewriter(function)
    for node in rewriter:
        rewriter.keep(node)
        if node in weights:
            rewriter.pass_through(STORE, node.result, weights[node])
    return rewriter.finish()
