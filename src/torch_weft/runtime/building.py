"""Makes a graph's program: from the disk cache, from the compiler, or from another process."""

import contextlib
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator

import torch

from torch_weft.compiler import pipeline
from torch_weft.compiler.arguments import Launcher, Placement, ScalarInputs
from torch_weft.compiler.emit import CheckSite
from torch_weft.compiler.ir import Constants
from torch_weft.compiler.target import Target
from torch_weft.graph.nodes import Graph
from torch_weft.graph.printer import format_graph
from torch_weft.internals.cache_names import clear_traces
from torch_weft.platforms.host_memory import release_freed_memory
from torch_weft.runtime import disk_cache, events
from torch_weft.runtime.backend import backend
from torch_weft.runtime.inspection import Inspector
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.placement import place
from torch_weft.runtime.profiling import span
from torch_weft.runtime.program import Program
from torch_weft.runtime.sharding import PartitionedExecutable, Shardings

_MAX_TRACED_NODES = 256
_LARGE_GRAPH_NODES = 100
_SLOW_COMPILE_SECONDS = 3.0
_traced_nodes = 0


def make(graph: Graph, constants: Constants, target: Target) -> tuple[Program, bool]:
    """The program, and whether it had to be compiled."""
    checks: list[CheckSite] = []

    def build(shardings: Shardings | None) -> tuple[Launcher, bool]:
        placement = place(graph, shardings)
        description = _description(graph, constants, target, placement, shardings)
        found = _load(description, placement)
        compiled = found or _compile(graph, constants, target, placement)
        if not found:
            disk_cache.store(description, compiled)
        checks[:] = compiled.checks
        return placement.launcher(compiled.executable), not found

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
    return Program(graph, ScalarInputs.among(graph, constants, target), launcher, checks), is_new


def _compile(
    graph: Graph, constants: Constants, target: Target, placement: Placement
) -> pipeline.Compiled:
    global _traced_nodes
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
    _traced_nodes += size
    if _traced_nodes > _MAX_TRACED_NODES:
        clear_traces()
        _traced_nodes = 0
    if size > _LARGE_GRAPH_NODES:
        release_freed_memory()
    counters.compiles += 1
    counters.compile_seconds += time.perf_counter() - start
    return compiled


def stored(graph: Graph, constants: Constants, target: Target) -> Program | None:
    placement = place(graph)
    compiled = _load(_description(graph, constants, target, placement), placement)
    return compiled and _program_of(graph, constants, target, compiled)


def store(graph: Graph, constants: Constants, target: Target, payload: bytes) -> None:
    disk_cache.store(_description(graph, constants, target, place(graph)), payload)


def _description(
    graph: Graph,
    constants: Constants,
    target: Target,
    placement: Placement,
    shardings: Shardings | None = None,
) -> str:
    return f"{format_graph(graph, constants)}\n{(target, placement.devices, shardings)}"


def _load(description: str, placement: Placement) -> pipeline.Compiled | None:
    found = None if options.dump else disk_cache.load(description, placement.devices)
    counters.disk_hits += found is not None
    return found


def _program_of(
    graph: Graph, constants: Constants, target: Target, compiled: pipeline.Compiled
) -> Program:
    return Program(graph, ScalarInputs.among(graph, constants, target), *compiled)


def received(graph: Graph, constants: Constants, target: Target, payload: bytes) -> Program:
    compiled = disk_cache.deserialized(payload, place(graph).devices)
    program = _program_of(graph, constants, target, compiled)
    refuse_if_too_large(program)
    return program


def warn_of_failure(cause: object) -> None:
    warnings.warn(f"weft could not compile a graph, and will interpret it: {cause}", stacklevel=2)


def refuse_if_too_large(program: Program) -> None:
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


def announce(node_count: int, seconds: float) -> None:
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
