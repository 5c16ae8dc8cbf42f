"""The classes of operators and types that several passes speak of."""

import torch

from torch_weft.compiler.ir import Node, Value
from torch_weft.compiler.rules.table import aten

WIDE_FLOATS = (torch.float32, torch.float64)
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
    aten._native_batch_norm_legit_no_training.default,
)
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, *CONVOLUTIONS)


def linear_operands(node: Node) -> tuple[Value, ...]:
    """Of `a @ b` and `a @ b + bias`, in that order. Empty for a node that must stay as it is."""
    if node.keeps_denormals:
        return ()
    if node.op is aten.addmm.default and not node.call.kwargs:
        bias, a, b = node.operands
        return a, b, bias
    return node.operands if node.op is aten.mm.default else ()
