"""Draws a graph as SVG: a box per node, with data flowing down."""

import collections
import html
from collections.abc import Sequence
from typing import NamedTuple

from torch_weft.graph.nodes import Builtin, Graph
from torch_weft.graph.printer import format_call

_CHARACTER_WIDTH = 7.3  # of a monospace font at 12 pixels
_BOX_HEIGHT, _ROW_HEIGHT, _GAP = 38, 72, 16
_INPUT_FILL, _VIEW_FILL, _OPERATOR_FILL, _OUTPUT_FILL = "#dbeafe", "#f3f4f6", "#ffffff", "#dcfce7"


class Picture(str):
    """SVG text. A notebook shows it as an image."""

    def _repr_svg_(self) -> str:
        return str(self)


class _Box(NamedTuple):
    middle: float
    top: float
    width: float


def draw(graph: Graph, scalars: Sequence[Sequence[object]]) -> Picture:
    """Only the nodes that would run, and the inputs that they read."""
    sources = {
        s: [graph.producer(operand) for operand in graph.operands[s]] for s in graph.needed()
    }
    sources = {source: [] for found in sources.values() for source in found} | sources
    boxes = _place(graph, sources)
    results = {graph.producer(slot) for slot in graph.outputs}
    shapes = [_edge(boxes[source], boxes[slot]) for slot in boxes for source in sources[slot]]
    for slot, box in boxes.items():
        call = graph.calls[slot]
        fill = _VIEW_FILL if isinstance(call.op, Builtin) else _OPERATOR_FILL
        fill = (
            _OUTPUT_FILL if slot in results else _INPUT_FILL if call.op is Builtin.INPUT else fill
        )
        tooltip = format_call(call, [f"%{s}" for s in graph.operands[slot]], scalars[slot])
        shapes.append(_node(box, _label(graph, slot), fill, tooltip))
    width = max((box.middle + box.width / 2 for box in boxes.values()), default=0) + _GAP
    height = max((box.top + _BOX_HEIGHT for box in boxes.values()), default=0) + _GAP
    return Picture(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        'font-family="monospace" font-size="12" text-anchor="middle">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _label(graph: Graph, slot: int) -> tuple[str, str]:
    call = graph.calls[slot]
    return f"%{slot} {call.op}", ", ".join(str(layout) for layout in call.outputs if layout)


def _place(graph: Graph, sources: dict[int, list[int]]) -> dict[int, _Box]:
    """Each node goes one row above its first reader, and as near below its sources as it fits."""
    heights = dict.fromkeys(sources, 0)
    for slot in sorted(sources, reverse=True):
        for source in sources[slot]:
            heights[source] = max(heights[source], heights[slot] + 1)
    rows = collections.defaultdict(list)
    for slot in sorted(sources):
        rows[heights[slot]].append(slot)

    boxes: dict[int, _Box] = {}
    for row, height in enumerate(sorted(rows, reverse=True)):
        wishes = {
            slot: sum(boxes[source].middle for source in sources[slot]) / len(sources[slot])
            for slot in rows[height]
            if sources[slot]
        }
        left: float = _GAP
        for slot in sorted(rows[height], key=lambda slot: wishes.get(slot, float("inf"))):
            width = max(map(len, _label(graph, slot))) * _CHARACTER_WIDTH + _GAP
            middle = max(left + width / 2, wishes.get(slot, 0))
            boxes[slot] = _Box(middle, _GAP + row * _ROW_HEIGHT, width)
            left = middle + width / 2 + _GAP
    return boxes


def _edge(source: _Box, reader: _Box) -> str:
    start, end = source.top + _BOX_HEIGHT, reader.top
    # An edge that skips rows swings aside, so that the boxes in between do not hide it.
    swing = max(source.width, reader.width) if end - start > _ROW_HEIGHT else 0
    halfway = (start + end) / 2
    return (
        f'<path d="M{source.middle:.0f},{start:.0f} C{source.middle + swing:.0f},{halfway:.0f} '
        f'{reader.middle + swing:.0f},{halfway:.0f} {reader.middle:.0f},{end:.0f}" '
        'fill="none" stroke="#6b7280"/>'
    )


def _node(box: _Box, label: tuple[str, str], fill: str, tooltip: str) -> str:
    lines = "".join(
        f'<text x="{box.middle:.0f}" y="{box.top + baseline:.0f}">{html.escape(line)}</text>'
        for line, baseline in zip(label, (16, 31), strict=True)
    )
    return (
        f"<g><title>{html.escape(tooltip)}</title>"
        f'<rect x="{box.middle - box.width / 2:.0f}" y="{box.top:.0f}" width="{box.width:.0f}" '
        f'height="{_BOX_HEIGHT}" rx="5" fill="{fill}" stroke="#374151"/>{lines}</g>'
    )
