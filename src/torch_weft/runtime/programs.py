"""The programs in memory, and the history that decides which graphs get one."""

import collections
import marshal
import os
import warnings
from collections.abc import Sequence

import torch

from torch_weft.compiler.rules.context import Target
from torch_weft.graph.nodes import Graph, Scalar
from torch_weft.runtime import events
from torch_weft.runtime.backend import backend
from torch_weft.runtime.changes import describe_change, describe_scalar_change
from torch_weft.runtime.compiler import Program, compile_graph, current_target
from torch_weft.runtime.lower import Position, ScalarInputs
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.profiling import span

Scalars = Sequence[tuple[Scalar, ...]]

# The promotion rule, as docs/architecture.md states it.
_MIN_RUNS = 3
_PROMOTION_WEIGHT = 512
_BYTES_PER_WEIGHT = 64 << 10
_COMPILES_PER_DOUBLING = 4
_COMPILES_BEFORE_WARNING = 16
_MAX_CANDIDATES = 256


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

    def scalar_inputs(self) -> ScalarInputs:
        return ScalarInputs.at(self.graph, self._varying)


class ProgramCache:
    """Graphs with a program and graphs without are evicted apart, least recently used first."""

    def __init__(self) -> None:
        Table = collections.OrderedDict[tuple[Graph, Target], History]
        self._compiled = Table()
        self._candidates = Table()
        self._compiles_at: collections.Counter[str] = collections.Counter()

    def observe(self, graph: Graph, scalars: Scalars) -> History:
        key = (graph, current_target())
        for table in (self._compiled, self._candidates):
            if history := table.get(key):
                table.move_to_end(key)
                break
        else:
            history = self._candidates[key] = History(graph, scalars)
            if len(self._candidates) > _MAX_CANDIDATES:
                self._candidates.popitem(last=False)
        history.observe(scalars)
        return history

    def is_hot(self, history: History) -> bool:
        if history.program is not None or history.change is not None:
            return True
        if backend().mesh:  # XLA can only choose shardings well for a whole graph
            return True
        # A line that keeps compiling has shapes that keep changing: ask more of its next graph.
        demand = 1 << self._compiles_at[events.user_site()] // _COMPILES_PER_DOUBLING
        runs = history.runs // demand
        return runs >= _MIN_RUNS and runs * history.weight >= _PROMOTION_WEIGHT

    def program(self, history: History, scalars: Scalars) -> Program:
        if history.program is not None:
            counters.cache_hits += 1
            return history.program
        with span("weft::compile"):
            program, was_compiled = compile_graph(history.graph, scalars, history.scalar_inputs())
        _refuse_if_too_large(program)
        others = [other.graph for other in self._compiled.values()]
        change = history.change or describe_change(history.graph, others)
        self._account_for(change, was_compiled)
        history.program, history.change = program, None
        key = (history.graph, current_target())
        self._candidates.pop(key, None)
        self._compiled[key] = history
        while len(self._compiled) > options.max_programs:
            self._compiled.popitem(last=False)
        return program

    def program_with(self, graph: Graph, scalars: Scalars, inputs: set[Position]) -> Program:
        """A program that has these scalars as constants, but for those at `inputs`."""
        history = self.observe(graph, scalars)
        history.vary(inputs)
        return self.program(history, scalars)

    def _account_for(self, change: str, was_compiled: bool) -> None:
        if was_compiled:
            events.note("compile", change)
        site = events.user_site()
        self._compiles_at[site] += 1  # disk hits too, so that a warm cache changes no result
        if was_compiled and self._compiles_at[site] == _COMPILES_BEFORE_WARNING:
            warnings.warn(
                f"weft has compiled {_COMPILES_BEFORE_WARNING} programs at {site}, the last one "
                f"because {change}. torch_weft.explain() lists them all.",
                RecompileWarning,
                stacklevel=2,
            )

    def clear(self) -> None:
        self._compiled.clear()
        self._candidates.clear()
        self._compiles_at.clear()


def _refuse_if_too_large(program: Program) -> None:
    """A launch that fails for want of memory may already have consumed its donated inputs."""
    needed = program.launch_bytes
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = (backend().device.memory_stats() or {}).get("bytes_limit", host_bytes)
    if needed > limit:
        raise torch.OutOfMemoryError(f"the program needs {needed} bytes; the device has {limit}")


class RecompileWarning(UserWarning):
    """One line of the program keeps compiling."""


programs = ProgramCache()
