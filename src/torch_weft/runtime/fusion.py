"""Choices that span several nodes, and that XLA does not make well by itself."""

import collections

import torch

from torch_weft.graph.nodes import Builtin, Graph

aten = torch.ops.aten
_MAX_REPEATED_OPERATORS = 3


def values_to_store(graph: Graph, order: list[int]) -> set[int]:
    """The values to store, rather than compute again in each kernel that reads them.

    XLA's CPU backend copies a chain of cheap elementwise operators into every reader. In a
    recurrence that makes step n repeat all the steps before it, at compile time and at run time.
    """
    readers = collections.Counter(
        operand for slot in order for operand in set(graph.operands[slot])
    )
    chain: dict[int, int] = {}  # the elementwise operators behind a value, back to stored ones
    stored = set()
    for slot in order:
        call = graph.calls[slot]
        if isinstance(call.op, Builtin) or torch.Tag.pointwise not in call.op.tags:
            continue
        length = 1 + sum(chain.get(operand, 0) for operand in set(graph.operands[slot]))
        is_array = any(layout.shape for layout in call.outputs if layout)
        if is_array and readers[slot] > 1 and length > _MAX_REPEATED_OPERATORS:
            stored.add(slot)
        elif is_array:
            chain[slot] = length
    return stored


def sums_of_products(graph: Graph, order: list[int]) -> dict[int, list[int]]:
    """The sums of thin matrix products, each with its terms: one long product is far cheaper.

    That is the gradient of a weight that a loop uses at every step.
    """
    uses = collections.Counter(operand for slot in order for operand in graph.operands[slot])
    uses.update(graph.outputs)
    terms: dict[int, list[int]] = {}
    for slot in order:
        call, operands = graph.calls[slot], graph.operands[slot]
        if call.op is aten.mm.default:
            (rows, inner), (_, columns) = (layout.shape for layout in call.inputs)
            is_wide_float = call.inputs[0].dtype in (torch.float32, torch.float64)
            if is_wide_float and inner * (rows + columns) < rows * columns:
                terms[slot] = [slot]
        elif call.op in (aten.add.Tensor, aten.add_.Tensor) and not call.scalar_types:
            kinds = {(layout.shape, layout.dtype) for layout in call.inputs}
            are_terms = all(operand in terms and uses[operand] == 1 for operand in operands)
            if len(operands) == 2 and len(kinds) == 1 and are_terms and not call.kwargs:
                terms[slot] = terms.pop(operands[0]) + terms.pop(operands[1])
    return {slot: found for slot, found in terms.items() if len(found) > 1}
