"""The one tape: whose turn it is to record, in which mode, and when the tape is cut."""

import contextlib
import enum
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch

from torch_weft.diagnostics import events
from torch_weft.diagnostics.metrics import counters
from torch_weft.diagnostics.profiling import new_nodes, span
from torch_weft.diagnostics.timing import Activity, timed
from torch_weft.graph.layout import Layout
from torch_weft.graph.loops import LoopCutter
from torch_weft.graph.nodes import Call
from torch_weft.graph.tape import Cell, Segment, Tape
from torch_weft.internals.torch_names import without_dispatch_modes
from torch_weft.runtime import backend, faults, launches, recovery
from torch_weft.runtime.buffers import Buffer, fault_of
from torch_weft.runtime.front import front
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.options import options
from torch_weft.runtime.threads import Issuer, Site, in_optimizer_step, this_thread
from torch_weft.runtime.trail import trail
from torch_weft.scheduling import executor
from torch_weft.scheduling.records import GraphRecord
from torch_weft.scheduling.sequences import Sequences, Way
from torch_weft.types import Scalar

_MAX_UPLOADED_BYTES = 64 << 20  # that a tape keeps alive
_SMALL_UPLOAD_BYTES = 4 << 10  # too small to be worth counting towards that


class Mode(enum.Enum):
    """What becomes of the next operator."""

    RECORDING = enum.auto()  # it goes on the tape, unless ATen had better run it at once
    COMPILING = enum.auto()  # it goes on the tape, whatever it is
    CAPTURING = enum.auto()  # likewise, and the tape is not to be cut
    DIRECT = enum.auto()  # it runs at once, and the tape stays empty
    LEARNING = enum.auto()  # likewise, and Python sees it
    EAGER = enum.auto()  # likewise, and its errors are waited for


_AT_ONCE = (Mode.DIRECT, Mode.LEARNING, Mode.EAGER)
_CUT_BY_COUNT = (Mode.RECORDING, Mode.COMPILING)
_MODE_OF_OPTION = {"compiled": Mode.COMPILING, "direct": Mode.DIRECT, "eager": Mode.EAGER}
_MODE_OF_WAY = {Way.DIRECT: Mode.DIRECT, Way.LEARNING: Mode.LEARNING, Way.DEFERRED: Mode.RECORDING}

# While this is true, every operator runs by itself, always with the same kernel. A program's bits
# depend on what XLA fused and folded, so on where the tape was cut and which scalars have varied.
is_deterministic = torch.are_deterministic_algorithms_enabled

StandIn = Callable[[torch.Tensor], torch.Tensor]


class _Capture(NamedTuple):
    issuer: Issuer
    on_forced_cut: Callable[[str], None]
    will_run: bool
    on_read: Callable[[torch.Tensor], Scalar | None] | None
    stand_in: StandIn | None


