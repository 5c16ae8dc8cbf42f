"""Stores the end of a long elementwise chain that several operators read.

XLA's CPU backend copies such a chain into every reader. In a recurrence that makes step n repeat
all the steps before it, at compile time and at run time.
"""

from torch_weft.compiler.identities import STORE
from torch_weft.compiler.ir import Function, Value
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter

_MAX_REPEATED_OPERATORS = 3


@tuning
def stored_chains(function: Function) -> Function:
    rewriter = Rewriter(function)
    lengths: dict[Value, int] = {}  # the elementwise operators behind a value, back to stored ones
    for node in rewriter:
        rewriter.keep(node)
        if node.is_elementwise and node.result.layout.shape:
            length = 1 + sum(lengths.get(operand, 0) for operand in set(node.operands))
            if length > _MAX_REPEATED_OPERATORS and len(set(function.readers[node.result])) > 1:
                rewriter.pass_through(STORE, node.result)
            else:
                lengths[node.result] = length
    return rewriter.finish()
