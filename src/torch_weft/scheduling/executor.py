"""Runs a segment of the tape: as its graph's programs if there are any, else node by node."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence

import torch

from torch_weft.diagnostics import events
from torch_weft.diagnostics.metrics import counters
from torch_weft.graph.checker import check_graph
from torch_weft.graph.layout import Layout
from torch_weft.graph.tape import Segment
from torch_weft.internals.lazy_jax import jax
from torch_weft.internals.torch_names import plain_functions, plain_kernels
from torch_weft.runtime import backend, faults, launches, verification
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.interpreter import interpret
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.options import options
from torch_weft.runtime.program import Program, Verdict
from torch_weft.runtime.threads import this_thread
from torch_weft.scheduling.builds import Build
from torch_weft.scheduling.records import Demand, GraphRecord
from torch_weft.scheduling.scheduler import scheduler

# Takes a segment's outputs, exactly once. An interrupt before it leaves the segment as it was.
Commit = Callable[[Segment, Sequence[Buffer]], None]
# A replay's program is dropped if each of its first launches is slower than the interpreter.
_SLOWER, _TRIAL_LAUNCHES, _SHORTEST_TRIED = 1.25, 8, 0.01


def run(segment: Segment, commit: Commit) -> GraphRecord:
    if options.check_graphs:
        check_graph(segment.graph)
    record = scheduler.record_of(segment.graph, segment.scalars)
    counters.cache_hits += record.is_ready
    scheduler.count_run(record)
    _run(segment, record, [cell.layout for cell in segment.targets], commit)
    return record


def replay(
    segment: Segment, record: GraphRecord, layouts: Sequence[Layout], commit: Commit
) -> None:
    """`record` is what `scheduler.ask_for` gave for the segment, whose outputs have `layouts`."""
    scheduler.count_run(record, Demand.ANY_PROGRAM)
    if not (_SHORTEST_TRIED < record.fastest < math.inf and record.is_ready):
        _run(segment, record, layouts, commit)
        return
    launches.settle()
    start = time.perf_counter()
    _run(segment, record, layouts, commit)
    launches.settle()
    record.lost_trials += 1
    if time.perf_counter() - start < _SLOWER * record.fastest or not scheduler.uses_clock:
        record.fastest = math.inf
    elif record.lost_trials == _TRIAL_LAUNCHES:
        scheduler.give_up(record)
        events.note("compile", "its program is dropped, since the interpreter is faster")


def run_by_node(segment: Segment, commit: Commit) -> None:
    """For work that is not to count towards a program."""
    with plain_kernels(), plain_functions():
        commit(segment, interpret(segment, _uses_torch_kernels()))


def _uses_torch_kernels() -> bool:
    return options.mode != "compiled" and backend.uses_torch_kernels()


def _run(segment: Segment, record: GraphRecord, layouts: Sequence[Layout], commit: Commit) -> None:
    with plain_kernels(), plain_functions():
        if not record.is_ready:
            _interpret_timed(segment, record, commit)
            return
        record.seconds += record.seconds / max(record.runs - 1, 1)
        with jax.enable_x64(True):
            if record.build.pieces:
                _launch_pieces(segment, record.build, layouts, commit)
            else:
                [program] = record.build.programs.values()
                _launch(segment, program, layouts, commit)
    scheduler.reports.warn_of_failures()


def _interpret_timed(segment: Segment, record: GraphRecord, commit: Commit) -> None:
    if backend.uses_torch_kernels():
        launches.settle()  # the interpreter would wait for them, and that is not this graph's time
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        hold_signals = functools.partial(stack.enter_context, uninterrupted())
        outputs = interpret(segment, _uses_torch_kernels(), before_overwriting=hold_signals)
        commit(segment, outputs)
    seconds = time.perf_counter() - start
    record.seconds, record.fastest = record.seconds + seconds, min(record.fastest, seconds)
    # A fault in the values says more than that their graph did not compile.
    scheduler.reports.warn_of_failures(is_wanted=not any(buffer.fault for buffer in outputs))


def _launch_pieces(
    segment: Segment, build: Build, layouts: Sequence[Layout], commit: Commit
) -> None:
    graph = segment.graph
    values = dict(zip(graph.input_slots(), segment.inputs, strict=True))
    final = dict(zip(graph.outputs, layouts, strict=True))

    def keep(_: Segment, outputs: Sequence[Buffer]) -> None:
        values.update(zip(part.outputs, outputs, strict=True))

    with contextlib.ExitStack() as stack:
        for part, packed, spent in build.pieces:
            piece = part.segment(segment.scalars, values, segment.sites)
            for slot in spent:
                del values[slot]
            if part.graph.donated:  # from here on, the segment could not start again
                stack.enter_context(uninterrupted())
            own_layouts = list(map(final.get, part.outputs, packed))
            _launch(piece, build.programs[part.graph], own_layouts, keep)
        commit(segment, list(map(values.__getitem__, graph.outputs)))


def _launch(segment: Segment, program: Program, layouts: Sequence[Layout], commit: Commit) -> None:
    if program.verdict is Verdict.WRONG:
        commit(segment, interpret(segment, backend.uses_torch_kernels()))
    elif options.verify and verification.is_due(program):
        commit(segment, verification.first_run(segment, program))
    else:
        _start(segment, program, layouts, commit)


def _start(segment: Segment, program: Program, layouts: Sequence[Layout], commit: Commit) -> None:
    launches.make_room(program)
    with uninterrupted():  # the launch consumes the donated inputs
        try:
            outputs = launches.launch(
                program, segment.inputs, segment.scalars, layouts, segment.sites
            )
        except Exception as error:
            fault = faults.program_fault(error, segment.sites.values(), this_thread.issuer)
            if fault.kind is torch.OutOfMemoryError:
                outputs = _salvage(segment, fault)
            else:
                outputs = [Buffer(layout, fault=fault) for layout in layouts]
        counters.executions += 1
        commit(segment, outputs)


def _salvage(segment: Segment, fault: faults.Fault) -> list[Buffer]:
    """What can still be computed, node by node, after a launch that found no memory."""
    fault.was_raised = True  # the program gets an error only if a node finds no memory either
    for buffer in segment.inputs:
        if buffer.array is not None and buffer.array.is_deleted():
            buffer.array, buffer.fault = None, fault
    return interpret(segment, backend.uses_torch_kernels())