class Session:
    """Shared between threads. A method that does not take `lock` needs it held.

    Only the recorders, in Python and in C++, use `tape` from outside, since a call per operator
    would show. They may while their thread has an allowance, which one thread has at a time.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tape = Tape(new_nodes())
        self.sequences = Sequences()
        self._mode = Mode.LEARNING  # until the device starts
        self._follows_sequences = self._has_host_kernels = self._is_alone = False
        self._capture: _Capture | None = None
        self._is_aside = False
        self._issuer = Issuer()  # the thread that recorded last
        self._turns = {0: self._issuer}  # who recorded, from each slot on
        self._loops = LoopCutter()

    def before_operator(self) -> bool:
        """For a thread with no allowance. True if the operator is to run at once."""
        backend.backend()
        if self._capture is not None and self._capture.issuer is not this_thread.issuer:
            self._capture.on_forced_cut("another thread used the device meanwhile")
        issuer = self._take_turn()
        if issuer.allowance <= 0 and self._mode in _CUT_BY_COUNT:
            in_first_backward = issuer.in_backward and self.tape.backward_passes == 1
            step_is_ending = in_first_backward or in_optimizer_step()
            issuer.allowance = self._loops.operators_until_cut(self.tape, step_is_ending)
            if not issuer.allowance:
                self.cut("the tape repeats or is too long")
        if issuer.has_error:
            faults.raise_unreported()
        if self._mode in _AT_ONCE and self.tape.nodes:  # left by a capture or an interrupt
            self.flush_directly()
        return self._mode in _AT_ONCE

    def _take_turn(self) -> Issuer:
        issuer, last = this_thread.issuer, self._issuer
        if issuer is not last:
            self._turns[len(self.tape.nodes)] = self._issuer = issuer
            issuer.allowance, last.allowance = last.allowance * (not issuer.has_error), 0
        return issuer

    # Modes

    def _resting_mode(self) -> Mode:
        """The mode in which each tape starts."""
        if not backend.started():
            return Mode.LEARNING
        if self._follows_sequences:
            return _MODE_OF_WAY[self.sequences.way]
        if options.mode == "auto":
            return Mode.DIRECT if is_deterministic() else Mode.RECORDING
        return _MODE_OF_OPTION[options.mode]

    def _enter(self, mode: Mode, allowance: int = 0) -> None:
        is_allowed = mode in _CUT_BY_COUNT and not self._issuer.has_error
        self._issuer.allowance, self._mode = allowance if is_allowed else 0, mode
        is_trailed = self._follows_sequences and not (self._capture or self.sequences.loop)
        trail.switch(is_trailed, options.bounded_sizes and self._is_alone)
        if front:
            is_direct = mode is Mode.DIRECT and self._has_host_kernels
            records = mode in _CUT_BY_COUNT and type(self.tape.nodes) is list
            uploads = (1 << 62 if is_direct else _SMALL_UPLOAD_BYTES) * self._has_host_kernels
            front.set_action(is_direct, records, uploads)

    def adopt_settings(self) -> None:
        """After a change of the options or of the backend, with an empty tape."""
        running = backend.started()
        has_kernels = running is not None and backend.uses_torch_kernels()
        self._has_host_kernels = bool(has_kernels and running and running.platform.is_host)
        # Ranks have batches of their own, so their sizes would lead them to different speeds.
        self._is_alone = running is not None and running.rank is None
        self._follows_sequences = has_kernels and options.mode == "auto" and not is_deterministic()
        if self._capture is None:
            self._enter(self._resting_mode())

    def _follow_way(self) -> None:
        if self._capture is None and self._mode is not self._resting_mode():
            self.cut("its operators turned out otherwise than expected")

    # Direct execution

    def on_trail(self) -> None:
        """The trail has something to tell, before the call that it has just noted runs."""
        with self.lock:
            if self._follows_sequences and self._capture is None and not self.sequences.loop:
                self.sequences.follow_trail()
                self._follow_way()
        faults.raise_unreported()

    def learns_by_running(self) -> bool:
        """For a new call. True if it is to run at once, as are those after it."""
        is_expected = self._mode is Mode.RECORDING and self._follows_sequences
        if is_expected and self.sequences.learns_calls():
            self.cut("an operator met new shapes or arguments")
        return self._mode in _AT_ONCE

    def cut_for_aten(self, reason: str) -> bool:
        """Cut, so that ATen can run an operator between two programs. False where it may not."""
        if self._mode is not Mode.RECORDING or not self._has_host_kernels:
            return False
        self.cut(reason)
        faults.raise_unreported()
        return True

    @property
    def prefers_aten(self) -> bool:
        """Whether ATen may run work now, at the price of a cut at most."""
        return self._has_host_kernels and self._mode not in (Mode.COMPILING, Mode.CAPTURING)

    def ran_directly(self, is_new: bool) -> None:
        counters.ops += 1
        counters.interpreted_ops += 1
        if self._mode is Mode.LEARNING and self._follows_sequences:
            self.sequences.count_learning(is_new)
            self._follow_way()

    def flush_directly(self) -> None:
        """In direct execution, run an operator that had to be recorded for want of a kernel."""
        executor.run_by_node(self._segment(), self._commit)
        if self._mode is Mode.EAGER:
            launches.settle()
        faults.raise_unreported()

    # Work that does not come through the dispatcher

    def record(self, call: Call, operands: Iterable[Cell], site: str | None = None) -> Cell:
        """A node over whole storages, with one result. With a site, it runs even if unread."""
        self._take_turn()
        return self.tape.apply(call, operands, site)

    def record_update(self, call: Call, cell: Cell) -> None:
        """A node whose one operand and result are all of `cell`."""
        self._take_turn()
        self.tape.update(call, cell)

    def resize(self, cell: Cell, nbytes: int) -> None:
        self._take_turn()
        self.tape.resize(cell, nbytes)
        if self._mode in _AT_ONCE and self.tape.nodes:
            self.flush_directly()

    def move(self, source: Cell, cell: Cell) -> None:
        """Give `cell` the value of `source`, which is about to die."""
        self.tape.move(source, cell)

    def before_upload(self, nbytes: int) -> None:
        """The tape keeps an upload that it has read, though its tensor has died."""
        if self.tape.uploaded_bytes > _MAX_UPLOADED_BYTES and self._capture is None:
            self.cut("the pending work holds many uploads")
        self.tape.uploaded_bytes += nbytes * bool(self.tape.nodes)

    def begin_backward(self) -> None:
        """No gradient is to come of a forward pass that has failed."""
        if self.tape.unchecked:
            self.settle_checks("a check must pass before the backward pass")
        faults.raise_unreported()
        self.tape.begin_backward()

    def new_gradients(self) -> list[Cell]:
        """What is pending of the backward pass's work since `mark_gradients`, or its start."""
        return self.tape.cells_since_mark() if this_thread.issuer.in_backward else []

    def mark_gradients(self) -> None:
        self.tape.mark_cells()

    def checking_calls(self) -> list[Call]:
        """The pending nodes that run even if nothing reads them."""
        return [self.tape.nodes[slot][0] for slot in self.tape.sites]

    def pending_work(self, cells: Iterable[Cell] | None = None) -> Segment:
        """To look at: the work behind these cells, or behind all."""
        cells = self.tape.pending_cells() if cells is None else dict.fromkeys(cells)
        return self.tape.segment([cell for cell in cells if cell.is_pending])

    # Checks

    @property
    def has_real_values(self) -> bool:
        """False where only the graph is wanted, so that no check can be asked."""
        return self._capture is None or (self._capture.will_run and not self._is_aside)

    def undo_on_failure(self, undo: Callable[[], None]) -> None:
        """Of what the host is about to do, if the work that is pending now turns out to fail."""
        with self.lock:
            self.tape.host_undos.append((len(self.tape.nodes), undo))

    def settle_checks(self, reason: str) -> None:
        """Raise now if a recorded operator fails. A capture goes on if none does."""
        with self.lock:
            if self._capture is not None and recovery.checks_pass(self.tape):
                self.tape.unchecked.clear()
            else:
                self.cut(reason)
                faults.raise_unreported()

    # Captures

    @property
    def is_capturing(self) -> bool:
        return self._mode is Mode.CAPTURING

    def begin_capture(
        self,
        on_forced_cut: Callable[[str], None],
        will_run: bool = True,
        on_read: Callable[[torch.Tensor], Scalar | None] | None = None,
        stand_in: StandIn | None = None,
    ) -> Tape:
        """Lend the caller the tape, which keeps all work until `end_capture`. Cut first.

        `on_forced_cut` is told of each cut that cannot be put off. It raises, or ends the capture.
        Without `will_run` only the graph is wanted, so a change of mode forces no cut.
        `on_read` may answer a host read of one element, which then forces no cut either.
        With `stand_in`, which makes up the value of any host read, the tape is never cut.
        """
        backend.backend()
        self.end_step("a recording began")
        with uninterrupted():
            self._capture = _Capture(self._take_turn(), on_forced_cut, will_run, on_read, stand_in)
            self._enter(Mode.CAPTURING)
        return self.tape

    def end_capture(self, on_forced_cut: Callable[[str], None]) -> None:
        with self.lock, uninterrupted():
            # Another thread may have begun its own since.
            if self._capture is not None and self._capture.on_forced_cut == on_forced_cut:
                self._capture = None
                mode = self._resting_mode()
                # The front would run the next operator without looking at the tape.
                self._enter(Mode.LEARNING if mode is Mode.DIRECT and self.tape.nodes else mode)

    @contextlib.contextmanager
    def recording_aside(self, tape: Tape, refuse_cut: Callable[[str], NoReturn]) -> Iterator[None]:
        """Capture work on `tape`, which never runs, and then go on as before. Takes the lock."""
        with self.lock, contextlib.ExitStack() as undo:
            issuer = self._take_turn()
            with uninterrupted():
                undo.enter_context(self.tape.hidden(Buffer))
                before = self.tape, self._capture, self._is_aside, self._mode, issuer.allowance
                undo.callback(self._resume, *before)
                self.tape, self._capture = tape, _Capture(issuer, refuse_cut, True, None, None)
                self._is_aside = True
                self._enter(Mode.CAPTURING)
            yield

    def _resume(
        self, tape: Tape, capture: _Capture | None, is_aside: bool, mode: Mode, allowance: int
    ) -> None:
        with uninterrupted():
            self.tape.release()
            self.tape, self._capture, self._is_aside = tape, capture, is_aside
            self._enter(mode, allowance)

    def answer(self, tensor: torch.Tensor) -> Scalar | None:
        """The one element of `tensor`, if this thread's capture can tell it without a cut."""
        with self.lock:
            capture = self._capture
            if capture is None or capture.on_read is None:
                return None
            return capture.on_read(tensor) if capture.issuer is this_thread.issuer else None

    @property
    def stand_in(self) -> StandIn | None:
        return self._capture and self._capture.stand_in

    def note_upload(self, cell: Cell) -> None:
        if self.is_capturing:
            self.tape.uploads.append(weakref.ref(cell))

    def abandon_tape(self) -> None:
        """Drop the recorded work, which was only wanted as a graph."""
        with uninterrupted():
            self.tape.undo_writes(self.tape.inputs)
            self._start_tape()

    @property
    def tape_length(self) -> int:
        return len(self.tape.nodes)

    def replay(self, segment: Segment, record: GraphRecord, layouts: Sequence[Layout]) -> bool:
        """Run a segment of an earlier tape, whose outputs have `layouts`. Cut first.

        False if it failed and changed nothing, so that the step's Python can meet the error.
        """
        has_run = True

        def commit(segment: Segment, outputs: Sequence[Buffer]) -> None:
            nonlocal has_run
            with uninterrupted():
                if any(map(fault_of, outputs)) and all(map(recovery.is_whole, segment.inputs)):
                    has_run = False
                    faults.drop_unreported()
                else:
                    segment.store(outputs)

        executor.replay(segment, record, layouts, commit)
        return has_run

    # Cuts

    def cut(self, reason: str) -> None:
        """Launch all pending work."""
        with self.lock:
            if self._capture is not None:
                if self._capture.stand_in:
                    return
                self._capture.on_forced_cut(reason)
            if self.tape.nodes:
                segment = self._segment()
                if segment.targets or self.tape.sites:
                    events.note("cut", reason)
                    with span("weft::cut"), timed(Activity.LAUNCHING), without_dispatch_modes():
                        self._launch(segment)
                    return
            with uninterrupted():
                self._start_tape()

    def _launch(self, segment: Segment) -> None:
        if is_deterministic():
            executor.run_by_node(segment, self._commit)
            return
        records = executor.run(segment, self._commit)
        if self._follows_sequences:
            self.sequences.note_cut(records)
            self._follow_way()

    def end_sequence(self, reason: str) -> None:
        """Launch all pending work, at a place where the same work may well begin again."""
        with self.lock:
            if self._follows_sequences and self._capture is None and not trail.is_inside_a_call():
                self.sequences.end(lambda: self.cut(reason))
            if self.tape.nodes or self._mode is not self._resting_mode():
                self.cut(reason)

    def end_step(self, reason: str) -> None:
        """A cut that a capture may ignore."""
        with self.lock:
            if not self.is_capturing:
                self.end_sequence(reason)

    def compute(self, cells: Sequence[Cell]) -> None:
        """Bring these cells' values into being for the host, and raise this thread's errors."""
        backend.backend()
        counters.host_reads += 1
        is_needed = self.tape.unchecked or any(cell.is_pending for cell in cells)
        if is_needed or self._mode not in _CUT_BY_COUNT or self._follows_sequences:
            self.end_sequence("a value was read on the host")
        if launches.in_flight:
            launches.settle_for([cell.buffer for cell in cells])
        faults.raise_unreported()

    def before_read(self) -> None:
        """The front is about to read a value that is there."""
        with self.lock:
            self.compute(())

    def synchronize(self) -> None:
        backend.refuse_bad_fork()
        with self.lock:
            self.end_sequence("synchronize() was called")
            launches.settle()
            faults.raise_unreported()

    def _segment(self) -> Segment:
        """All of the tape. If another thread has work on it, each node's site names its issuer."""
        segment = self.tape.segment()
        if self.tape.unchecked:  # its inputs stay whole, in case its writes must be taken back
            segment = segment._replace(graph=segment.graph._replace(donated=()), may_fail=True)
        if len(self._turns) == 1 and self._turns[0] is this_thread.issuer:
            return segment
        issuer, sites = self._turns[0], dict[int, str]()
        for slot in range(len(segment.scalars)):
            issuer = self._turns.get(slot, issuer)
            sites[slot] = Site.of(segment.sites.get(slot, events.UNKNOWN_SITE), issuer)
        return segment._replace(sites=sites)

    def _commit(self, segment: Segment, outputs: Sequence[Buffer]) -> None:
        with uninterrupted():
            if self.tape.unchecked:
                launches.settle()
            if any(map(fault_of, outputs)) or (self.tape.unchecked and faults.has_unreported()):
                is_shared = len(set(self._turns.values())) > 1
                outputs = recovery.recovered(self.tape, segment, outputs, is_shared)
            segment.store(outputs)
            self._start_tape()

    def _start_tape(self) -> None:
        """Drop the current tape, whose results the cells must hold by now."""
        self.tape.release()
        self.tape, self._turns = Tape(new_nodes()), {0: self._issuer}
        self._enter(self._resting_mode(), self._loops.start_tape())

    # Settings

    @contextlib.contextmanager
    def changing_mode(self, reason: str) -> Iterator[None]:
        """Around a change of what decides the mode. Work runs in the mode that it was issued in."""
        with self.lock:
            is_for_export = self._capture is not None and not self._capture.will_run
            if not (is_for_export or backend.in_bad_fork()):
                self.end_sequence(reason)
            with uninterrupted():
                yield
                self.adopt_settings()

    def set_options(self, changes: Mapping[str, object]) -> None:
        changes_mode = changes.get("mode", options.mode) != options.mode or "interpreter" in changes
        with self.changing_mode("the mode changed") if changes_mode else contextlib.nullcontext():
            for name, value in changes.items():
                setattr(options, name, value)
        if "background_compiles" in changes:
            trail.hear_all()  # counts may replace the clock
        if "source_lines" in changes or "verify" in changes:
            self.tape.nodes = new_nodes(self.tape.nodes)
            self._enter(self._mode)

    def reset(self) -> None:
        """Finish all work, and forget the sequences and loops seen so far."""
        with self.lock:
            self.synchronize()
            self._loops, self.sequences = LoopCutter(), Sequences()
            if front:
                front.forget_calls()
            self._start_tape()

    def lock_for_good(self) -> None:
        """At exit. Every other thread then waits at its next operator."""
        self.lock.acquire()
        if self._follows_sequences and self._capture is None:
            self.set_options({"mode": "direct"})  # recording needs modules that are about to go
        self._has_host_kernels = False
        self._enter(self._mode)

    def _after_fork(self) -> None:
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self._capture = None
        self.adopt_settings()  # so that the child's first operator is refused


session = Session()
backend.on_change.append(session.adopt_settings)
os.register_at_fork(after_in_child=session._after_fork)
