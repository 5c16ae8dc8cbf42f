"""The owner of every compiled program: of graphs and of single nodes, in memory and on disk."""

import collections
import contextlib
import functools
import logging
import math
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torch_weft.compiler import pipeline
from torch_weft.compiler.arguments import Launcher, Placement, ScalarInputs
from torch_weft.compiler.emit import CheckSite
from torch_weft.compiler.ir import Constants
from torch_weft.compiler.target import Target
from torch_weft.graph.nodes import Call, Graph, single_node_graph
from torch_weft.graph.printer import format_graph
from torch_weft.internals.cache_names import clear_traces
from torch_weft.platforms.host_memory import release_freed_memory
from torch_weft.runtime import disk_cache, events
from torch_weft.runtime.backend import backend, current_target
from torch_weft.runtime.background import Reply, background
from torch_weft.runtime.changes import Position, describe_change
from torch_weft.runtime.inspection import Inspector
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.loading import Loader
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.placement import place
from torch_weft.runtime.policy import History, Order, Scalars, policy
from torch_weft.runtime.profiling import span
from torch_weft.runtime.program import Program
from torch_weft.runtime.sharding import PartitionedExecutable, Shardings

_MAX_CANDIDATES = 256
_MAX_NODE_PROGRAMS = 1024
_MAX_TRACED_NODES = 256
_LARGE_GRAPH_NODES = 100
_SLOW_COMPILE_SECONDS = 3.0


@dataclass
class _Awaited:
    graph: Graph
    constants: Constants
    target: Target
    site: str
    loader: Loader | None = None


class ProgramStore:
    """Graphs with a program and graphs without are evicted apart, least recently used first."""

    def __init__(self) -> None:
        Table = collections.OrderedDict[tuple[Graph, Target], History]
        self._compiled = Table()
        self._candidates = Table()
        self._of_nodes = functools.lru_cache(_MAX_NODE_PROGRAMS)(self._node_program)
        self._traced_nodes = 0
        self._awaited = weakref.WeakKeyDictionary[Order, _Awaited]()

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
        if not policy.is_for_background(history):
            order.program, was_compiled = self._make(graph, history.constants(), target)
        elif not history.is_waiting and (stored := self._stored(history, target)):
            order.program, was_compiled = stored, False
        elif is_urgent or history.change or policy.has_paid(history):
            order.job = background.submit(graph, history.constants(), target.default_dtype)
            self._awaited[order] = _Awaited(graph, history.constants(), target, events.user_site())
            _announce(len(graph.calls), history.cost)
        else:
            history.is_waiting = True
            return None
        if order.program:
            _refuse_if_too_large(order.program)
        self._keep(history, order, was_compiled)
        return order

    def _keep(self, history: History, order: Order, was_compiled: bool) -> None:
        with uninterrupted():
            others = [other.graph for other in self._compiled.values()]
        change = history.change or describe_change(history.graph, others)
        if was_compiled:
            events.note("compile", change + " (in the background)" * (order.job is not None))
        policy.count_program(change, was_compiled)
        history.order, history.change, history.is_waiting = order, None, False
        key = (history.graph, current_target())
        with uninterrupted():
            self._candidates.pop(key, None)
            self._compiled[key] = history
            while len(self._compiled) > options.max_programs:
                self._compiled.popitem(last=False)

    def order_with(self, graph: Graph, scalars: Scalars, inputs: set[Position]) -> Order:
        """Of a program that has these scalars as constants, but for those at `inputs`."""
        history = self.observe(graph, scalars)
        history.vary(inputs)
        if history.order is not None:
            counters.cache_hits += 1
        elif options.mode == "auto" and history.cost == math.inf:
            return Order(history.timing)
        order = history.order or self.order(history, is_urgent=True)
        assert order is not None
        return order

    def order_all_waiting(self) -> None:
        with uninterrupted():
            known = [*self._candidates.items(), *self._compiled.items()]
        for (_, target), history in known:
            if history.is_waiting and target is current_target():
                self.order(history, is_urgent=True)

    def collect(self) -> bool:
        """Take in what the background has finished. True if nothing is left there."""
        background.poll()
        for order, awaited in list(self._awaited.items()):
            if order.job is not None and (reply := order.job.reply) is not None:
                self._receive(order, awaited, reply)
        return not self._awaited

    def _receive(self, order: Order, awaited: _Awaited, reply: Reply) -> None:
        graph, constants, loader = awaited.graph, awaited.constants, awaited.loader
        if loader is None and not reply.failure:
            release_freed_memory()
            with uninterrupted():
                awaited.loader = Loader(lambda: _received(graph, constants, reply.payload))
                awaited.loader.start()
            return
        if loader is not None and loader.is_alive():
            return
        with uninterrupted():
            order.program, order.job = loader.program if loader else None, None
            del self._awaited[order]
        if failure := loader.failure if loader else reply.failure:
            reason = f"it failed, so the graph stays interpreted: {failure}"
            events.note("compile", reason, awaited.site)
            warn_of_failure(failure)
        else:
            counters.compiles += 1
            counters.compile_seconds += reply.seconds
            description = _description(graph, constants, awaited.target, place(graph))
            disk_cache.store(description, reply.payload)

    def _stored(self, history: History, target: Target) -> Program | None:
        graph, constants, placement = history.graph, history.constants(), place(history.graph)
        compiled = _load(_description(graph, constants, target, placement), placement)
        return compiled and _program_of(graph, constants, compiled)

    def program_of_node(self, call: Call) -> Program:
        """Every scalar is an input, so that one program serves every node with this call."""
        return self._of_nodes(call, current_target())

    def one_off(self, graph: Graph, constants: Constants) -> Program:
        """A program that is not kept in memory."""
        return self._make(graph, constants, current_target())[0]

    def clear(self) -> None:
        """Forget every graph. The programs of single nodes have no history, and stay."""
        self._compiled.clear()
        self._candidates.clear()
        background.poll()
        policy.clear()

    def _node_program(self, call: Call, target: Target) -> Program:
        graph = single_node_graph(call)
        return self._make(graph, [other.scalar_types for other in graph.calls], target)[0]

    def _make(self, graph: Graph, constants: Constants, target: Target) -> tuple[Program, bool]:
        """The program, and whether it had to be compiled."""
        checks: list[CheckSite] = []

        def build(shardings: Shardings | None) -> tuple[Launcher, bool]:
            placement = place(graph, shardings)
            description = _description(graph, constants, target, placement, shardings)
            stored = _load(description, placement)
            compiled = stored or self._compile(graph, constants, target, placement)
            if not stored:
                disk_cache.store(description, compiled)
            checks[:] = compiled.checks
            return placement.launcher(compiled.executable), not stored

        def build_variant(shardings: Shardings, is_first: bool) -> Launcher:
            launcher, was_compiled = build(shardings)
            if was_compiled and not is_first:
                events.note("compile", "the same graph runs on inputs that are sharded differently")
            return launcher

        launcher: Launcher
        if backend().mesh:
            launcher, is_new = PartitionedExecutable(len(graph.input_slots()), build_variant), True
        else:
            with span("weft::compile"):
                launcher, is_new = build(None)
        return Program(graph, ScalarInputs.among(constants), launcher, checks), is_new

    def _compile(
        self, graph: Graph, constants: Constants, target: Target, placement: Placement
    ) -> pipeline.Compiled:
        start, size = time.perf_counter(), len(graph.calls)
        if size > _LARGE_GRAPH_NODES:
            release_freed_memory()
        inspector, compiled = Inspector(), None
        try:
            with _announced_if_slow(size):
                compiled = pipeline.compile(graph, constants, target, placement, inspector)
        finally:
            inspector.dump(compiled.executable if compiled else None)
        # JAX keeps the trace of each of its own functions, for every shape, without limit.
        self._traced_nodes += size
        if self._traced_nodes > _MAX_TRACED_NODES:
            clear_traces()
            self._traced_nodes = 0
        if size > _LARGE_GRAPH_NODES:
            release_freed_memory()
        counters.compiles += 1
        counters.compile_seconds += time.perf_counter() - start
        return compiled


