"""Makes one elementwise node of the gradients of a negative log-likelihood and its log-softmax.

It needs no sum over classes, so XLA need not store the logits in float32.
"""

from torch_weft.compiler.ir import Function, Intrinsic
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules.ops.losses import cross_entropy_backward
from torch_weft.compiler.rules.table import aten

_CROSS_ENTROPY_BACKWARD = Intrinsic("cross_entropy_backward", cross_entropy_backward)


@tuning
def cross_entropy_gradient(function: Function) -> Function:
    rewriter = Rewriter(function)
    for node in rewriter:
        if (
            node.op is aten._log_softmax_backward_data.default
            and (of_loss := function.made_by(node.operands[0], aten.nll_loss_backward.default))
            and len(node.result.layout.shape) == 2
            and node.call.args[2] in (1, -1)
        ):
            args, _ = of_loss.call.bind(of_loss.operands, ())
            rewriter.compute(node.result, _CROSS_ENTROPY_BACKWARD, node.operands[1], *args)
        else:
            rewriter.keep(node)
    return rewriter.finish()
