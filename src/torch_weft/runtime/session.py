"""The current tape, when it is cut, and at which speed each piece runs."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence

import jax
import torch

from torch_weft.graph.checker import check_graph
from torch_weft.graph.layout import Layout
from torch_weft.graph.loops import LoopCutter
from torch_weft.graph.nodes import Call
from torch_weft.graph.tape import Cell, Segment, Tape
from torch_weft.internals.torch_names import plain_functions, plain_kernels
from torch_weft.runtime import backend, events, faults, launches
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.compiler import Program
from torch_weft.runtime.interpreter import interpret
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.profiling import new_nodes, span
from torch_weft.runtime.programs import History, programs

# Direct execution ends once this much has been written without a new signature turning up.
_DIRECT_BYTES = 256 << 20
_DIRECT_BYTES_PER_OPERATOR = 64 << 10


class Session:
    """All state here is shared between threads, under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tape = Tape(new_nodes())
        self.countdown = 0  # operators to record before the next call of `before_operator`
        self.is_direct = False  # operators run at once, and the tape stays empty
        self.in_backward = 0
        self.in_optimizer = False
        # Set while `compile` records a step: it is told of each cut that cannot be put off.
        self.on_forced_cut: Callable[[str], None] | None = None
        self._capturing_thread: int | None = None
        self._direct_bytes_left = 0
        self._loops = LoopCutter()

    @property
    def is_capturing(self) -> bool:
        return self.on_forced_cut is not None

    def begin_capture(self, on_forced_cut: Callable[[str], None]) -> None:
        """Until `end_capture`, keep all work on one tape. Needs the lock, held since a cut."""
        self.on_forced_cut, self._capturing_thread = on_forced_cut, threading.get_ident()
        self.countdown = 0

    def end_capture(self, on_forced_cut: Callable[[str], None]) -> None:
        with self.lock:
            if self.on_forced_cut == on_forced_cut:  # or another thread has begun its own since
                self.on_forced_cut = self._capturing_thread = None

    def before_operator(self) -> None:
        """Cut here if the tape repeats or is too long."""
        backend.backend()
        if self.on_forced_cut is not None:
            if self._capturing_thread != threading.get_ident():
                self.on_forced_cut("another thread used the device meanwhile")
        elif options.mode == "eager":
            if self.tape.nodes:  # a storage was resized
                self.flush_directly()
            self.is_direct = True
        elif not self.is_direct:
            in_first_backward = self.in_backward and self.tape.backward_passes == 1
            step_is_ending = bool(self.in_optimizer or in_first_backward)
            self.countdown = self._loops.operators_until_cut(self.tape, step_is_ending)
            if not self.countdown:
                self.cut("the tape repeats or is too long")

    def go_direct(self) -> bool:
        """A new signature means a new graph, which is not worth recording. True if it is run."""
        if options.mode == "compiled" or self.is_capturing or not backend.uses_torch_kernels():
            return False
        if not self.is_direct:
            self.cut("an operator met new shapes or arguments")
            self.is_direct, self.countdown = True, 1  # which direct operators leave alone
        self._direct_bytes_left = _DIRECT_BYTES
        return True

    def leave_to_vendor(self, op: object) -> bool:
        """Cut, so that ATen can run `op` between two programs. False where it may not."""
        is_allowed = options.mode == "auto" and not self.is_capturing
        if not (
            is_allowed and backend.uses_torch_kernels() and backend.backend().platform == "cpu"
        ):
            return False
        self.cut(f"ATen's kernel for {op} is faster than XLA's")
        counters.vendor_calls[str(op)] += 1
        return True

    def ran_directly(self, call: Call) -> None:
        counters.ops += 1
        counters.interpreted_ops += 1
        self._direct_bytes_left -= _DIRECT_BYTES_PER_OPERATOR + call.nbytes
        if self._direct_bytes_left <= 0:
            self.start_tape()

    def flush_directly(self) -> None:
        """In direct execution, run an operator that had to be recorded for want of a kernel."""
        segment = self.tape.segment()
        with plain_kernels(), plain_functions(), jax.enable_x64(True):
            self._commit(segment, interpret(segment, self._interprets_with_torch()))
        self.is_direct, self.countdown = True, 0
        if options.mode == "eager":
            launches.settle()
            faults.raise_unreported()

    def end_step(self, reason: str) -> None:
        """A cut that a capture may ignore."""
        with self.lock:
            if not self.is_capturing:
                self.cut(reason)

    def cut(self, reason: str) -> None:
        """Launch all pending work."""
        with self.lock:
            if self.on_forced_cut is not None:
                self.on_forced_cut(reason)
            if self.tape.nodes:
                segment = self.tape.segment()
                if segment.targets or segment.sites:
                    events.note("cut", reason)
                    with (
                        span("weft::cut"),
                        plain_kernels(),
                        plain_functions(),
                        jax.enable_x64(True),
                    ):
                        self._run(segment)
                    return
            with uninterrupted():
                self.start_tape()

    def _run(self, segment: Segment) -> None:
        if options.check_graphs:
            check_graph(segment.graph)
        history = programs.observe(segment.graph, segment.scalars)
        is_due = options.mode == "compiled" or (options.mode == "auto" and programs.is_hot(history))
        if is_due and not history.failed_to_compile:
            try:
                program = programs.program(history, segment.scalars)
            except Warning:
                raise
            except Exception as error:
                self._run_around_failure(segment, history, error)
            else:
                self.launch(segment, program, [cell.layout for cell in segment.targets])
        else:
            self._commit(segment, interpret(segment, self._interprets_with_torch()))

    def launch(self, segment: Segment, program: Program, layouts: Sequence[Layout]) -> None:
        """Start `program`, and give its outputs, which have `layouts`, to the segment's targets."""
        launches.make_room(program)
        with uninterrupted():  # the launch consumes the donated inputs
            try:
                outputs = launches.launch(
                    program, segment.inputs, segment.scalars, layouts, segment.sites
                )
            except Exception as error:
                fault = faults.fault_from(error, "a compiled program")
                if fault.kind is torch.OutOfMemoryError:
                    outputs = _salvage(segment, fault)
                else:
                    outputs = [Buffer(layout, fault=fault) for layout in layouts]
            counters.executions += 1
            self._store(segment, outputs)

    def _run_around_failure(self, segment: Segment, history: History, error: Exception) -> None:
        """Node by node, so that only what depends on the faulty node is lost."""
        history.failed_to_compile = True
        outputs = interpret(segment, self._interprets_with_torch())
        self._commit(segment, outputs)
        if not any(buffer.fault for buffer in outputs):
            message = f"weft could not compile a graph, and will interpret it: {error}"
            warnings.warn(message, stacklevel=2)

    def _interprets_with_torch(self) -> bool:
        return options.mode != "compiled" and backend.uses_torch_kernels()

    def _commit(self, segment: Segment, outputs: Sequence[Buffer]) -> None:
        with uninterrupted():
            self._store(segment, outputs)

    def _store(self, segment: Segment, outputs: Sequence[Buffer]) -> None:
        for cell, buffer in zip(segment.targets, outputs, strict=True):
            cell.layout, cell.buffer = buffer.layout, buffer
        self.start_tape()

    def start_tape(self) -> None:
        """Drop the current tape, whose results the cells must hold by now."""
        self.tape.release()
        self.tape = Tape(new_nodes())
        self.is_direct = False
        first_look = self._loops.start_tape()
        self.countdown = 0 if options.mode == "eager" or self.is_capturing else first_look

    def compute(self, cells: Sequence[Cell]) -> None:
        """Bring these cells' values into being for the host, and raise what has failed so far."""
        backend.backend()
        counters.host_reads += 1
        must_cut = self.is_direct or self.is_capturing or self.tape.sites
        if must_cut or any(cell.is_pending for cell in cells):
            self.cut("a value was read on the host")
        launches.settle_for([cell.buffer for cell in cells])
        faults.raise_unreported()

    def synchronize(self) -> None:
        backend.refuse_bad_fork()
        with self.lock:
            self.cut("synchronize() was called")
            launches.settle()
            faults.raise_unreported()

    def reset(self) -> None:
        """Finish all work, and forget the loops seen so far."""
        self.synchronize()
        self._loops = LoopCutter()
        self.start_tape()

    def _after_fork(self) -> None:
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.countdown = 0  # so that the child's first operator is refused


def _salvage(segment: Segment, fault: faults.Fault) -> list[Buffer]:
    """What can still be computed, node by node, after a launch that found no memory."""
    for buffer in segment.inputs:
        if buffer.array is not None and buffer.array.is_deleted():
            buffer.array, buffer.fault = None, fault
    return interpret(segment, with_torch=False)


session = Session()
os.register_at_fork(after_in_child=session._after_fork)
