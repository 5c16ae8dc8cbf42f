"""Keeps a matrix product out of the kernel of a reduction that follows it.

YNNPACK would do both at once. On jax 0.10 it gets all but the first 32,768 results wrong
(jax-ml/jax#39103). On 0.12 the threads of such a kernel race, if it has two products.
"""

import dataclasses

from torch_weft.compiler.passes import correctness
from torch_weft.compiler.primitives import REDUCTIONS, Trace, Variable, barrier, like

_PRODUCTS = {"dot_general", "conv_general_dilated"}


@correctness
def stored_products(trace: Trace) -> Trace:
    reduced: set[Variable] = set()
    steps = []
    for step in reversed(trace.steps):
        reaches_reduction = not reduced.isdisjoint(step.results)
        if reaches_reduction and step.name in _PRODUCTS:
            (result,) = step.results
            steps.append(barrier(product := like(result), result))
            step = dataclasses.replace(step, results=(product,))
        elif reaches_reduction or step.name in REDUCTIONS:
            reduced.update(step.operands)
        steps.append(step)
    return trace.with_steps(steps[::-1])
