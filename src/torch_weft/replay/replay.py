"""Checks that a recording still applies, and runs its program in place of the step."""

import marshal
import operator
import weakref

import torch

from torch_weft.compiler.rules.ops.random import as_signed
from torch_weft.dispatch import rng
from torch_weft.graph.tape import Cell, Segment
from torch_weft.internals.capture_names import increment_versions
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.replay import products
from torch_weft.replay.nests import Unreplayable, join, split
from torch_weft.replay.optimizers import StepCounts
from torch_weft.replay.recording import Recording, private_copy
from torch_weft.replay.state import StateGuard, contents
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.programs import programs
from torch_weft.runtime.session import session
from torch_weft.types import Scalar

MISS = object()
_buffer_of = operator.attrgetter("buffer")


def changing_slots(recording: Recording) -> set[int]:
    """The nodes whose last scalar each replay supplies."""
    supplied = {slot for slot, _ in recording.effects if slot is not None}
    return supplied | {*recording.stream_draws, *recording.sources.sliding_slots()}


def check_agreement(first: Recording, second: Recording) -> None:
    """Two runs from the same visible state must record the same, or something unseen is at work."""

    def structure(recording: Recording) -> tuple[object, ...]:
        r = recording
        return (r.graph, r.inputs, r.targets, r.products, r.rebound, r.assigned)

    def constants(recording: Recording) -> bytes:
        changing = changing_slots(recording)
        kept = [s[:-1] if slot in changing else s for slot, s in enumerate(recording.scalars)]
        return marshal.dumps(kept, 2)

    def is_same_cell(a: object, b: object) -> bool:
        if isinstance(a, Cell) and isinstance(b, Cell):
            with plain_kernels():
                x, y = (cell.buffer.as_tensor() for cell in (a, b))
                return contents(x, None) == contents(y, None) and torch.equal(x == x, x == y)
        return a is b

    if structure(first) != structure(second):
        raise Unreplayable("it records other operators on each call")
    if first.result_form != second.result_form:
        raise Unreplayable("it returns other Python values on each call")
    if constants(first) != constants(second):
        raise Unreplayable("a number in it changes with Python state that it cannot see")
    if not all(map(is_same_cell, first.other_cells, second.other_cells)):
        raise Unreplayable("it takes or keeps tensors through Python state that it cannot see")
    if (first.stream_draws, first.stream_advance) != (second.stream_draws, second.stream_advance):
        raise Unreplayable("it sets the state of the random generator")
    for slot, _ in second.effects:
        is_draw = slot is not None and second.graph.calls[slot].is_random
        if is_draw and first.scalars[slot][-1] == second.scalars[slot][-1]:  # type: ignore[index]
            raise Unreplayable("it sets the state of a random generator")


class Replay:
    def __init__(self, recording: Recording, needs_same_stream: bool) -> None:
        self._recording = recording
        self._needs_same_stream = needs_same_stream
        self.guard = StateGuard(recording.watched)
        self._counts = [f for _, f in recording.effects if isinstance(f, StepCounts)]
        graph, scalars = recording.graph, recording.scalars
        changing = {(slot, len(scalars[slot]) - 1) for slot in changing_slots(recording)}
        self._program = programs.program_with(graph, scalars, changing)
        self._layouts = [graph.layout(slot) for slot in graph.outputs]
        self._input_layouts = [graph.layout(slot) for slot in graph.input_slots()]

    def run(self, arguments: list[torch.Tensor]) -> object:
        """The step's result, or MISS with nothing changed. Needs the lock and an empty tape."""
        recording = self._recording
        if not self.guard.holds() or not all(counts.are_intact() for counts in self._counts):
            return MISS
        stream = rng.default_stream
        if self._needs_same_stream and (stream.seed, stream.offset) != recording.stream_start:
            return MISS
        tensors = list(arguments)
        for seen, form in recording.variables:
            read, owner, key = seen.place
            if split(read(owner, key), tensors) != form:
                return MISS
        tensors += recording.fixed_tensors
        scalars = list(recording.scalars)
        cells = recording.sources.match(tensors, scalars)
        if cells is None:
            return MISS
        cells += [Cell(None) for _ in range(recording.new_cell_count)]  # type: ignore[arg-type]
        if recording.other_cells and not self._add_other_cells(cells):
            return MISS
        inputs = list(map(_buffer_of, map(cells.__getitem__, recording.inputs)))
        if None in inputs:
            return MISS

        self._supply_scalars(scalars)
        targets = list(map(cells.__getitem__, recording.targets))
        segment = Segment(recording.graph, scalars, inputs, targets, recording.sites)
        session.replay(segment, self._program, self._layouts)
        counters.cache_hits += 1
        counters.replays += 1
        count = len(tensors)
        increment_versions([tensors[number] for number in recording.targets if number < count])
        return self._bind_products(tensors, cells)

    def _add_other_cells(self, cells: list[Cell]) -> bool:
        taken = set(cells)
        for other in self._recording.other_cells:
            if isinstance(other, weakref.ref):
                cell = other()
            elif len(cells) in self._donated_cells():
                cell = Cell(other.layout, None, private_copy(other.buffer))
            else:
                cell = other
            if cell is None or cell in taken:
                return False
            cells.append(cell)
        inputs = zip(self._recording.inputs, self._input_layouts, strict=True)
        return all(cells[number].layout is layout for number, layout in inputs)

    def _donated_cells(self) -> list[int]:
        return [self._recording.inputs[index] for index in self._program.donated_inputs]

    def _supply_scalars(self, scalars: list[tuple[Scalar, ...]]) -> None:
        recording = self._recording
        for slot, effect in recording.effects:
            value = effect()
            if slot is not None:
                scalars[slot] = (*scalars[slot][:-1], value)
        if recording.stream_draws:
            start = rng.default_stream.advance(recording.stream_advance)
            for slot, distance in recording.stream_draws.items():
                scalars[slot] = (*scalars[slot][:-1], as_signed(start + distance))

    def _bind_products(self, tensors: list[torch.Tensor], cells: list[Cell]) -> object:
        recording = self._recording
        made = iter(products.build(recording.products, tensors, cells))
        result = join(recording.result_form, made)
        for number, form in recording.rebound:
            place = recording.variables[number][0].place
            place.writer(place.owner, place.key, join(form, made))  # type: ignore[misc]
        for index, name, is_tensor in recording.assigned:
            setattr(tensors[index], name, next(made) if is_tensor else None)
        return result
