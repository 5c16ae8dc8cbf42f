"""What the user is told of compiles: in `explain()` and in warnings."""

import collections
import warnings

from torch_weft.diagnostics import events
from torch_weft.graph.nodes import Builtin, Graph
from torch_weft.graph.printer import format_signature

_COMPILES_BEFORE_WARNING = 16
_GRAPHS_COMPARED = 128
AFTER_PIECES = "the whole of it, after its pieces"  # which is no sign of a changing program


class RecompileWarning(UserWarning):
    """One line of the program keeps compiling."""


class Reports:
    def __init__(self) -> None:
        self._compiles_at = collections.Counter[str]()
        self._failures: list[str] = []

    def note_compile(self, site: str, change: str, manner: str) -> None:
        events.note("compile", change + manner, site)
        if change == AFTER_PIECES:
            return
        self._compiles_at[site] += 1
        if self._compiles_at[site] == _COMPILES_BEFORE_WARNING:
            warnings.warn(
                f"weft has compiled {_COMPILES_BEFORE_WARNING} programs at {site}, the last "
                f"one because {change}. Let the same operators run on sizes that come again. "
                "torch_weft.explain().events lists every compile.",
                RecompileWarning,
                stacklevel=2,
            )

    def note_failure(self, site: str, cause: str) -> None:
        events.note("compile", f"it failed, so the graph runs as before: {cause}", site)
        self._failures.append(cause)

    def warn_of_failures(self, is_wanted: bool = True) -> None:
        """Once the work at hand has run, since a warning may be made an error."""
        while self._failures:
            message = (
                f"weft could not compile a graph, and runs it without: {self._failures.pop()}. "
                "Only speed is lost. Free some memory if that ran out; otherwise please report "
                'it, with what WEFT_DUMP=folder writes. mode="direct" compiles nothing.'
            )
            if is_wanted:
                warnings.warn(message, stacklevel=2)


def describe_manner(in_pieces: bool, in_background: bool, why_no_process: str) -> str:
    manner = " (in pieces)" if in_pieces else " (in the background)" * in_background
    if in_background and why_no_process:
        return f"{manner}, in a thread, since {why_no_process}"
    return manner


def describe_change(graph: Graph, compiled: list[Graph]) -> str:
    """How `graph` differs from the nearest of those compiled before."""
    recent = reversed(compiled[-_GRAPHS_COMPARED:])
    nearest = max(recent, key=lambda other: _likeness(graph, other), default=None)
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
