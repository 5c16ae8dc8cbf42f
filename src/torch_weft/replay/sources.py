"""The tensors that a step starts from, and whether another set of them can take their place."""

import itertools
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch

from torch_weft.graph.layout import layout_of
from torch_weft.graph.nodes import Builtin, Call
from torch_weft.graph.tape import Cell, Segment
from torch_weft.graph.views import read_call
from torch_weft.internals.capture_names import tensor_checker
from torch_weft.replay.nests import Unreplayable, is_device_tensor
from torch_weft.replay.state import attachments, is_unchanged
from torch_weft.types import Scalar

_storage_of, _offset_of = torch.Tensor.untyped_storage, torch.Tensor.storage_offset
_cell_of, _layout_in, _grad_of = map(operator.attrgetter, ("weft_cell", "layout", "grad"))


def cells_of(tensors: Sequence[torch.Tensor]) -> list[Cell]:
    return list(map(_cell_of, map(_storage_of, tensors)))


def _sharing(objects: Sequence[object]) -> list[int]:
    """For each object, the last position at which it stands."""
    ids = list(map(id, objects))
    return list(map(dict(zip(ids, range(len(ids)), strict=True)).__getitem__, ids))


class Sources:
    """Describes a list of tensors, followed by the gradients that its leaves have."""

    def __init__(
        self, tensors: list[torch.Tensor], variable_count: int, names: Container[str] | None
    ) -> None:
        """Appends the gradients to `tensors`, whose first `variable_count` differ between calls.

        The step may read the attributes in `names`. With None it runs no Python, not even hooks.
        """
        self.variable_count, self._names = variable_count, names
        self._attached = self._attachments(tensors)
        self.leaves = [i for i, t in enumerate(tensors) if t.requires_grad and t.is_leaf]
        grads = [tensors[index].grad for index in self.leaves]
        self._has_grad = [grad is not None for grad in grads]
        tensors += [grad for grad in grads if grad is not None]
        if not all(map(is_device_tensor, tensors)):
            raise Unreplayable("a gradient is sparse")
        cells = cells_of(tensors)
        self._check = tensor_checker(tensors)
        self._layouts = [layout_of(tensor) for tensor in tensors]
        self._storages = list(map(_layout_in, cells))
        self._offsets = [int(tensor.storage_offset()) for tensor in tensors]
        self._shared_cells, self._shared_tensors = _sharing(cells), _sharing(tensors)
        self._has_aliases = len(set(cells)) < len(cells)
        self._slides: list[tuple[list[int], list[int]]] = []  # tensors, and the nodes reading them
        self._calls: Sequence[Call] = ()

    def _attachments(self, tensors: list[torch.Tensor]) -> tuple[object, ...]:
        if self._names is None:
            return ()
        return tuple([attachments(t, self._names) for t in tensors[: self.variable_count]])

    def have_same_attachments(self, tensors: list[torch.Tensor]) -> bool:
        return is_unchanged(self._attached, self._attachments(tensors))

    def resembles(self, other: "Sources") -> bool:
        def traits(sources: Sources) -> tuple[object, ...]:
            return (sources.leaves, sources._has_grad, sources._layouts, sources._shared_cells)

        return traits(self) == traits(other) and is_unchanged(self._attached, other._attached)

    def allow_slides(
        self, segment: Segment, input_of: dict[int, int], written: set[int], viewed: set[int]
    ) -> None:
        """Let read-only views, such as `data[i:i+n]`, start elsewhere in their storage next time.

        `input_of` maps a source to its input slot. The step's results alias those in `viewed`.
        """
        graph = segment.graph
        self._calls = graph.calls
        for last in set(self._shared_cells):
            group = [i for i, other in enumerate(self._shared_cells) if other == last]
            slot = next((input_of[i] for i in group if i in input_of), None)
            is_pinned = written.intersection(group) or (len(group) > 1 and last in viewed)
            if last >= self.variable_count or is_pinned or slot is None:
                continue
            readers = [s for s, operands in enumerate(graph.operands) if slot in operands]
            if all(graph.calls[s].op is Builtin.READ_VIEW for s in readers):
                self._slides += self._clusters(group, readers, segment)

    def _clusters(
        self, group: list[int], readers: list[int], segment: Segment
    ) -> list[tuple[list[int], list[int]]]:
        """Views that overlap must slide together, since their reads cannot be told apart."""
        ranges: list[tuple[int, int, list[int]]] = []
        for index in sorted(group, key=self._offsets.__getitem__):
            start, members = self._offsets[index], [index]
            end = start + self._layouts[index].span
            if ranges and start < ranges[-1][1]:
                start, earlier_end, earlier = ranges.pop()
                end, members = max(end, earlier_end), earlier + members
            ranges.append((start, end, members))
        clusters = [
            (members, [s for s in readers if start <= segment.scalars[s][0] < end])
            for start, end, members in ranges
        ]
        return clusters if sum(len(slots) for _, slots in clusters) == len(readers) else []

    def sliding_slots(self) -> list[int]:
        return [slot for _, slots in self._slides for slot in slots]

    def match(
        self, tensors: list[torch.Tensor], scalars: list[tuple[Scalar, ...]]
    ) -> list[Cell] | None:
        """The cells of `tensors` if they fit. Appends the gradients, and sets the view offsets."""
        if self.leaves:
            leaves = list(map(tensors.__getitem__, self.leaves))
            if not all(map(operator.attrgetter("is_leaf"), leaves[: self.variable_count])):
                return None
            grads = list(map(_grad_of, leaves))
            has_grad = list(map(operator.is_not, grads, itertools.repeat(None)))
            if has_grad != self._has_grad:
                return None
            tensors += itertools.compress(grads, has_grad)
        if not (self._check(*tensors) and self.have_same_attachments(tensors)):
            return None
        cells = cells_of(tensors)
        if list(map(_layout_in, cells)) != self._storages:
            return None
        if self._has_aliases:
            if _sharing(cells) != self._shared_cells or _sharing(tensors) != self._shared_tensors:
                return None
        elif len(set(cells)) < len(cells):
            return None
        offsets = list(map(_offset_of, tensors))
        return cells if offsets == self._offsets or self._slide(offsets, scalars) else None

    def _slide(self, offsets: list[Any], scalars: list[tuple[Scalar, ...]]) -> bool:
        for members, slots in self._slides:
            shift = offsets[members[0]] - self._offsets[members[0]]
            for index in members:
                offsets[index] -= shift
            for slot in slots:
                call, offset = self._calls[slot], scalars[slot][0] + shift
                if read_call(call.inputs[0], call.outputs[0], offset) is not call:
                    return False
                scalars[slot] = (offset,)
        return offsets == self._offsets
