"""Which graphs have earned a program. Only with `may_use_clock` can two runs decide otherwise."""

import collections
import functools
import math
import warnings
from dataclasses import dataclass, field

import torch

from torch_weft.compiler.ir import Constants
from torch_weft.graph.nodes import Graph
from torch_weft.graph.splitting import Piece, split_at_repeats
from torch_weft.runtime import costs, events
from torch_weft.runtime.backend import backend, uses_torch_kernels
from torch_weft.runtime.background import Job, can_send
from torch_weft.runtime.changes import Position, bits_of, describe_scalar_change
from torch_weft.runtime.options import options
from torch_weft.runtime.pieces import Part, Scalars, parts_of
from torch_weft.runtime.program import Program
from torch_weft.runtime.ranks import members_of

# The promotion rule, as docs/architecture.md states it.
_MIN_RUNS = 3
_PROMOTION_WEIGHT = 512
_BYTES_PER_WEIGHT = 64 << 10
_COMPILES_PER_DOUBLING = 4
_COMPILES_BEFORE_WARNING = 16
_LONGEST_STALL = 1.0  # estimated seconds; a shorter compile is over before another process starts
_LONGEST_SHARED_STALL = 0.25  # the estimate leaves out what each program costs to begin
# A program is dropped if each of its first launches takes this much longer than the interpreter.
_SLOWER, _TRIAL_LAUNCHES, _SHORTEST_TRIED = 1.25, 8, 0.01
_LEAST_SAVING = 3  # times less to compile, for which a graph is taken apart
_LONGEST_REPLACEMENT = 60.0  # estimated seconds; a longer compile takes gigabytes too


class RecompileWarning(UserWarning):
    """One line of the program keeps compiling."""


def may_use_clock() -> bool:
    """Not among ranks: replicas stay equal only if all change over at the same step."""
    running = backend()
    is_wanted = options.background_compiles and options.mode == "auto"
    is_able = running.platform.compiles_in_background and uses_torch_kernels()
    return is_wanted and is_able and not running.placement


@dataclass
class Timing:
    """Of a graph in the interpreter."""

    total: float = 0.0
    fastest: float = math.inf

    @property
    def processor_seconds(self) -> float:
        return self.total * torch.get_num_threads()

    def add(self, seconds: float) -> None:
        self.total, self.fastest = self.total + seconds, min(self.fastest, seconds)


@dataclass(eq=False)
class Assembly:
    """The programs for a graph's pieces."""

    pieces: list[Piece]
    unordered: list[Part]
    orders: dict[Graph, "Order"] = field(default_factory=dict)
    host_seconds: float = 0.0  # spent on launching them, which one program would spare

    @property
    def is_complete(self) -> bool:
        return not self.unordered and all(order.program for order in self.orders.values())


@dataclass(eq=False)
class Order:
    """A program that is wanted. While there is none, pieces or the interpreter stand in."""

    timing: Timing
    program: Program | None = None
    job: Job | None = None
    assembly: Assembly | None = None
    trials_left: int = _TRIAL_LAUNCHES

    @property
    def is_on_trial(self) -> bool:
        is_known = self.trials_left and _SHORTEST_TRIED < self.timing.fastest < math.inf
        return bool(is_known) and may_use_clock()

    def take(self, program: Program | None) -> None:
        """What its job came to."""
        self.program, self.job = program, None
        if program is not None:
            self.assembly, self.trials_left = None, _TRIAL_LAUNCHES

    def judge(self, seconds: float) -> None:
        """One launch that keeps up ends the trial."""
        if seconds < _SLOWER * self.timing.fastest:
            self.trials_left = 0
            return
        self.trials_left -= 1
        if not self.trials_left:
            self.program = self.assembly = None
            events.note("compile", "its program is dropped, since the interpreter is faster")


def _cost_of(pieces: list[Piece]) -> float:
    return sum(map(costs.compile_seconds, {piece.graph for piece in pieces}))


