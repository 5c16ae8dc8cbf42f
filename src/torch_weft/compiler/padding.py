"""Makes, of a template, one ordinary graph that serves every size up to some bounds.

It takes and gives each value of varying size as a flat array whose first elements are the true
value's memory. So no program depends on how another has placed its padding.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_weft.compiler.rules.axes import PaddedCall, apart, refuse_if
from torch_weft.compiler.rules.table import aten, rule_for
from torch_weft.graph.layout import Layout, row_major
from torch_weft.graph.nodes import Builtin, Call, Graph
from torch_weft.sizes import views
from torch_weft.sizes.builder import Builder, Result, ScalarAt, Unpaddable
from torch_weft.sizes.outlines import VIEWS, Outline
from torch_weft.sizes.symbols import Dim, Size, product
from torch_weft.sizes.templates import Template
from torch_weft.sizes.values import Padded, blank


class PaddedGraph(NamedTuple):
    """Its inputs are those with the true sizes, and then one for each of the true graph's."""

    graph: Graph
    scalars: list[Sequence[ScalarAt | int]]  # for each slot
    origins: list[int]  # for each slot, the true graph's
    size_inputs: list[tuple[Dim, ...]]
    flat_inputs: dict[int, Layout]  # by their numbers among the true graph's
    flat_outputs: list[int]
    bounds: dict[int, int]  # by symbol
    rounded: list[int]  # the symbols whose bounds follow from no other's


class Obstacles(NamedTuple):
    """The slots of the nodes that cannot be padded. None, if nothing of the graph should be."""

    slots: list[int]


def pad(template: Template, values: Sequence[int]) -> PaddedGraph | Obstacles:
    """With bounds that suit these values of the symbols."""
    graph, outlines = template.example.graph, template.outlines()
    # What a graph updates in place is a model's state, which padding would copy at every step.
    if any(_varies(outlines[slot].shapes) for slot in graph.donated):
        return Obstacles([])
    try:
        return _Pass(graph, outlines, Builder(values)).run()
    except Unpaddable:
        return Obstacles([])


def _varies(value: object) -> bool:
    if isinstance(value, Padded):
        return bool(value.varying())
    if isinstance(value, list | tuple) and not isinstance(value, Graph):
        return any(map(_varies, value))
    return isinstance(value, Size)


class _Pass:
    def __init__(self, graph: Graph, outlines: list[Outline], builder: Builder) -> None:
        self._graph, self._outlines, self._builder = graph, outlines, builder
        self._values: dict[int, Padded] = {}
        self._outputs: set[Result] = set()
        self._rebuilt: dict[tuple[object, ...], Call] = {}

    def run(self) -> PaddedGraph | Obstacles:
        graph, builder = self._graph, self._builder
        inputs = {slot: self._input(slot) for slot in graph.input_slots()}
        obstacles = []
        for slot in graph.needed():
            call, shapes = graph.calls[slot], self._outlines[slot].shapes
            builder.origin, builder.site = slot, call.site
            try:
                results = self._node(slot, call)
            except Unpaddable:
                obstacles.append(slot)
                results = [
                    x and blank(builder, s, x.dtype)
                    for x, s in zip(call.outputs, shapes, strict=True)
                ]
            for own, (x, shape) in enumerate(zip(results, shapes, strict=True), slot):
                if shape is not None:
                    x = x if x.dims == list(shape) else x.reshape(shape)
                    self._values[own] = x.to(graph.layout(own).dtype)
        if obstacles:
            return Obstacles(obstacles)
        outputs = [self._output(slot) for slot in graph.outputs]
        padded, nodes = builder.finish(outputs, [inputs[slot] for slot in graph.donated])
        flat = [
            (n, x.layout) for n, (s, x) in enumerate(inputs.items()) if _varies(self._values[s])
        ]
        return PaddedGraph(
            padded,
            [node.scalars if node else () for node in nodes],
            [node.origin if node else -1 for node in nodes],
            list(builder.size_inputs),
            dict(flat),
            [n for n, slot in enumerate(graph.outputs) if _varies(self._values[slot])],
            builder.bounds,
            builder.rounded,
        )

    def _input(self, slot: int) -> Result:
        builder, layout, [shape] = (
            self._builder,
            self._graph.layout(slot),
            self._outlines[slot].shapes,
        )
        if not _varies(shape):
            self._values[slot] = Padded.of(builder, given := builder.input(layout))
            return given
        given = builder.input(row_major([builder.bound(product(shape))], layout.dtype))
        memory = Padded.of(builder, given, [(product(shape),)]).reshape(
            [shape[d] for d in layout.order]
        )
        self._values[slot] = memory.permute(layout.inverse_order)
        return given

    def _output(self, slot: int) -> Result:
        x, layout = self._values[slot], self._graph.layout(slot)
        if _varies(x):
            x = x.permute(layout.order).reshape([product(x.dims)]).packed().filled(0).stored([0])
            layout = x.layout
        result = x.result()
        is_borrowed = result.node.call.op in (Builtin.INPUT, Builtin.READ_VIEW)
        if is_borrowed or result in self._outputs or result.layout is not layout:
            result = Result(
                self._builder.add(*self._builder.call(aten.clone.default, [result], {}, [layout]))
            )
        self._outputs.add(result)
        return result

    def _node(self, slot: int, call: Call) -> Sequence[Any]:
        outline = self._outlines[slot]
        operands = [self._values[operand] for operand in self._graph.operands[slot]]
        scalars = [ScalarAt(slot, *scalar) for scalar in enumerate(call.scalar_types)]
        if not _varies([operands, outline.shapes, outline.args, list(outline.kwargs.values())]):
            return self._as_it_is(call, operands, scalars)
        if call.op is Builtin.BLANK:
            return [blank(self._builder, outline.shapes[0], call.outputs[0].dtype)]  # type: ignore[union-attr]
        if isinstance(call.op, Builtin):
            refuse_if(call.op not in VIEWS or outline.args[0] is None)
            return [self._view(call, outline, *operands)]
        rule = rule_for(call.op)
        axes = rule.axes or (apart if rule.is_pointwise and not rule.is_random else None)
        if axes is None:
            raise Unpaddable
        holes = dataclasses.replace(call, args=tuple(outline.args), kwargs=outline.kwargs)
        stream = scalars[-1] if call.is_random else None
        return axes(
            PaddedCall(self._builder, call, holes.bind(operands, scalars), outline.shapes, stream)
        )

    def _view(
        self, call: Call, outline: Outline, storage: Padded, new: Padded | None = None
    ) -> Padded:
        (window, starts), layout = outline.args, call.inputs[0]
        memory = storage.permute(layout.order)
        if new is None:
            return views.read_view(memory, window, starts, outline.shapes[0])
        refuse_if(new.dtype is not memory.dtype)
        return views.write_view(memory, window, starts, new).permute(layout.inverse_order)

    def _as_it_is(self, call: Call, operands: list[Padded], scalars: list[ScalarAt]) -> list[Any]:
        if isinstance(call.op, Builtin) and operands:  # it reads the memory itself
            operands[0] = operands[0].stored(call.inputs[0].order)
        given = [x.result() for x in operands]
        inputs = tuple(result.layout for result in given)
        if call.is_operator and inputs != call.inputs:
            call = self._rebuilt.setdefault(
                (call, inputs), dataclasses.replace(call, inputs=inputs)
            )
        node = self._builder.add(call, given, scalars)
        return [x and Padded.of(self._builder, Result(node, n)) for n, x in enumerate(call.outputs)]
