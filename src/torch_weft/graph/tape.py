"""Cells, which hold the value of each storage, and the tape that records how they change."""

import bisect
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_weft.graph.layout import Layout, row_major
from torch_weft.graph.nodes import Builtin, Call, Graph, Node, builtin_call
from torch_weft.graph.views import check_bounds, read_call, write_call
from torch_weft.types import Scalar

_READ_VIEW = Builtin.READ_VIEW  # looking up an enum's member costs more than comparing with it
_new_tuple = tuple.__new__  # a third of what a NamedTuple's constructor costs


class Value(Protocol):
    """What a tape knows of the runtime's buffers."""

    layout: Layout
    fault: Any  # of the work that was to compute it


class Cell:
    """The value of one storage. Only the storage owns its cell, so a dead cell is a dead value.

    buffer and slot   the value is computed, and is an input of the tape
    buffer only       the value is computed
    slot only         the value is pending
    neither           the memory is uninitialised

    Only this module assigns its fields, so that every change of a value passes through here.
    """

    __slots__ = ("__weakref__", "buffer", "layout", "slot")

    def __init__(self, layout: Layout, slot: int | None = None, buffer: Any = None) -> None:
        self.layout = layout  # dense, and covers the whole storage
        self.slot = slot
        self.buffer = buffer

    @property
    def is_pending(self) -> bool:
        return self.buffer is None and self.slot is not None

    def hold(self, buffer: Value) -> None:
        """Take a computed value, and its layout. Not while a tape has a stake in the cell."""
        self.layout, self.buffer = buffer.layout, buffer

    def restore(self, layout: Layout, buffer: Value | None) -> None:
        """Go back to what it was before work that was only recorded."""
        self.layout, self.slot, self.buffer = layout, None, buffer

    def discard(self) -> None:
        """Let go of a computed value, all of which is about to be overwritten."""
        self.buffer = None


class Input(NamedTuple):
    slot: int
    cell: "weakref.ref[Cell]"
    buffer: Any


class Overwritten(NamedTuple):
    """What a cell held before a write."""

    position: int  # the length of the tape then
    cell: "weakref.ref[Cell]"
    slot: int | None
    buffer: Any


class Segment(NamedTuple):
    """A tape, ready to run."""

    graph: Graph
    scalars: Sequence[tuple[Scalar, ...]]  # per slot
    inputs: list[Any]  # a buffer per input node
    targets: list[Cell]  # a cell per output
    sites: dict[int, str]
    may_fail: bool = False  # it has checks that were not known to pass

    def store(self, outputs: Sequence[Value]) -> None:
        """Give each target its buffer."""
        for cell, buffer in zip(self.targets, outputs, strict=True):
            cell.layout, cell.buffer = buffer.layout, buffer


# Takes a segment's outputs, exactly once. An interrupt before it leaves the segment as it was.
Commit = Callable[[Segment, Sequence[Any]], None]


def _carrier(storage: torch.dtype, view: torch.dtype) -> torch.dtype:
    """The dtype in which to write a view. Through bool and narrow floats, XLA changes bytes."""
    if view is storage or view.itemsize > 2:
        return view
    return torch.uint8 if view.itemsize == 1 else torch.int16