def _description(
    graph: Graph,
    constants: Constants,
    target: Target,
    placement: Placement,
    shardings: Shardings | None = None,
) -> str:
    return f"{format_graph(graph, constants)}\n{(target, placement.devices, shardings)}"


def _load(description: str, placement: Placement) -> pipeline.Compiled | None:
    stored = None if options.dump else disk_cache.load(description, placement.devices)
    counters.disk_hits += stored is not None
    return stored


def _program_of(graph: Graph, constants: Constants, compiled: pipeline.Compiled) -> Program:
    return Program(graph, ScalarInputs.among(constants), *compiled)


def _received(graph: Graph, constants: Constants, payload: bytes) -> Program:
    program = _program_of(graph, constants, disk_cache.deserialized(payload, place(graph).devices))
    _refuse_if_too_large(program)
    return program


def warn_of_failure(cause: object) -> None:
    warnings.warn(f"weft could not compile a graph, and will interpret it: {cause}", stacklevel=2)


def _refuse_if_too_large(program: Program) -> None:
    """A launch that fails for want of memory may already have consumed its donated inputs."""
    needed = program.launch_bytes
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = (backend().device.memory_stats() or {}).get("bytes_limit", host_bytes)
    if needed > limit:
        raise torch.OutOfMemoryError(f"the program needs {needed} bytes; the device has {limit}")


def _log(message: str) -> None:
    """A terminal shows it; a program's log does if it asks for it."""
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    logging.getLogger("torch_weft").log(logging.WARNING if is_watched else logging.INFO, message)


def _announce(node_count: int, seconds: float) -> None:
    if seconds >= _SLOW_COMPILE_SECONDS:
        _log(f"weft: compiling a graph of {node_count} nodes in the background")


@contextlib.contextmanager
def _announced_if_slow(node_count: int) -> Iterator[None]:
    message = f"weft: compiling a graph of {node_count} nodes; later runs reuse the program"
    timer = threading.Timer(_SLOW_COMPILE_SECONDS, _log, [message])
    if node_count > _LARGE_GRAPH_NODES:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


programs = ProgramStore()
