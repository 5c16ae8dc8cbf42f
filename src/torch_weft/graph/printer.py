"""Graphs as text, one node per line."""

from collections.abc import Sequence

from torch_weft.graph.nodes import Builtin, Call, Graph


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def format_call(
    call: Call, operands: Sequence[str], scalars: Sequence[object] | None = None
) -> str:
    """Without `scalars`, their types stand in for them."""
    tensors = [_Verbatim(operand) for operand in operands]
    numbers = [_Verbatim(t.__name__) for t in call.scalar_types] if scalars is None else scalars
    if isinstance(call.op, Builtin):
        parts = [*map(repr, (*tensors, *numbers, *call.args))]
    else:
        args, kwargs = call.bind(tensors, numbers)
        parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{call.op}({', '.join(parts)})"


def format_signature(call: Call) -> str:
    return format_call(call, [repr(layout) for layout in call.inputs])


def format_graph(graph: Graph, scalars: Sequence[Sequence[object]] | None = None) -> str:
    lines = []
    for slot, (call, operands) in enumerate(zip(graph.calls, graph.operands, strict=True)):
        if call.op is not Builtin.NEXT_OUTPUT:
            results = ", ".join(f"%{s}: {layout}" for s, layout in enumerate(call.outputs, slot))
            names = [f"%{operand}" for operand in operands]
            text = format_call(call, names, scalars[slot] if scalars else None)
            donated = "  # donated" if slot in graph.donated else ""
            site = f"  # {call.site}" if call.site else ""
            lines.append(f"{results or '_'} = {text}{donated}{site}")
    lines.append("return " + ", ".join(f"%{slot}" for slot in graph.outputs))
    return "\n".join(lines)