class History:
    """What is known of one graph: how often it ran, which scalars changed, and its program."""

    def __init__(self, graph: Graph, scalars: Scalars) -> None:
        self.graph = graph
        self.runs = 0
        self.weight = sum(1 + graph.calls[s].nbytes // _BYTES_PER_WEIGHT for s in graph.needed())
        self.timing = Timing()
        self.order: Order | None = None
        self.is_waiting = False  # it is hot, but has yet to pay for a compile or to get its turn
        self.is_piece = self.failed_to_compile = False
        self.stalled_by_last_run = math.inf  # `Policy.stalled`, at its last run with no program
        self.change: str | None = None  # what made the last program stale
        self._first_scalars = scalars
        self._varying = {(s, len(scalars[s]) - 1) for s, c in enumerate(graph.calls) if c.is_random}
        self._list_fixed()

    @functools.cached_property
    def cost(self) -> float:
        return costs.compile_seconds(self.graph)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """Empty unless they spare most of the compile."""
        pieces = split_at_repeats(self.graph)
        return pieces if _cost_of(pieces) * _LEAST_SAVING <= self.cost < math.inf else []

    @functools.cached_property
    def first_cost(self) -> float:
        """Of what is compiled first: its pieces, or all of it."""
        return _cost_of(self.pieces) or self.cost

    def assembly(self, pieces: list[Piece]) -> Assembly:
        return Assembly(pieces, parts_of(pieces, self._first_scalars, self._varying))

    def vary(self, positions: set[Position]) -> None:
        """Make these scalars inputs from now on."""
        if not positions <= self._varying:
            self._varying |= positions
            self._list_fixed()
            self.order, self.is_waiting = None, False

    def _list_fixed(self) -> None:
        self._fixed = [
            (slot, index)
            for slot, numbers in enumerate(self._first_scalars)
            for index in range(len(numbers))
            if (slot, index) not in self._varying
        ]
        self._fixed_bits = self._bits_of_fixed(self._first_scalars)

    def _bits_of_fixed(self, scalars: Scalars) -> bytes:
        return bits_of([scalars[slot][index] for slot, index in self._fixed])

    def observe(self, scalars: Scalars) -> None:
        self.runs += 1
        if self._bits_of_fixed(scalars) == self._fixed_bits:
            return
        first = self._first_scalars
        changed = [(s, i) for s, i in self._fixed if bits_of(scalars[s][i]) != bits_of(first[s][i])]
        if self.order is not None:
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
        self.stalled = 0.0  # the estimated seconds of all compiles in the foreground

    def is_hot(self, history: History) -> bool:
        if history.is_waiting or history.change is not None:
            return True
        if backend().mesh:  # XLA can only choose shardings well for a whole graph
            return True
        if history.runs >= _MIN_RUNS and history.cost == math.inf:
            return False
        # A line that keeps compiling has shapes that keep changing: ask more of its next graph.
        demand = 1 << self._programs_at[events.user_site()] // _COMPILES_PER_DOUBLING
        runs = history.runs // demand
        return runs >= _MIN_RUNS and runs * history.weight >= _PROMOTION_WEIGHT

    def has_collectives_apart(self, history: History) -> bool:
        """Where they only pair between equal programs, each stays a program of its own."""
        if history.is_piece or backend().platform.pairs_collectives_by_order:
            return False
        return any(map(members_of, history.graph.calls))

    def is_for_background(self, history: History) -> bool:
        return history.cost > _LONGEST_STALL and may_use_clock() and can_send(history.graph)

    def is_out_of_turn(self, history: History) -> bool:
        """A step of several graphs spreads their short compiles over several steps."""
        since = self.stalled - history.stalled_by_last_run
        return since > 0 and since + history.cost > _LONGEST_SHARED_STALL and may_use_clock()

    def has_paid(self, history: History) -> bool:
        """Whether the graph has had as much of the processor as its compile would take."""
        return history.timing.processor_seconds >= history.first_cost

    def is_whole_due(self, order: Order, cost: float, is_urgent: bool = False) -> bool:
        """For a graph that was taken apart."""
        if order.assembly is None:  # its pieces came to nothing
            return is_urgent or order.timing.processor_seconds >= cost
        return cost <= _LONGEST_REPLACEMENT and (is_urgent or order.assembly.host_seconds >= cost)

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
