"""Which graphs have earned a program. It counts and never reads a clock, so a run repeats."""

import collections
import marshal
import warnings
from collections.abc import Sequence

from torch_weft.compiler.ir import Constants
from torch_weft.graph.nodes import Graph
from torch_weft.runtime import events
from torch_weft.runtime.backend import backend
from torch_weft.runtime.changes import Position, describe_scalar_change
from torch_weft.runtime.program import Program
from torch_weft.types import Scalar

Scalars = Sequence[tuple[Scalar, ...]]

# The promotion rule, as docs/architecture.md states it.
_MIN_RUNS = 3
_PROMOTION_WEIGHT = 512
_BYTES_PER_WEIGHT = 64 << 10
_COMPILES_PER_DOUBLING = 4
_COMPILES_BEFORE_WARNING = 16


class RecompileWarning(UserWarning):
    """One line of the program keeps compiling."""


def _bits(value: object) -> bytes:
    """Unlike ==, this tells 0.0 from -0.0 and finds NaN equal to itself."""
    return marshal.dumps(value, 2)  # type: ignore[arg-type]


class History:
    """What is known of one graph: how often it ran, which scalars changed, and its program."""

    def __init__(self, graph: Graph, scalars: Scalars) -> None:
        self.graph = graph
        self.runs = 0
        self.weight = sum(1 + graph.calls[s].nbytes // _BYTES_PER_WEIGHT for s in graph.needed())
        self.program: Program | None = None
        self.failed_to_compile = False
        self.change: str | None = None  # what made the last program stale
        self._first_scalars = scalars
        self._varying = {(s, len(scalars[s]) - 1) for s, c in enumerate(graph.calls) if c.is_random}
        self._list_fixed()

    def vary(self, positions: set[Position]) -> None:
        """Make these scalars inputs from now on."""
        if not positions <= self._varying:
            self._varying |= positions
            self._list_fixed()
            self.program = None

    def _list_fixed(self) -> None:
        self._fixed = [
            (slot, index)
            for slot, numbers in enumerate(self._first_scalars)
            for index in range(len(numbers))
            if (slot, index) not in self._varying
        ]
        self._fixed_bits = _bits([self._first_scalars[slot][index] for slot, index in self._fixed])

    def observe(self, scalars: Scalars) -> None:
        self.runs += 1
        if _bits([scalars[slot][index] for slot, index in self._fixed]) == self._fixed_bits:
            return
        first = self._first_scalars
        changed = [(s, i) for s, i in self._fixed if _bits(scalars[s][i]) != _bits(first[s][i])]
        if self.program is not None:
            self.change = describe_scalar_change(self.graph, changed, first, scalars)
        self.vary(set(changed))

    def constants(self) -> Constants:
        kinds = [call.scalar_types for call in self.graph.calls]
        return [
            [kinds[slot][i] if (slot, i) in self._varying else x for i, x in enumerate(numbers)]
            for slot, numbers in enumerate(self._first_scalars)
        ]


class Policy:
    def __init__(self) -> None:
        self._programs_at: collections.Counter[str] = collections.Counter()

    def is_hot(self, history: History) -> bool:
        if history.program is not None or history.change is not None:
            return True
        if backend().mesh:  # XLA can only choose shardings well for a whole graph
            return True
        # A line that keeps compiling has shapes that keep changing: ask more of its next graph.
        demand = 1 << self._programs_at[events.user_site()] // _COMPILES_PER_DOUBLING
        runs = history.runs // demand
        return runs >= _MIN_RUNS and runs * history.weight >= _PROMOTION_WEIGHT

    def count_program(self, change: str, was_compiled: bool) -> None:
        site = events.user_site()
        self._programs_at[site] += 1  # disk hits too, so that a warm cache changes no result
        if was_compiled and self._programs_at[site] == _COMPILES_BEFORE_WARNING:
            warnings.warn(
                f"weft has compiled {_COMPILES_BEFORE_WARNING} programs at {site}, the last one "
                f"because {change}. torch_weft.explain() lists them all.",
                RecompileWarning,
                stacklevel=2,
            )

    def clear(self) -> None:
        self._programs_at.clear()


policy = Policy()
