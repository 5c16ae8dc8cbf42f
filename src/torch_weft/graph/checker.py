"""The invariants of a graph. They hold by construction; `check_graphs=True` verifies them."""

from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Builtin, Graph
from torch_weft.graph.printer import format_graph


class MalformedGraphError(AssertionError):
    pass


def check_graph(graph: Graph) -> None:
    def expect(condition: bool, problem: str) -> None:
        if not condition:
            raise MalformedGraphError(f"{problem} in:\n{format_graph(graph)}")

    defined: dict[int, Layout] = {}
    for slot, (call, operands) in enumerate(zip(graph.calls, graph.operands, strict=True)):
        expect(len(operands) == len(call.inputs), f"%{slot} has the wrong number of operands")
        for operand, wanted in zip(operands, call.inputs, strict=True):
            expect(operand in defined, f"%{slot} reads %{operand} before it is defined")
            given = defined[operand]
            agrees = (given.shape, given.dtype) == (wanted.shape, wanted.dtype)
            expect(agrees, f"%{slot} takes {wanted}, but %{operand} is {given}")
        further = graph.calls[slot + 1 : slot + max(len(call.outputs), 1)]
        reserved = sum(other.op is Builtin.NEXT_OUTPUT for other in further)
        expect(reserved >= len(call.outputs) - 1, f"%{slot} lacks slots for its outputs")
        defined.update((s, layout) for s, layout in enumerate(call.outputs, slot) if layout)

    expect(len(set(graph.outputs)) == len(graph.outputs), "two storages share an output")
    for slot in graph.outputs:
        expect(slot in defined, f"output %{slot} is not defined")
        is_own = graph.calls[slot].op not in (Builtin.INPUT, Builtin.READ_VIEW)
        expect(is_own and defined[slot].is_dense, f"output %{slot} does not own its memory")
    for donor, heir in zip(graph.donated, graph.outputs, strict=False):
        expect(graph.calls[donor].op is Builtin.INPUT, f"donated %{donor} is not an input")
        expect(defined[donor] is defined[heir], f"%{heir} cannot take over %{donor}")
