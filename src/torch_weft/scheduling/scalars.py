"""A graph's scalars are constants of its program until they are seen to change."""

import marshal

from torch_weft.compiler.ir import Constants
from torch_weft.graph.nodes import Builtin, Graph
from torch_weft.graph.subgraph import Scalars

Position = tuple[int, int]  # of a scalar: its node's slot, and its index there


def bits_of(value: object) -> bytes:
    """Unlike ==, this tells 0.0 from -0.0 and finds NaN equal to itself."""
    return marshal.dumps(value, 2)  # type: ignore[arg-type]


class ScalarHistory:
    def __init__(self, graph: Graph, first: Scalars) -> None:
        self._graph, self._first = graph, first
        self._fixed = [(s, i) for s, numbers in enumerate(first) for i in range(len(numbers))]
        self.vary({(s, len(first[s]) - 1) for s, call in enumerate(graph.calls) if call.is_random})

    def vary(self, positions: set[Position]) -> bool:
        """Make these scalars inputs from now on. False if they all were."""
        count, self._fixed = len(self._fixed), [p for p in self._fixed if p not in positions]
        self._fixed_bits = self._bits_of_fixed(self._first)
        return len(self._fixed) < count

    def inputs(self) -> set[Position]:
        every = {(s, i) for s, numbers in enumerate(self._first) for i in range(len(numbers))}
        return every.difference(self._fixed)

    def _bits_of_fixed(self, scalars: Scalars) -> bytes:
        return bits_of([scalars[slot][index] for slot, index in self._fixed])

    def changed_in(self, scalars: Scalars) -> set[Position]:
        if self._bits_of_fixed(scalars) == self._fixed_bits:
            return set()
        first = self._first
        return {(s, i) for s, i in self._fixed if bits_of(scalars[s][i]) != bits_of(first[s][i])}

    def describe(self, changed: set[Position], scalars: Scalars) -> str:
        slot, index = min(changed)
        op = self._graph.calls[slot].op
        subject = "the offset of a view" if isinstance(op, Builtin) else f"a scalar of {op}"
        others = f" (and {len(changed) - 1} more)" if len(changed) > 1 else ""
        values = f"from {self._first[slot][index]} to {scalars[slot][index]}"
        return f"{subject} changed {values}{others}, and is an input from now on"

    def constants(self) -> Constants:
        """With its type in place of each scalar that is an input."""
        fixed, calls = set(self._fixed), self._graph.calls
        return [
            [x if (slot, i) in fixed else calls[slot].scalar_types[i] for i, x in enumerate(row)]
            for slot, row in enumerate(self._first)
        ]
