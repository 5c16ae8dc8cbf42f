"""Runs a segment of the tape: node by node, or as one program. The session decides when to cut."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

import jax
import torch

from torch_weft.graph.checker import check_graph
from torch_weft.graph.layout import Layout
from torch_weft.graph.tape import Segment
from torch_weft.internals.torch_names import plain_functions, plain_kernels
from torch_weft.runtime import backend, events, faults, launches, verification
from torch_weft.runtime.background import background
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.building import warn_of_failure
from torch_weft.runtime.interpreter import interpret
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.pieces import run_in_turn
from torch_weft.runtime.policy import Assembly, History, Order, Timing, policy
from torch_weft.runtime.program import Program, Verdict
from torch_weft.runtime.programs import programs
from torch_weft.runtime.threads import this_thread

# Takes a segment's outputs, exactly once. An interrupt before it leaves the segment as it was.
Commit = Callable[[Segment, Sequence[Buffer]], None]


def run(segment: Segment, commit: Commit) -> None:
    """At the speed that the segment's graph has earned."""
    if options.check_graphs:
        check_graph(segment.graph)
    with plain_kernels(), plain_functions(), jax.enable_x64(True):
        history = programs.observe(segment.graph, segment.scalars)
        order = history.order
        if order is not None:
            counters.cache_hits += order.program is not None
        elif _is_due(history):
            try:
                order = programs.order(history)
            except Warning:
                raise
            except Exception as error:
                _run_around_failure(segment, history, error, commit)
                return
        if order is None:
            history.stalled_by_last_run = policy.stalled
            _interpret_timed(segment, history.timing, commit)
        else:
            _run_order(segment, order, [cell.layout for cell in segment.targets], commit)


def run_by_node(segment: Segment, commit: Commit) -> None:
    """For work that is not to count towards a program."""
    with plain_kernels(), plain_functions(), jax.enable_x64(True):
        commit(segment, _interpret(segment))


def run_order(segment: Segment, order: Order, layouts: Sequence[Layout], commit: Commit) -> None:
    """`order` is that of the segment's graph, and its outputs have `layouts`."""
    with plain_kernels(), plain_functions(), jax.enable_x64(True):
        _run_order(segment, order, layouts, commit)


def _run_order(segment: Segment, order: Order, layouts: Sequence[Layout], commit: Commit) -> None:
    if order.program is None:
        programs.advance(order)
    if order.program is not None:
        launch = functools.partial(_launch, segment, order.program, layouts, commit)
    elif order.assembly and order.assembly.is_complete:
        launch = functools.partial(_launch_pieces, segment, order.assembly, layouts, commit)
    else:
        _interpret_timed(segment, order.timing, commit)
        return
    if order.trials_left and order.is_on_trial:
        launches.settle()
        start = time.perf_counter()
        launch()
        launches.settle()
        order.judge(time.perf_counter() - start)
    else:
        launch()


def _launch_pieces(
    segment: Segment, assembly: Assembly, layouts: Sequence[Layout], commit: Commit
) -> None:
    def launch(piece: Segment, layouts: Sequence[Layout]) -> list[Buffer]:
        program, outputs = assembly.orders[piece.graph].program, list[Buffer]()
        assert program is not None
        if piece.graph.donated:  # from here on, the segment could not start again
            stack.enter_context(uninterrupted())
        _launch(piece, program, layouts, lambda _, buffers: outputs.extend(buffers))
        return outputs

    start = time.thread_time()
    with contextlib.ExitStack() as stack:
        commit(segment, run_in_turn(segment, assembly.pieces, layouts, launch))
    assembly.host_seconds += time.thread_time() - start


def _interpret_timed(segment: Segment, timing: Timing, commit: Commit) -> None:
    if backend.uses_torch_kernels():
        launches.settle()  # the interpreter would wait for them, and that is not this graph's time
    start = time.perf_counter()
    with background.leaving_a_core(), contextlib.ExitStack() as stack:
        hold_signals = functools.partial(stack.enter_context, uninterrupted())
        commit(segment, _interpret(segment, hold_signals))
    timing.add(time.perf_counter() - start)


def _is_due(history: History) -> bool:
    if history.failed_to_compile:
        return False
    return options.mode == "compiled" or (options.mode == "auto" and policy.is_hot(history))


def _interpret(
    segment: Segment, before_overwriting: Callable[[], object] | None = None
) -> list[Buffer]:
    with_torch = options.mode != "compiled" and backend.uses_torch_kernels()
    return interpret(segment, with_torch, before_overwriting=before_overwriting)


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
    for buffer in segment.inputs:
        if buffer.array is not None and buffer.array.is_deleted():
            buffer.array, buffer.fault = None, fault
    return interpret(segment, with_torch=False)


def _run_around_failure(
    segment: Segment, history: History, error: Exception, commit: Commit
) -> None:
    """Node by node, so that only what depends on the faulty node is lost."""
    history.failed_to_compile = True
    events.note("compile", f"it failed, so the graph stays interpreted: {error}")
    outputs = _interpret(segment)
    commit(segment, outputs)
    if not any(buffer.fault for buffer in outputs):
        warn_of_failure(error)
