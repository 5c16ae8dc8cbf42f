"""How a pass makes a new function from an old one, node by node."""

import dataclasses
from collections.abc import Iterator, Sequence

from torch_weft.compiler.ir import Function, Intrinsic, Node, Value
from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Call, Hole


class Rewriter:
    """Iterating yields the old nodes. The pass calls `keep` on each, or `replace`s its results.

    Every method takes old values and new ones alike, and reads the latest form of each.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._nodes: list[Node] = []
        self._latest: dict[Value, Value] = {}

    def __iter__(self) -> Iterator[Node]:
        for node in self._function.nodes:
            self._origin = node
            yield node

    def latest(self, value: Value) -> Value:
        while value in self._latest:
            value = self._latest[value]
        return value

    def keep(self, node: Node, operands: Sequence[Value] | None = None) -> None:
        current = tuple(map(self.latest, node.operands if operands is None else operands))
        is_same = current == node.operands
        self._nodes.append(node if is_same else dataclasses.replace(node, operands=current))

    def apply(
        self, op: Intrinsic, *args: object, layouts: Sequence[Layout] = ()
    ) -> tuple[Value, ...]:
        """Add a node. Its results have `layouts`, or else those of its operands."""
        operands = tuple(self.latest(arg) for arg in args if isinstance(arg, Value))
        inputs = tuple(operand.layout for operand in operands)
        holes = tuple(Hole.TENSOR if isinstance(arg, Value) else arg for arg in args)
        results = tuple(map(Value, layouts or inputs))
        call = Call(op, inputs, tuple(layouts or inputs), holes, site=self._origin.call.site)
        self._nodes.append(Node(call, operands, results, self._origin.slot))
        return results

    def replace(self, old: Value, new: Value) -> None:
        """For every reader from here on, and for the outputs."""
        self._latest[self.latest(old)] = new

    def compute(self, value: Value, op: Intrinsic, *args: object) -> None:
        """Have `value` come from `op` instead."""
        self.replace(value, *self.apply(op, *args, layouts=[value.layout]))

    def pass_through(self, op: Intrinsic, *values: Value) -> None:
        """From here on, read `values` through the identity `op`."""
        for old, new in zip(values, self.apply(op, *values), strict=True):
            self.replace(old, new)

    def finish(self) -> Function:
        """The old function itself, if nothing has changed."""
        outputs = tuple(map(self.latest, self._function.outputs))
        if (tuple(self._nodes), outputs) == (self._function.nodes, self._function.outputs):
            return self._function
        return self._function.with_nodes(self._nodes, outputs)
