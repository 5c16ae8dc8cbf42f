"""What the rest of the device asks of the tape: nodes of its own, checks, captures, settings."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import torch

from torch_weft.diagnostics.profiling import new_nodes
from torch_weft.graph.layout import Layout
from torch_weft.graph.loops import LoopCutter
from torch_weft.graph.nodes import Call
from torch_weft.graph.tape import Cell, Segment, Tape
from torch_weft.runtime import backend, faults, recovery
from torch_weft.runtime.buffers import Buffer, fault_of
from torch_weft.runtime.front import front
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.options import options
from torch_weft.runtime.threads import this_thread
from torch_weft.runtime.trail import trail
from torch_weft.scheduling import executor
from torch_weft.scheduling.records import GraphRecord
from torch_weft.scheduling.sequences import Sequences
from torch_weft.scheduling.tape_keeper import (
    AT_ONCE,
    Capture,
    Mode,
    StandIn,
    TapeKeeper,
)
from torch_weft.types import Scalar

_MAX_UPLOADED_BYTES = 64 << 20  # that a tape keeps alive


class Session(TapeKeeper):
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
        if self._mode in AT_ONCE and self.tape.nodes:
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
            self._capture = Capture(self._take_turn(), on_forced_cut, will_run, on_read, stand_in)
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
                self.tape, self._capture = tape, Capture(issuer, refuse_cut, True, None, None)
                self._is_aside = True
                self._enter(Mode.CAPTURING)
            yield

    def _resume(
        self, tape: Tape, capture: Capture | None, is_aside: bool, mode: Mode, allowance: int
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
