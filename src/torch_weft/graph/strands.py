"""An order of a graph's nodes that finishes one tensor's updates before it begins the next's.

An optimizer's `_foreach` operators are recorded as one pass over all parameters after another.
Run so, each pass would stream every tensor through memory, and keep a temporary for each.
"""

from torch_weft.graph.nodes import Builtin, Call, Graph


def in_strands(graph: Graph) -> list[int]:
    """`graph.needed()`, with the elementwise work at its end taken result by result."""
    order = graph.needed()
    start = len(order)
    while start and _keeps_shape(graph.calls[order[start - 1]]):
        start -= 1
    reads = {slot: list(map(graph.producer, graph.operands[slot])) for slot in order[start:]}
    ends = reads.keys() - {read for sources in reads.values() for read in sources}
    del order[start:]
    for end in sorted(ends):
        strand = [end]
        waiting = reads.pop(end)
        while waiting:
            if (slot := waiting.pop()) in reads:
                strand.append(slot)
                waiting += reads.pop(slot)
        order += sorted(strand)
    return order


def _keeps_shape(call: Call) -> bool:
    if type(call.op) is Builtin:
        return True
    # The order of other operators may matter: collectives, and calls of the user's code.
    is_plain = call.op.namespace == "aten" and not call.can_fail
    shapes = {layout.shape for layout in call.inputs if layout.shape}
    return is_plain and all(shapes <= {layout.shape} for layout in call.outputs if layout)
