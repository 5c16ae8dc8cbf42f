"""What a recorded step leaves for its replays. Cells are numbers, so that others can stand in."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Graph
from torch_weft.graph.tape import Cell, Segment, Tape
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.replay.nests import Form
from torch_weft.replay.optimizers import Effect
from torch_weft.replay.products import Product
from torch_weft.replay.sources import Sources
from torch_weft.replay.state import Seen
from torch_weft.runtime import launches
from torch_weft.runtime.buffers import Buffer, allocate
from torch_weft.types import Scalar


@dataclass
class Recording:
    """Cells are numbered: the sources', then those that the step makes, then `other_cells`."""

    watched: list[Seen]  # places that must hold the same again
    variables: list[tuple[Seen, Form]]  # places that may hold other tensors, and their forms
    fixed_tensors: list[torch.Tensor]
    sources: Sources
    graph: Graph
    scalars: Sequence[tuple[Scalar, ...]]
    sites: dict[int, str]
    inputs: list[int]  # the cell of each of the graph's inputs
    targets: list[int]  # and of each output
    new_cell_count: int
    # Cells that no place leads to. A strong one is a constant that the step uploads.
    other_cells: list["Cell | weakref.ref[Cell]"]
    effects: list[Effect]
    stream_start: tuple[int, int]
    stream_draws: dict[int, int]  # slot -> its position, relative to the start
    stream_advance: int
    products: list[Product]
    result_form: Form
    rebound: list[tuple[int, Form]]  # a variable's number, and the form of its new value
    assigned: list[tuple[int, str, bool]]  # a source, "grad" or "data", and whether it is a tensor

    def starts_like(self, other: "Recording") -> bool:
        """Whether the two began with tensors of the same kinds, stored in the same way."""

        def input_layouts(recording: Recording) -> dict[int, Layout]:
            slots = zip(recording.inputs, recording.graph.input_slots(), strict=True)
            return {cell: recording.graph.layout(slot) for cell, slot in slots}

        mine, theirs = input_layouts(self), input_layouts(other)
        is_stored_alike = all(theirs.get(cell, layout) is layout for cell, layout in mine.items())
        return is_stored_alike and self.sources.resembles(other.sources)


def number_cells(
    tape: Tape, segment: Segment, cells: list[Cell], source_count: int
) -> tuple[list["Cell | weakref.ref[Cell]"], list[int], list[int]]:
    """The cells beyond `cells`, and the numbers of the graph's inputs and of its outputs."""
    numbers = {cell: number for number, cell in enumerate(cells)}
    others: list[Cell | weakref.ref[Cell]] = []

    def add(other: "Cell | weakref.ref[Cell]") -> int:
        others.append(other)
        return len(cells) + len(others) - 1

    def number_of(cell: Cell) -> int:
        if cell not in numbers:
            numbers[cell] = add(weakref.ref(cell))
        return numbers[cell]

    inputs = []
    made_here = set(cells[source_count:])
    for _, reference, buffer in tape.inputs:
        cell = reference()
        if cell is None or cell in made_here:
            # A buffer of its own, since the recorded run may give this one's memory away.
            inputs.append(add(Cell(buffer.layout, None, private_copy(buffer))))
        else:
            inputs.append(number_of(cell))
    return others, inputs, [number_of(cell) for cell in segment.targets]


def private_copy(buffer: Buffer) -> Buffer:
    launches.settle()
    with plain_kernels():
        return Buffer(buffer.layout, tensor=allocate(buffer.layout).copy_(buffer.as_tensor()))
