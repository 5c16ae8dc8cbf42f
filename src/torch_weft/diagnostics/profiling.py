"""What profilers are told: ranges for `torch.profiler`, and the user's line for each node."""

import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch_weft.diagnostics.events import calling_site
from torch_weft.graph.interning import InternTable
from torch_weft.graph.nodes import Builtin, Call, Node
from torch_weft.internals.interop_names import fast_record_function
from torch_weft.runtime.options import options

_located_calls: InternTable[Call] = InternTable(capacity=8192)


def span(name: str) -> AbstractContextManager[object]:
    """A range in `torch.profiler`'s trace. Without a profiler it does nothing."""
    return fast_record_function(name)


def new_nodes(recorded: Iterable[Node] = ()) -> list[Node]:
    """The list for a tape's nodes. It is plain, so lines cost nothing, unless they are wanted."""
    wants_lines = options.source_lines or options.verify
    return _NodesWithLines(recorded) if wants_lines else list(recorded)


class _NodesWithLines(list[Node]):
    def append(self, node: Node) -> None:
        super().append(_located(node))

    def __iadd__(self, nodes: Iterable[Node]) -> "_NodesWithLines":  # type: ignore[override, misc]
        return super().__iadd__([_located(node) for node in nodes])


def _located(node: Node) -> Node:
    """The line is part of the call, so no cache can answer with another line's program."""
    call, operands, scalars = node
    if isinstance(call.op, Builtin):
        return node
    key = (call, site := calling_site())
    located = _located_calls.find(key)
    if located is None:
        located = _located_calls.add(key, dataclasses.replace(call, site=site))
    return located, operands, scalars
