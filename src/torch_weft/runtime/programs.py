"""The owner of every compiled program: of graphs and of single nodes, in memory and on disk."""

import collections
import functools
import math
import time
import weakref
from dataclasses import dataclass

from torch_weft.compiler.ir import Constants
from torch_weft.compiler.target import Target
from torch_weft.graph.nodes import Call, Graph, single_node_graph
from torch_weft.graph.splitting import split_around
from torch_weft.platforms.host_memory import release_freed_memory
from torch_weft.runtime import building, events
from torch_weft.runtime.backend import current_target
from torch_weft.runtime.background import Reply, background
from torch_weft.runtime.changes import Position, describe_change
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.loading import Loader
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.policy import Assembly, History, Order, Scalars, policy
from torch_weft.runtime.program import Program
from torch_weft.runtime.ranks import members_of

_MAX_CANDIDATES = 256
_MAX_NODE_PROGRAMS = 1024
_PAUSE_SECONDS = 0.1  # in one step, after which no further piece is compiled


@dataclass
class _Wanted:
    """A program that is for the background to compile."""

    graph: Graph
    constants: Constants
    target: Target
    cost: float
    site: str
    loader: Loader | None = None


class ProgramStore:
    """Graphs with a program and graphs without are evicted apart, least recently used first."""

    def __init__(self) -> None:
        Table = collections.OrderedDict[tuple[Graph, Target], History]
        self._compiled = Table()
        self._candidates = Table()
        self._of_nodes = functools.lru_cache(_MAX_NODE_PROGRAMS)(self._node_program)
        self._awaited = weakref.WeakKeyDictionary[Order, _Wanted]()
        self._put_off = weakref.WeakKeyDictionary[Order, _Wanted]()  # pieces serve meanwhile

    def observe(self, graph: Graph, scalars: Scalars) -> History:
        key = (graph, current_target())
        with uninterrupted():  # an OrderedDict swallows what a key's `__hash__` raises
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

    def order(self, history: History, is_urgent: bool = False) -> Order | None:
        """The program of a hot graph. None if its compile is to wait."""
        graph, target = history.graph, current_target()
        order, was_compiled = Order(history.timing), True
        if policy.has_collectives_apart(history):
            if pieces := split_around(graph, members_of):
                order.assembly = history.assembly(pieces)
                self._order_parts(order, order.assembly, math.inf)
        elif not policy.is_for_background(history):
            if not is_urgent and policy.is_out_of_turn(history):
                history.is_waiting = True
                return None
            order.program, was_compiled = building.make(graph, history.constants(), target)
            policy.stalled += history.cost if was_compiled and history.cost < math.inf else 0
        elif not history.is_waiting and (
            stored := building.stored(graph, history.constants(), target)
        ):
            order.program, was_compiled = stored, False
        elif is_urgent or history.change or policy.has_paid(history):
            wanted = _Wanted(graph, history.constants(), target, history.cost, events.user_site())
            if history.is_piece or not history.pieces:
                self._submit(order, wanted)
            else:
                order.assembly, self._put_off[order] = history.assembly(history.pieces), wanted
        else:
            history.is_waiting = True
            return None
        if order.program:
            building.refuse_if_too_large(order.program)
        self._keep(history, order, was_compiled)
        return order

    def _submit(self, order: Order, wanted: _Wanted) -> None:
        order.job = background.submit(wanted.graph, wanted.constants, wanted.target.default_dtype)
        self._awaited[order] = wanted
        self._put_off.pop(order, None)
        building.announce(len(wanted.graph.calls), wanted.cost)

    def _keep(self, history: History, order: Order, was_compiled: bool) -> None:
        if not history.is_piece:
            with uninterrupted():
                others = [other.graph for other in self._compiled.values() if not other.is_piece]
            change = history.change or describe_change(history.graph, others)
            if was_compiled:
                how = " (in pieces)" if order.assembly else " (in the background)" * bool(order.job)
                events.note("compile", change + how)
            policy.count_program(change, was_compiled)
        history.order, history.change, history.is_waiting = order, None, False
        key = (history.graph, current_target())
        with uninterrupted():
            self._candidates.pop(key, None)
            self._compiled[key] = history
            while len(self._compiled) > options.max_programs:
                self._compiled.popitem(last=False)

    def order_with(
        self, graph: Graph, scalars: Scalars, inputs: set[Position], is_piece: bool = False
    ) -> Order:
        """Of a program that has these scalars as constants, but for those at `inputs`."""
        history = self.observe(graph, scalars)
        history.is_piece = is_piece
        history.vary(inputs)
        if history.order is not None:
            counters.cache_hits += 1
        elif options.mode == "auto" and history.cost == math.inf:
            return Order(history.timing)
        order = history.order or self.order(history, is_urgent=True)
        assert order is not None
        return order

    def advance(self, order: Order) -> None:
        """Before each run of an order that has no program yet."""
        if order.assembly and not order.assembly.is_complete:
            self._order_parts(order, order.assembly, _PAUSE_SECONDS)
        elif (wanted := self._put_off.get(order)) and policy.is_whole_due(order, wanted.cost):
            events.note("compile", "the whole of it, in the background", wanted.site)
            self._submit(order, wanted)
        if self._awaited:
            self.collect()

    def _order_parts(self, order: Order, assembly: Assembly, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        try:
            while assembly.unordered and time.perf_counter() < deadline:
                part = assembly.unordered[-1]
                assembly.orders[part.graph] = self.order_with(*part, is_piece=True)
                assembly.unordered.pop()
        except Exception as error:
            order.assembly = None
            events.note("compile", f"a piece failed, so none is used: {error}")
        if not all(part.program or part.job for part in assembly.orders.values()):
            order.assembly = None

    def order_all_waiting(self) -> None:
        with uninterrupted():
            known = [*self._candidates.items(), *self._compiled.items()]
        for (_, target), history in known:
            if history.is_waiting and target is current_target():
                self.order(history, is_urgent=True)
        for order, wanted in list(self._put_off.items()):
            if policy.is_whole_due(order, wanted.cost, is_urgent=True):
                self._submit(order, wanted)
            elif order.assembly and wanted.target is current_target():
                self._order_parts(order, order.assembly, math.inf)

    def collect(self) -> bool:
        """Take in what the background has finished. True if nothing is left there."""
        background.poll()
        for order, awaited in list(self._awaited.items()):
            if order.job is not None and (reply := order.job.reply) is not None:
                self._receive(order, awaited, reply)
        return not self._awaited

    def _receive(self, order: Order, awaited: _Wanted, reply: Reply) -> None:
        graph, constants, loader = awaited.graph, awaited.constants, awaited.loader
        if loader is None and not reply.failure:
            release_freed_memory()
            with uninterrupted():
                parts = graph, constants, awaited.target, reply.payload
                awaited.loader = Loader(lambda: building.received(*parts))
                awaited.loader.start()
            return
        if loader is not None and loader.is_alive():
            return
        with uninterrupted():
            order.take(loader.program if loader else None)
            del self._awaited[order]
        if failure := loader.failure if loader else reply.failure:
            reason = f"it failed, so the graph stays interpreted: {failure}"
            events.note("compile", reason, awaited.site)
            building.warn_of_failure(failure)
        else:
            counters.compiles += 1
            counters.compile_seconds += reply.seconds
            building.store(graph, constants, awaited.target, reply.payload)

    def program_of_node(self, call: Call) -> Program:
        """Every scalar is an input, so that one program serves every node with this call."""
        return self._of_nodes(call, current_target())

    def one_off(self, graph: Graph, constants: Constants) -> Program:
        """A program that is not kept in memory."""
        return building.make(graph, constants, current_target())[0]

    def clear(self) -> None:
        """Forget every graph. The programs of single nodes have no history, and stay."""
        self._compiled.clear()
        self._candidates.clear()
        background.poll()
        policy.clear()

    def _node_program(self, call: Call, target: Target) -> Program:
        graph = single_node_graph(call)
        return building.make(graph, [other.scalar_types for other in graph.calls], target)[0]


programs = ProgramStore()
