"""Takes a graph apart: where it repeats, as a model's layers do, or around certain nodes."""

import collections
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torch_weft.graph.layout import Layout
from torch_weft.graph.loops import find_period
from torch_weft.graph.nodes import Builtin, Call, Graph
from torch_weft.graph.strands import in_strands
from torch_weft.graph.subgraph import Subgraph, slots_of

_SHORTEST_PIECE = 32  # nodes; a shorter one is not worth a launch
_FEWEST_REPEATS = 3
_PERIODS_TRIED = 8
_UNSTORED = (Builtin.READ_VIEW, Builtin.BLANK)


class Piece(NamedTuple):
    part: Subgraph
    layouts: list[Layout]  # of its outputs
    spent: list[int]  # the inputs that nothing needs afterwards


class _Stretch(NamedTuple):
    """Of nodes, each with the same call as the one a period later."""

    start: int
    stop: int
    period: int


def split_at_repeats(graph: Graph) -> list[Piece]:
    """Pieces that do the graph's work in turn. Equal ones have the same `graph` object."""
    order = in_strands(graph)
    last_use = _last_uses(graph, order)
    cuts = {0, len(order)}
    for stretch in _repeating_stretches([graph.calls[slot] for slot in order]):
        cuts.update(_cuts_in(stretch, graph, order, last_use))
    return _split(graph, order, cuts, last_use)


def split_around(graph: Graph, is_apart: Callable[[Call], object]) -> list[Piece]:
    """Each node that is apart becomes its `single_node_graph`."""
    order = graph.needed()
    apart = [index for index, slot in enumerate(order) if is_apart(graph.calls[slot])]
    results = [order[index] for index in apart if any(graph.calls[order[index]].outputs[:1])]
    last_use = dict.fromkeys(results, len(order)) | _last_uses(graph, order)
    cuts = {0, *apart, *(index + 1 for index in apart), len(order)}
    pairs = zip(graph.donated, graph.outputs, strict=False)
    kept = {source for source, output in pairs if is_apart(graph.calls[output])}
    return _split(graph, order, cuts, last_use, kept)


def _last_uses(graph: Graph, order: list[int]) -> dict[int, int]:
    return {used: index for index, slot in enumerate(order) for used in graph.operands[slot]}


def _split(
    graph: Graph,
    order: list[int],
    cuts: set[int],
    last_use: dict[int, int],
    undonated: Container[int] = (),
) -> list[Piece]:
    outputs = set(graph.outputs)
    if len(outputs) < len(graph.outputs) or not outputs.isdisjoint(graph.input_slots()):
        return []  # two cells would get one buffer
    pairs = zip(graph.donated, graph.outputs, strict=False)
    successors = {source: output for source, output in pairs if source not in undonated}
    last_use |= {slot: len(order) for slot in outputs}
    alike: dict[Graph, Graph] = {}
    pieces = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        piece = _piece(graph, order[start:stop], stop, last_use, successors)
        shared = alike.setdefault(piece.part.graph, piece.part.graph)
        pieces.append(piece._replace(part=piece.part._replace(graph=shared)))
    return pieces


def _repeating_stretches(calls: Sequence[Call]) -> Iterator[_Stretch]:
    """Those that spare the most nodes come first, and none overlaps another."""
    periods = {-(-_SHORTEST_PIECE // period) * period for period in _likely_periods(calls)}
    names = np.array(list(map(id, calls)), np.int64)
    while found := [stretch for period in sorted(periods) for stretch in _stretches(names, period)]:
        best = max(found, key=lambda stretch: stretch.stop - stretch.start - stretch.period)
        yield best
        names[best.start : best.stop] = -np.arange(best.start, best.stop) - 1


def _likely_periods(calls: Sequence[Call]) -> list[int]:
    """Of windows of every size, which overlap so that one ends well inside each stretch."""
    covered, width = collections.Counter[int](), 2 * _SHORTEST_PIECE
    while width < 2 * len(calls):
        for stop in range(len(calls), width // 2, -width // 4):
            if period := find_period(calls[max(stop - width, 0) : stop]):
                covered[period] += width
        width *= 2
    return [period for period, _ in covered.most_common(_PERIODS_TRIED)]


def _stretches(names: np.ndarray, period: int) -> Iterator[_Stretch]:
    agrees = np.concatenate([[False], names[:-period] == names[period:], [False]])
    for start, stop in np.flatnonzero(np.diff(agrees)).reshape(-1, 2).tolist():
        if stop - start >= (_FEWEST_REPEATS - 1) * period:
            yield _Stretch(start, stop + period, period)


def _cuts_in(stretch: _Stretch, graph: Graph, order: list[int], last_use: dict[int, int]) -> range:
    """A period apart, where the fewest bytes cross that would not have to be stored anyway."""
    start, stop, period = stretch
    crossing, is_barred = np.zeros(period), np.zeros(period, bool)
    for index in range(start + period, start + 2 * period):
        call = graph.calls[order[index]]
        for slot, layout in enumerate(call.outputs, order[index]):
            if layout is not None and (lifetime := last_use.get(slot, index) - index):
                phases = (
                    np.arange(index + 1 - start, index + 1 - start + lifetime)[:period] % period
                )
                is_barred[phases] |= call.op in _UNSTORED or not layout.is_dense
                crossing[phases] += layout.nbytes * (lifetime <= period)
    if is_barred.all():
        return range(0)
    first = start + int(np.where(is_barred, np.inf, crossing).argmin())
    return range(first, stop + 1, period)


def _piece(
    graph: Graph, nodes: list[int], stop: int, last_use: dict[int, int], successors: dict[int, int]
) -> Piece:
    """`stop` is where it ends in the order that `last_use` counts in."""
    made = slots_of(graph, nodes)
    is_made = set(made).__contains__
    read = dict.fromkeys(operand for node in nodes for operand in graph.operands[node])
    spent = [slot for slot in read if not is_made(slot) and last_use[slot] < stop]
    donated = [slot for slot in spent if is_made(successors.get(slot, -1))]
    needed_later = (slot for slot in made if last_use.get(slot, -1) >= stop)
    outputs = list(dict.fromkeys([*map(successors.__getitem__, donated), *needed_later]))
    layouts = [graph.layout(slot).packed for slot in outputs]
    return Piece(Subgraph.of(graph, nodes, outputs, donated), layouts, spent)
