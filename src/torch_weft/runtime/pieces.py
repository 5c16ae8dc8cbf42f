"""Runs a segment as the pieces of its graph, so that one program serves all of a model's layers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Graph
from torch_weft.graph.splitting import Piece
from torch_weft.graph.tape import Segment
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.changes import Position, bits_of
from torch_weft.types import Scalar

Scalars = Sequence[tuple[Scalar, ...]]


class Part(NamedTuple):
    """What some equal pieces have in common."""

    graph: Graph
    scalars: Scalars
    varying: set[Position]  # from run to run, or from piece to piece


def parts_of(pieces: list[Piece], scalars: Scalars, varying: set[Position]) -> list[Part]:
    """`scalars` and `varying` are those of the whole graph."""
    parts: dict[Graph, Part] = {}
    for piece in pieces:
        own = _scalars_of(piece, scalars)
        part = parts.setdefault(piece.graph, Part(piece.graph, own, set()))
        part.varying.update(
            (slot, index)
            for slot, numbers in enumerate(own)
            for index, number in enumerate(numbers)
            if (piece.slots[slot], index) in varying
            or bits_of(number) != bits_of(part.scalars[slot][index])
        )
    return list(parts.values())


def _scalars_of(piece: Piece, scalars: Scalars) -> Scalars:
    given = len(piece.inputs)
    return [*[()] * given, *map(scalars.__getitem__, piece.slots[given:])]


def run_in_turn(
    segment: Segment,
    pieces: list[Piece],
    layouts: Sequence[Layout],
    run: Callable[[Segment, Sequence[Layout]], Sequence[Buffer]],
) -> list[Buffer]:
    """The segment's outputs, which have `layouts`. `run` does likewise for a piece."""
    graph, sites = segment.graph, segment.sites
    values = dict(zip(graph.input_slots(), segment.inputs, strict=True))
    final = dict(zip(graph.outputs, layouts, strict=True))
    for piece in pieces:
        inputs = list(map(values.__getitem__, piece.inputs))
        for slot in piece.spent:
            del values[slot]
        own_sites = {own: sites[slot] for own, slot in enumerate(piece.slots) if slot in sites}
        part = Segment(piece.graph, _scalars_of(piece, segment.scalars), inputs, [], own_sites)
        outputs = run(part, list(map(final.get, piece.outputs, piece.layouts)))
        values.update(zip(piece.outputs, outputs, strict=True))
    return list(map(values.__getitem__, graph.outputs))
