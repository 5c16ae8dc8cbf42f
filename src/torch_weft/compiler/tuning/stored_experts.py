"""Has a grouped product read each expert's weight as it is stored, which is transposed.

XLA would transpose all the experts before its loop, even those that get no token.
"""

import functools

from torch_weft.compiler.ir import Function, Intrinsic, Node
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules.ops.grouped_products import rows_by_group
from torch_weft.compiler.rules.table import aten

_TRANSPOSED_EXPERTS = Intrinsic(
    "transposed_experts", functools.partial(rows_by_group, is_transposed=True)
)


@tuning
def stored_experts(function: Function) -> Function:
    rewriter = Rewriter(function)
    for node in rewriter:
        if node.op is aten._grouped_mm.default and _has_transposed_experts(node):
            rewriter.compute(node.result, _TRANSPOSED_EXPERTS, *node.operands)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _has_transposed_experts(node: Node) -> bool:
    tokens, experts, *_ = node.call.inputs
    is_empty = not (tokens.numel and experts.numel)
    return len(tokens.shape) == 2 and experts.order == (0, 2, 1) and not is_empty
