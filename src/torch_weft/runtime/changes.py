"""Says in words how a graph differs from the nearest one that already has a program."""

import marshal
from collections.abc import Sequence

from torch_weft.graph.nodes import Builtin, Graph, Scalar
from torch_weft.graph.printer import format_signature

Position = tuple[int, int]  # of a scalar: its node's slot, and its index there


def describe_scalar_change(
    graph: Graph,
    changed: list[Position],
    before: Sequence[Sequence[Scalar]],
    after: Sequence[Sequence[Scalar]],
) -> str:
    slot, index = changed[0]
    op = graph.calls[slot].op
    subject = "the offset of a view" if isinstance(op, Builtin) else f"a scalar of {op}"
    others = f" (and {len(changed) - 1} more)" if len(changed) > 1 else ""
    return (
        f"{subject} changed from {before[slot][index]} to {after[slot][index]}{others}, "
        "and is an input from now on"
    )


def describe_change(graph: Graph, compiled: list[Graph]) -> str:
    nearest = max(reversed(compiled), key=lambda other: _likeness(graph, other), default=None)
    if nearest is None or 2 * _likeness(graph, nearest)[0] < len(graph.calls):
        return f"a new graph of {len(graph.calls)} nodes, unlike any compiled before"
    for slot, (new, old) in enumerate(zip(graph.calls, nearest.calls, strict=False)):
        if new.op is Builtin.INPUT and old.op is Builtin.INPUT and new is not old:
            reader = (c.op for c, o in zip(graph.calls, graph.operands, strict=True) if slot in o)
            return (
                f"input {graph.input_slots().index(slot)}, first read by "
                f"{next(reader, 'nothing')}, changed from {old.outputs[0]} to {new.outputs[0]}"
            )
        if new is not old:
            return (
                f"node {slot} changed from {format_signature(old)} -> {list(old.outputs)} "
                f"to {format_signature(new)} -> {list(new.outputs)}"
            )
        if graph.operands[slot] != nearest.operands[slot]:
            return f"node {slot}, {format_signature(new)}, reads other tensors"
    if len(graph.calls) != len(nearest.calls):
        return f"the graph has {len(graph.calls)} nodes instead of {len(nearest.calls)}"
    if graph.outputs != nearest.outputs:
        counts = f"{len(graph.outputs)} instead of {len(nearest.outputs)}"
        return f"other tensors are alive at the cut ({counts})"
    return "the same graph runs with other settings"


def _likeness(graph: Graph, other: Graph) -> tuple[int, int]:
    pairs = list(zip(graph.calls, other.calls, strict=False))
    return sum(a.op is b.op for a, b in pairs), sum(a is b for a, b in pairs)


def bits_of(value: object) -> bytes:
    """Unlike ==, this tells 0.0 from -0.0 and finds NaN equal to itself."""
    return marshal.dumps(value, 2)  # type: ignore[arg-type]
