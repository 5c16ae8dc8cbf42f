"""`verify=True`: compares a program's first run with the interpreter's."""

import bisect
import functools
from collections.abc import Sequence

import torch

from torch_weft.compiler.operators import PRODUCTS
from torch_weft.compiler.rules.table import aten
from torch_weft.diagnostics.metrics import counters
from torch_weft.graph.nodes import Builtin, Call, Graph
from torch_weft.graph.subgraph import Subgraph
from torch_weft.graph.tape import Segment
from torch_weft.runtime import building, faults, launches
from torch_weft.runtime.backend import backend, current_target, uses_torch_kernels
from torch_weft.runtime.buffers import Buffer, allocate
from torch_weft.runtime.interpreter import Disturb, interpret
from torch_weft.runtime.program import Program, Verdict
from torch_weft.runtime.ranks import members_of
from torch_weft.runtime.rounding import Distance, nudged, relative_errors
from torch_weft.runtime.threads import this_thread

_NUDGED_RUNS = 8  # at most: they stop once they have explained every difference
_LONG_SUMS = (
    *PRODUCTS,
    aten.sum.default,
    aten.sum.dim_IntList,
    aten.mean.default,
    aten.mean.dim,
    aten._softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
)


class VerificationError(RuntimeError):
    """Under `verify=True`, a compiled program and the interpreter disagree."""


def is_due(program: Program) -> bool:
    """A collective cannot run twice, and on a mesh the interpreter is no second opinion."""
    if program.verdict is not Verdict.UNTRIED or backend().mesh:
        return False
    return not any(map(members_of, program.graph.calls))


def first_run(segment: Segment, program: Program) -> list[Buffer]:
    """The program's outputs if they are right; else the interpreter's, and an error is due."""
    launches.settle()
    expected = _interpret(segment)
    if any(buffer.fault for buffer in (*segment.inputs, *expected)):
        return expected
    found = _run(segment, program)
    counters.executions += 1
    wrong = _first_wrong_output(segment, found, expected)
    program.verdict = Verdict.RIGHT if wrong is None else Verdict.WRONG
    if wrong is None:
        return found
    slot, difference = _first_wrong_node(segment, program, segment.graph.outputs[wrong])
    calls = segment.graph.calls
    site = next((call.site for call in (*calls[slot::-1], *calls[slot:]) if call.site), None)
    message = (
        "a compiled program differs from the interpreter, whose values are kept and which runs "
        f"this graph from now on. The first result that differs has "
        f"{difference or _describe(found[wrong], expected[wrong])}"
    )
    faults.operator_fault(VerificationError, message, calls[slot].op, site, this_thread.issuer)
    return expected


def _in_float64(call: Call, operand: Buffer) -> Buffer:
    """PyTorch's own long sums can be hundreds of last places off, which no nudge shows."""
    launches.settle()
    is_float32_sum = call.op in _LONG_SUMS and operand.layout.dtype is torch.float32
    if operand.fault or not (is_float32_sum and uses_torch_kernels()):
        return operand
    return Buffer(operand.layout, tensor=operand.as_tensor().double())


def _nudging(seed: int) -> Disturb:
    """Seeds 2n and 2n + 1 mirror each other."""
    generator = torch.Generator("cpu").manual_seed(seed // 2)

    def nudge(_: Call, operand: Buffer) -> Buffer:
        launches.settle()
        if operand.fault:
            return operand
        values = nudged(operand.as_tensor(), generator, (-1) ** seed)
        return Buffer(operand.layout.packed, tensor=allocate(operand.layout).copy_(values))

    return nudge


def _interpret(segment: Segment, disturb: Disturb | None = None) -> list[Buffer]:
    counted = counters.interpreted_ops  # a second opinion is not the user's work
    outputs = interpret(segment, uses_torch_kernels(), disturb)
    counters.interpreted_ops = counted
    launches.settle()
    return outputs


def _run(segment: Segment, program: Program) -> list[Buffer]:
    """On copies of the inputs that it would consume."""
    inputs = list(segment.inputs)
    for index in program.donated_inputs:
        layout, tensor = inputs[index].layout, inputs[index].as_tensor()
        inputs[index] = Buffer(layout, tensor=allocate(layout).copy_(tensor))
    layouts = [program.graph.layout(slot) for slot in program.graph.outputs]
    with faults.unreported_left_alone():
        outputs = launches.launch(program, inputs, segment.scalars, layouts, {})
        launches.settle()
    return outputs


def _first_wrong_output(
    segment: Segment, found: Sequence[Buffer], expected: Sequence[Buffer]
) -> int | None:
    def distance(buffer: Buffer, index: int) -> Distance:
        if buffer.fault:
            return Distance(is_nan_alike=False)
        return Distance.between(buffer.as_tensor(), expected[index].as_tensor())

    distances = [distance(buffer, index) for index, buffer in enumerate(found)]
    noises: dict[int, list[Distance]] = {index: [] for index in range(len(found))}
    for disturb in (_in_float64, *map(_nudging, range(_NUDGED_RUNS)), None):
        noises = {i: seen for i, seen in noises.items() if not distances[i].is_explained_by(seen)}
        if not noises or disturb is None:
            break
        with faults.unreported_left_alone():
            outputs = _interpret(segment._replace(sites={}), disturb)
        for index, seen in noises.items():
            seen.append(distance(outputs[index], index))
    return min(noises, key=segment.graph.outputs.__getitem__, default=None)


def _first_wrong_node(segment: Segment, program: Program, output: int) -> tuple[int, str | None]:
    """Bisects by compiling beginnings of the graph. With more outputs, XLA's fault might vanish."""
    graph = segment.graph
    behind = graph._replace(outputs=(output,)).needed()
    order = [
        slot
        for slot in behind
        if slot <= graph.producer(output) and graph.calls[slot].op is not Builtin.READ_VIEW
    ]

    @functools.cache
    def difference_after(last: int) -> str | None:
        start = _beginning(graph, last, [slot for slot in behind if slot > last], output)
        constants = start.own_scalars(program.scalar_inputs.among_constants(segment.scalars))
        part = start.segment_within(segment._replace(sites={}))
        found = _run(part, building.make(part.graph, constants, current_target()))
        expected = _interpret(part)
        wrong = _first_wrong_output(part, found, expected)
        return None if wrong is None else _describe(found[wrong], expected[wrong])

    index = bisect.bisect_left(order, True, key=lambda slot: difference_after(slot) is not None)
    return (order[index], difference_after(order[index])) if order[index:] else (order[-1], None)


def _beginning(graph: Graph, last: int, later: list[int], output: int) -> Subgraph:
    """The nodes up to `last`, with the values that the `later` ones read as outputs."""
    end = last + max(len(graph.calls[last].outputs), 1)
    read = {output, *(operand for slot in later for operand in graph.operands[slot])}
    stored = {graph.operands[s][0] if graph.calls[s].op is Builtin.READ_VIEW else s for s in read}
    outputs = [s for s in sorted(stored) if s < end and graph.calls[s].op is not Builtin.INPUT]
    return Subgraph.behind(graph, outputs)


def _describe(found: Buffer, expected: Buffer) -> str:
    if found.fault:
        return f"an error that the interpreter does not: {found.fault.message}"
    got, wanted = found.as_tensor(), expected.as_tensor()
    worst = relative_errors(got, wanted).argmax()  # NaN counts as the largest
    place = tuple(map(int, torch.unravel_index(worst, got.shape)))
    return f"{got[place].item()} at {list(place)}, and should have {wanted[place].item()}"