class Tape:
    """The work recorded since the last cut."""

    def __init__(self, nodes: list[Node] | None = None) -> None:
        self.nodes = [] if nodes is None else nodes
        self.cells: list[weakref.ref[Cell]] = []  # every cell that has a slot
        self.inputs: list[Input] = []
        self.sites: dict[int, str] = {}  # the user's line, for the nodes that can fail
        self.unforeseen: list[int] = []  # those of them that were not known to pass at the call
        self.unchecked: list[int] = []  # those of these that have not been tried since
        self.overwritten: list[Overwritten] = []
        self.host_undos: list[tuple[int, Callable[[], None]]] = []  # each from a position on
        self.draws: dict[int, Callable[[], int]] = {}  # how each random node got its position
        self.uploads: list[weakref.ref[Cell]] = []  # those of a capture
        self.backward_passes = self.uploaded_bytes = 0
        self._mark = 0  # a place in `cells`

    def buffer_at(self, slot: int) -> Any:
        """Of an input node."""
        return self.inputs[bisect.bisect(self.inputs, slot, key=lambda x: x.slot) - 1].buffer

    def note_unchecked(self) -> None:
        """Of the node that comes next."""
        self.unforeseen.append(len(self.nodes))
        self.unchecked.append(len(self.nodes))

    def push(self, call: Call, operands: tuple[int, ...] = (), *scalars: Scalar) -> int:
        self.nodes.append((call, operands, scalars))
        return len(self.nodes) - 1

    def blank(self, layout: Layout) -> int:
        return self.push(builtin_call(Builtin.BLANK, (), layout.packed))

    def contents(self, cell: Cell) -> int:
        """The slot that holds the whole of `cell`."""
        if cell.slot is not None:
            return cell.slot
        if cell.buffer is None:
            return self.blank(cell.layout)
        if cell.buffer.fault is not None:
            cell.buffer.fault.throw()
        reference = weakref.ref(cell)
        self.cells.append(reference)
        self.inputs.append(Input(len(self.nodes), reference, cell.buffer))
        cell.slot = self.push(builtin_call(Builtin.INPUT, (), cell.layout))
        return cell.slot

    def read(self, cell: Cell, view: Layout, offset: int) -> int:
        storage, slot = cell.layout, cell.slot
        if view is storage and not offset:
            return self.contents(cell)
        if not view.numel:
            return self.blank(view)
        if slot is None or view.dtype is not storage.dtype:
            check_bounds(storage, view, offset)
            storage, slot = self._contents_as(cell, view.dtype)
        self.nodes.append((read_call(storage, view, offset), (slot,), (offset,)))
        return len(self.nodes) - 1

    def write(self, cell: Cell, view: Layout, offset: int, value: int) -> None:
        if view.is_dense and view.nbytes == cell.layout.nbytes:
            self.assign(cell, view, value)
        elif view.numel:
            storage, slot = self._contents_as(cell, _carrier(cell.layout.dtype, view.dtype))
            slot = self.push(write_call(storage, view, offset), (slot, value), offset)
            if storage.nbytes != cell.layout.nbytes:  # padded to a whole number of elements
                storage, slot = self._bitcast(storage, slot, torch.uint8, cell.layout.nbytes)
            self.assign(cell, storage, slot)

    def assign(self, cell: Cell, layout: Layout, slot: int) -> None:
        reference = weakref.ref(cell)
        if cell.slot is None:
            self.cells.append(reference)
        if cell.slot is not None or cell.buffer is not None:
            entry = len(self.nodes), reference, cell.slot, cell.buffer
            self.overwritten.append(_new_tuple(Overwritten, entry))
        cell.layout, cell.slot, cell.buffer = layout, slot, None

    def apply(self, call: Call, operands: Iterable[Cell], site: str | None = None) -> Cell:
        """Record a call over whole storages. Its one result is a new cell."""
        [layout] = filter(None, call.outputs)
        slot = self.push(call, tuple(map(self.contents, operands)))
        if site is not None:
            self.sites[slot] = site
        self.assign(result := Cell(layout), layout, slot)
        return result

    def update(self, call: Call, cell: Cell) -> None:
        """Record a call whose one operand and result are all of `cell`, seen in some layout."""
        [layout] = call.inputs
        self.assign(cell, layout, self.push(call, (self.read(cell, layout, 0),)))

    def try_whole_update(
        self, call: Call, operands: list[int], scalars: list[Scalar], cell: Cell
    ) -> bool:
        """What optimizers do: write all of a storage, and read no view, which might overlap it."""
        if cell.slot != operands[0] or len(call.outputs) > 1:
            return False
        nodes = self.nodes
        for operand in operands:
            if nodes[operand][0].op is _READ_VIEW:
                return False
        nodes.append((call, tuple(operands), tuple(scalars)))
        self.assign(cell, cell.layout, len(nodes) - 1)
        return True

    def move(self, source: Cell, cell: Cell) -> None:
        """Give `cell` the value of `source`, which is about to die."""
        if source.slot is None:
            cell.layout, cell.buffer = source.layout, source.buffer
        else:
            self.assign(cell, source.layout, source.slot)

    def undo_writes(self, inputs: Iterable[Input]) -> dict[int, Input]:
        """Give each cell its old value again. Returns those that had another, by its slot."""
        writes = {}
        for entry in inputs:
            cell = entry.cell()
            if cell is not None and cell.slot is not None and cell.is_pending:
                writes[cell.slot] = entry
                cell.layout, cell.slot, cell.buffer = entry.buffer.layout, entry.slot, entry.buffer
        return writes

    def resize(self, cell: Cell, nbytes: int) -> None:
        """Grow or shrink a storage, keeping the bytes that fit."""
        dtype = cell.layout.dtype if nbytes % cell.layout.dtype.itemsize == 0 else torch.uint8
        if nbytes and cell.layout.numel and (cell.slot is not None or cell.buffer is not None):
            self.assign(cell, *self._bitcast(cell.layout, self.contents(cell), dtype, nbytes))
        else:
            flat = row_major((nbytes // dtype.itemsize,), dtype)
            cell.layout, cell.slot, cell.buffer = flat, None, None

    def make_pending(self, cell: Cell) -> None:
        """Have the tape produce the value that `cell` already has."""
        if cell.buffer is None or not cell.layout.numel:
            self.assign(cell, cell.layout, self.blank(cell.layout))
        else:
            self.resize(cell, cell.layout.nbytes)

    def _contents_as(self, cell: Cell, dtype: torch.dtype) -> tuple[Layout, int]:
        if dtype == cell.layout.dtype:
            return cell.layout, self.contents(cell)
        return self._bitcast(cell.layout, self.contents(cell), dtype, cell.layout.nbytes)

    def _bitcast(
        self, source: Layout, slot: int, dtype: torch.dtype, nbytes: int
    ) -> tuple[Layout, int]:
        flat = row_major((-(-nbytes // dtype.itemsize),), dtype)
        return flat, self.push(builtin_call(Builtin.BITCAST, (source,), flat), (slot,))

    def begin_backward(self) -> None:
        self.backward_passes += 1
        self.mark_cells()

    def mark_cells(self) -> None:
        self._mark = len(self.cells)

    def cells_since_mark(self) -> list[Cell]:
        """Those that are pending, and not empty."""
        recent = (reference() for reference in self.cells[self._mark :])
        return [cell for cell in recent if cell and cell.is_pending and cell.layout.numel]

    def live_cells(self) -> list[Cell]:
        return list(filter(None, map(operator.call, self.cells)))

    def pending_cells(self) -> list[Cell]:
        return [cell for cell in self.live_cells() if cell.buffer is None and cell.slot is not None]

    def segment(self, targets: list[Cell] | None = None) -> Segment:
        """The work behind `targets`: by default every pending cell, so that nothing runs twice."""
        calls, operands, scalars = zip(*self.nodes, strict=True) if self.nodes else ((), (), ())
        # An Input whose node was never pushed is left over from an interrupt.
        inputs = {
            entry.slot: entry
            for entry in self.inputs
            if entry.slot < len(calls) and calls[entry.slot].op is Builtin.INPUT
        }
        updated: dict[Cell, int] = {}
        if targets is None:
            for slot, reference, buffer in inputs.values():
                cell = reference()
                if cell is not None and cell.is_pending and cell.layout is buffer.layout:
                    updated[cell] = slot
            targets = list(dict.fromkeys([*updated, *self.pending_cells()]))
        outputs: Any = tuple([cell.slot for cell in targets])
        graph = Graph(calls, operands, outputs, tuple(updated.values()))
        buffers = [entry.buffer for entry in inputs.values()]
        return Segment(graph, scalars, buffers, targets, self.sites)

    @contextlib.contextmanager
    def hidden(self, stand_in: Callable[[Layout], Value]) -> Iterator[None]:
        """Its cells seem computed, so that no other tape takes their slots for its own."""
        states = {cell: (cell.slot, cell.buffer) for cell in self.live_cells()}
        try:
            for cell, (slot, buffer) in states.items():
                if slot is not None:
                    cell.slot, cell.buffer = None, buffer or stand_in(cell.layout)
            yield
        finally:
            for cell, state in states.items():
                cell.slot, cell.buffer = state

    def release(self) -> None:
        """Detach the cells from this tape, once they hold its results."""
        for cell in self.live_cells():
            cell.slot = None
