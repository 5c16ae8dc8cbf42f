"""Collects the nodes of a padded graph, and gives each symbol its bound."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_weft.graph.interning import InternTable
from torch_weft.graph.layout import Layout, row_major
from torch_weft.graph.nodes import NEXT_OUTPUT, Builtin, Call, Graph, Hole, builtin_call
from torch_weft.internals.torch_names import OpOverload
from torch_weft.sizes.outlines import frozen
from torch_weft.sizes.symbols import Dim, Size, evaluate, round_up, symbols_of

SIZE_DTYPE = torch.int32
_calls: InternTable[Call] = InternTable(capacity=2048)


class Unpaddable(Exception):
    """The node cannot run on padded values."""


class ScalarAt(NamedTuple):
    """Stands for one of the true graph's scalars."""

    slot: int
    position: int
    kind: type


@dataclass(eq=False)
class Node:
    call: Call
    operands: Sequence["Result"]
    scalars: Sequence[ScalarAt | int]
    origin: int  # the slot of the true graph that it was made for
    needs_only_sizes: bool


class Result(NamedTuple):
    node: Node
    number: int = 0

    @property
    def layout(self) -> Layout:
        return self.node.call.outputs[self.number]  # type: ignore[return-value]


class Builder:
    def __init__(self, values: Sequence[int]) -> None:
        self._values = values  # of the symbols, in the graph for which the bounds are chosen
        self.bounds: dict[int, int] = {}
        self.rounded: list[int] = []  # the symbols whose bounds follow from no other's
        self.origin = 0
        self.site: str | None = None
        self.size_inputs: dict[tuple[Dim, ...], Result] = {}
        self._nodes: list[Node] = []
        self._made: dict[Hashable, Node] = {}

    def bound(self, dim: Dim) -> int:
        for symbol in symbols_of(dim):
            if symbol not in self.bounds:
                self.bounds[symbol] = round_up(self._values[symbol])
                self.rounded.append(symbol)
        return evaluate(dim, self.bounds)

    def suggest_bound(self, dim: Dim, bound: int) -> None:
        """For a size that follows from others, so that it needs no steps of its own."""
        if isinstance(dim, Size) and len(dim.symbols) == 1 and not bound % dim.coefficient:
            [symbol] = dim.symbols
            if bound // dim.coefficient >= self._values[symbol]:
                self.bounds.setdefault(symbol, bound // dim.coefficient)

    def sizes(self, dims: Sequence[Dim]) -> Result:
        """An input with their true values."""
        if (key := tuple(dims)) not in self.size_inputs:
            self.size_inputs[key] = self.input(row_major((len(key),), SIZE_DTYPE))
            self.size_inputs[key].node.needs_only_sizes = True
        return self.size_inputs[key]

    def input(self, layout: Layout) -> Result:
        return Result(self.add(builtin_call(Builtin.INPUT, (), layout)))

    def add(
        self, call: Call, operands: Sequence[Result] = (), scalars: Sequence[ScalarAt | int] = ()
    ) -> Node:
        if any(layout and layout.numel >> 31 for layout in call.outputs):
            raise Unpaddable
        is_early = bool(operands) and all(operand.node.needs_only_sizes for operand in operands)
        is_early |= call.op is torch.ops.aten.arange.default
        self._nodes.append(node := Node(call, operands, scalars, self.origin, is_early))
        return node

    def share(
        self, call: Call, operands: Sequence[Result], scalars: Sequence[ScalarAt | int] = ()
    ) -> Result:
        """As `add`, but once for all that need the same. Not for a node whose result is output."""
        if (key := (call, *operands, *scalars)) not in self._made:
            self._made[key] = self.add(call, operands, scalars)
        return Result(self._made[key])

    def call(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: Sequence[Layout | None],
        like: Call | None = None,
        stream: ScalarAt | None = None,
    ) -> tuple[Call, list[Result], list[ScalarAt]]:
        """Where the arguments have a `Result` or a `ScalarAt`, the call has a hole.

        It writes, checks and draws as `like` does.
        """
        operands: list[Result] = []
        scalars: list[ScalarAt] = []

        def hollow(value: object) -> object:
            if isinstance(value, Result):
                operands.append(value)
                return Hole.TENSOR
            if isinstance(value, ScalarAt):
                scalars.append(value)
                return Hole.SCALAR
            if isinstance(value, Size):
                raise Unpaddable
            return list(map(hollow, value)) if isinstance(value, list | tuple) else value

        holes = tuple(map(hollow, args)), {name: hollow(value) for name, value in kwargs.items()}
        scalars += [stream] if stream else []
        facts = (like.written, like.can_fail, like.is_random) if like else ((), False, False)
        inputs, kinds = tuple(x.layout for x in operands), tuple(x.kind for x in scalars)
        key = op, inputs, tuple(outputs), frozen(holes), kinds, facts, self.site
        if (call := _calls.find(key)) is None:
            call = Call(op, inputs, tuple(outputs), holes[0], holes[1], kinds, *facts, self.site)
            _calls.add(key, call)
        return call, operands, scalars

    def finish(
        self, outputs: Sequence[Result], donated: Sequence[Result]
    ) -> tuple[Graph, list[Node | None]]:
        """With the node at each slot. What only sizes decide comes first, so that layers repeat."""
        nodes: list[Node | None] = []
        for node in sorted(self._nodes, key=lambda node: not node.needs_only_sizes):
            nodes += [node, *[None] * (len(node.call.outputs) - 1)]
        slot_of = {node: slot for slot, node in enumerate(nodes)}

        def slots(results: Sequence[Result]) -> tuple[int, ...]:
            return tuple(slot_of[result.node] + result.number for result in results)

        calls = tuple(node.call if node else NEXT_OUTPUT[0] for node in nodes)
        operands = tuple(slots(node.operands) if node else () for node in nodes)
        return Graph(calls, operands, slots(outputs), slots(donated)), nodes
