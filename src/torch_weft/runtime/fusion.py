"""Choices that span several nodes, and that XLA does not make well by itself."""

import collections
from typing import NamedTuple

import torch

from torch_weft.compiler.rules.table import aten, rule_for
from torch_weft.graph.nodes import Builtin, Call, Graph

_MAX_REPEATED_OPERATORS = 3
_LARGE_PRODUCT = 1 << 27  # multiplications
_WIDE_FLOATS = (torch.float32, torch.float64)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.abs, aten.pow, aten.clone)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, *_CONVOLUTIONS)
_WITH_CHANNELS_LAST = (
    *_CONVOLUTIONS,
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
    aten._native_batch_norm_legit_no_training.default,
)


class Plan(NamedTuple):
    """Each field holds slots. The function of the same name says why."""

    opaque_when_made: set[int]
    opaque_when_read: set[int]
    channels_last: set[int]
    sums_of_products: dict[int, list[int]]
    cross_entropy_gradients: set[int]
    transposed_products: set[int]
    stored: set[int]
    last_reads: dict[int, int]

    @classmethod
    def of(cls, graph: Graph, order: list[int], platform: str) -> "Plan":
        on_cpu = order if platform == "cpu" else []
        opaque = opaque_when_made(graph, on_cpu)
        return cls(
            opaque,
            opaque_when_read(graph, order, opaque),
            channels_last(graph, order),
            sums_of_products(graph, order),
            cross_entropy_gradients(graph, order),
            transposed_products(graph, on_cpu),
            stored(graph, on_cpu),
            last_reads(graph, on_cpu),
        )


def is_elementwise(call: Call) -> bool:
    return not isinstance(call.op, Builtin) and rule_for(call.op).is_pointwise


def opaque_when_made(graph: Graph, order: list[int]) -> set[int]:
    """The elementwise results that a sum must not take over from XLA's own code.

    YNNPACK would compute them on the way, and its maximum drops NaN, its casts skip rounding, and
    its functions are other approximations. Only its plain arithmetic is the same. Wide floats with
    only elementwise readers are left to `opaque_when_read`, which costs an output no extra kernel.
    """
    found = set()
    for reader in order:
        may_sum = not is_elementwise(graph.calls[reader])
        for slot in graph.operands[reader]:
            if is_elementwise(call := graph.calls[slot]) and (result := call.outputs[0]):
                is_safe = not may_sum or call.op.overloadpacket in _ARITHMETIC
                if not (is_safe and result.dtype in _WIDE_FLOATS):
                    found.add(slot)
    return found


def opaque_when_read(graph: Graph, order: list[int], already: set[int]) -> set[int]:
    """The values whose making an elementwise reader must not see.

    XLA would turn `(1 - p) + 1e-8` into `1 - p`, and `a / b / c` into `a / (b * c)`. It has no such
    rule for inputs and products, and on a GPU it fuses a product with what it sees follow.
    """
    found: set[int] = set()
    for slot in order:
        call = graph.calls[slot]
        is_plain_view = call.op is Builtin.READ_VIEW and graph.operands[slot][0] not in found
        if not (is_plain_view or slot in already or call.op in _PRODUCTS):
            outputs = enumerate(call.outputs, slot)
            found.update(s for s, layout in outputs if layout and layout.dtype in _WIDE_FLOATS)
    return found


def channels_last(graph: Graph, order: list[int]) -> set[int]:
    """The values to keep with their channels last, as the convolutions around them need."""
    found = set()
    for slot in order:
        call = graph.calls[slot]
        result = call.outputs[0] if call.outputs else None
        if result is None or len(result.shape) < 3:
            continue
        if call.op in _WITH_CHANNELS_LAST:
            found.add(slot)
        elif (
            is_elementwise(call)
            and len(call.outputs) == 1
            and not (call.can_fail or call.is_random)
        ):
            pairs = zip(graph.operands[slot], call.inputs, strict=True)
            if any(operand in found and layout.shape == result.shape for operand, layout in pairs):
                found.add(slot)
    return found


def cross_entropy_gradients(graph: Graph, order: list[int]) -> set[int]:
    """The gradients of a log-softmax that come straight from a negative log-likelihood."""
    return {
        slot
        for slot in order
        if (call := graph.calls[slot]).op is aten._log_softmax_backward_data.default
        and graph.calls[graph.operands[slot][0]].op is aten.nll_loss_backward.default
        and len(call.inputs[0].shape) == 2
        and call.args[2] in (1, -1)
    }


def stored(graph: Graph, order: list[int]) -> set[int]:
    """The values to store, rather than compute again in each kernel that reads them."""
    found = _ends_of_long_chains(graph, order)
    for slot in order:
        if (op := graph.calls[slot].op) in _CONVOLUTIONS:
            # A weight's gradient transposes its images, which is slow if fused with their makers.
            found.update(graph.operands[slot][: 1 + _CONVOLUTIONS.index(op)])
    return found


def transposed_products(graph: Graph, order: list[int]) -> set[int]:
    """The large products of a transposed matrix and a plain one, such as a weight's gradient."""
    return {
        slot
        for slot in order
        if (call := graph.calls[slot]).op is aten.mm.default
        and [layout.order for layout in call.inputs] == [(1, 0), (0, 1)]
        and call.inputs[0].numel * call.inputs[1].shape[1] > _LARGE_PRODUCT
    }


def _ends_of_long_chains(graph: Graph, order: list[int]) -> set[int]:
    """XLA's CPU backend copies a chain of cheap elementwise operators into every reader.

    In a recurrence that makes step n repeat all the steps before it, at compile time and run time.
    """
    readers = collections.Counter(
        operand for slot in order for operand in set(graph.operands[slot])
    )
    chain: dict[int, int] = {}  # the elementwise operators behind a value, back to stored ones
    ends = set()
    for slot in order:
        call = graph.calls[slot]
        if not is_elementwise(call):
            continue
        length = 1 + sum(chain.get(operand, 0) for operand in set(graph.operands[slot]))
        is_array = any(layout.shape for layout in call.outputs if layout)
        if is_array and readers[slot] > 1 and length > _MAX_REPEATED_OPERATORS:
            ends.add(slot)
        elif is_array:
            chain[slot] = length
    return ends


def last_reads(graph: Graph, order: list[int]) -> dict[int, int]:
    """The last product that reads each donated weight, and that weight.

    Unless XLA can see that the update comes after it, it copies the weight at every step.
    """
    donated, last = set(graph.donated), {}
    for slot in order:
        if graph.calls[slot].op is aten.mm.default:
            weight = graph.operands[slot][1]
            if graph.calls[weight].op is Builtin.READ_VIEW:
                weight = graph.operands[weight][0]
            if weight in donated:
                last[weight] = slot
    return {slot: weight for weight, slot in last.items()}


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
            is_wide_float = call.inputs[0].dtype in _WIDE_FLOATS
            if is_wide_float and inner * (rows + columns) < rows * columns:
                terms[slot] = [slot]
        elif call.op in (aten.add.Tensor, aten.add_.Tensor) and not call.scalar_types:
            kinds = {(layout.shape, layout.dtype) for layout in call.inputs}
            are_terms = all(operand in terms and uses[operand] == 1 for operand in operands)
            if len(operands) == 2 and len(kinds) == 1 and are_terms and not call.kwargs:
                terms[slot] = terms.pop(operands[0]) + terms.pop(operands[1])
    return {slot: found for slot, found in terms.items() if len(found) > 1}
