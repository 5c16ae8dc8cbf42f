"""Stores the images that a convolution reads.

A weight's gradient transposes its images, which is slow if it is fused with their makers.
"""

from torch_weft.compiler.identities import STORE
from torch_weft.compiler.ir import Function
from torch_weft.compiler.operators import CONVOLUTIONS
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter


@tuning
def stored_images(function: Function) -> Function:
    images = {
        image
        for node in function.nodes
        if node.op in CONVOLUTIONS
        for image in node.operands[: 1 + CONVOLUTIONS.index(node.op)]
    }
    rewriter = Rewriter(function)
    for node in rewriter:
        rewriter.keep(node)
        if node.op is not STORE and node.results and node.results[0] in images:
            rewriter.pass_through(STORE, node.result)
    return rewriter.finish()
