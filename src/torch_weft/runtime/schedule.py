"""What the interpreter needs to know of a graph: when each value dies, and what it may overwrite.

An interrupted run can start again, since the graph's inputs are whole. Only the closing updates,
such as an optimizer's, may overwrite those that are donated, which spares a copy of every weight.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch_weft.compiler.rules.table import rule_for
from torch_weft.graph.nodes import Builtin, Call, Graph
from torch_weft.graph.strands import in_strands
from torch_weft.runtime.ranks import members_of

_BORROWED = (Builtin.INPUT, Builtin.READ_VIEW)
_WORTH_OVERWRITING = 16 << 20  # bytes
_MAX_CLOSING_PASSES = 16  # over the donated bytes; Adam makes three
_MAX_REMEMBERED = 16


class Step(NamedTuple):
    slot: int
    call: Call
    operands: tuple[int, ...]
    dead: Sequence[int]  # the values that nothing needs afterwards
    reusable: Sequence[int]  # the operands, by position, that it may overwrite


class Schedule(NamedTuple):
    inputs: list[int]
    steps: list[Step]
    closing: int | None  # the slot from which donated inputs are overwritten


@functools.lru_cache(_MAX_REMEMBERED)
def schedule(graph: Graph, may_overwrite: bool) -> Schedule:
    order = in_strands(graph)
    closing = _first_closing_update(graph, order) if may_overwrite else None
    return Schedule(graph.input_slots(), _steps(graph, order, closing), closing)


def _first_closing_update(graph: Graph, order: list[int]) -> int | None:
    """Where the elementwise work at the end begins, as far as it is too short to interrupt."""
    donated_bytes = sum(graph.calls[slot].nbytes for slot in graph.donated)
    if donated_bytes < _WORTH_OVERWRITING:
        return None
    first, budget = None, _MAX_CLOSING_PASSES * donated_bytes
    for slot in reversed(order):
        call = graph.calls[slot]
        budget -= call.nbytes
        is_brief = type(call.op) is Builtin or call.written or rule_for(call.op).is_pointwise
        if budget < 0 or not is_brief or members_of(call):
            break
        first = slot
    return first


def _steps(graph: Graph, order: list[int], closing: int | None) -> list[Step]:
    donated = set(graph.donated)
    owner: dict[int, int] = {}  # a view shares the memory of its storage
    last_use: dict[int, int] = {}
    for slot in order:
        call, operands = graph.calls[slot], graph.operands[slot]
        if call.op is Builtin.READ_VIEW:
            owner[slot] = operands[0]
        for used in (*range(slot, slot + len(call.outputs)), *operands):
            last_use[used] = last_use[owner.get(used, used)] = slot
    for slot in graph.outputs:
        last_use.pop(slot, None)
    dying = collections.defaultdict(list)
    for value, slot in last_use.items():
        dying[slot].append(value)

    def reusable(slot: int) -> list[int]:
        operands = graph.operands[slot]
        memories = [owner.get(operand, operand) for operand in operands]
        spent = donated if closing is not None and slot >= closing else ()
        return [
            index
            for index, operand in enumerate(operands)
            if last_use.get(operand) == slot
            and (operand in spent or graph.calls[operand].op not in _BORROWED)
            and memories.count(operand) == 1
        ]

    def step(slot: int) -> Step:
        call = graph.calls[slot]
        writes = call.written or call.op is Builtin.WRITE_VIEW
        return Step(slot, call, graph.operands[slot], dying[slot], reusable(slot) if writes else ())

    return list(map(step, order))
