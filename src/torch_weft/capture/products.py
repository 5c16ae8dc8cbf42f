"""The tensors that a step leaves behind: what it returns, and what it binds to a name."""

from typing import NamedTuple

import torch

from torch_weft.capture.nests import Unreplayable
from torch_weft.device.memory import empty, set_storage
from torch_weft.device.tensors import locate, tensor_over
from torch_weft.graph.layout import Layout
from torch_weft.graph.tape import Cell


class Product(NamedTuple):
    """How to make one tensor again. Tensors and cells are numbered from the sources on."""

    same_as: int | None = None
    cell: int = -1
    layout: Layout | None = None
    offset: int = 0  # for a view of a source, from where that source starts
    requires_grad: bool = False


def describe(
    products: list[torch.Tensor], tensors: list[torch.Tensor], cells: list[Cell], starts: list[int]
) -> list[Product]:
    """`starts` has the sources' offsets. Appends the cells that are new to `cells`."""
    tensor_numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    cell_numbers = {cell: number for number, cell in enumerate(cells)}
    described = []
    for number, tensor in enumerate(products, len(tensors)):
        if tensor_numbers.setdefault(id(tensor), number) != number:
            described.append(Product(same_as=tensor_numbers[id(tensor)]))
            continue
        if tensor.is_conj() or tensor.is_neg() or type(tensor) is not torch.Tensor:
            raise Unreplayable("it makes a Parameter or a lazily conjugated tensor")
        cell, layout, offset = locate(tensor)
        if cell_numbers.setdefault(cell, len(cells)) == len(cells):
            cells.append(cell)
        if cell_numbers[cell] < len(starts):
            offset -= starts[cell_numbers[cell]]
        is_new_leaf = tensor.requires_grad and tensor.is_leaf
        described.append(Product(None, cell_numbers[cell], layout, offset, is_new_leaf))
    return described


def build(
    products: list[Product], tensors: list[torch.Tensor], cells: list[Cell]
) -> list[torch.Tensor]:
    source_count = len(tensors)
    made = list(tensors)
    owners: dict[int, torch.Tensor] = {}
    for same_as, number, layout, offset, requires_grad in products:
        if layout is None:
            made.append(made[same_as])  # type: ignore[index]
            continue
        cell = cells[number]
        tensor = tensors[number] if number < source_count else owners.get(number)
        is_new = tensor is None
        if number < source_count:
            offset += int(tensors[number].storage_offset())
        if tensor is None:
            tensor = owners[number] = tensor_over(cell, cell.layout)
        if not is_new or layout is not cell.layout:
            storage, view = tensor.untyped_storage(), empty((0,), dtype=layout.dtype)
            tensor = set_storage(view, storage, offset, layout.shape, layout.strides)
        made.append(tensor.requires_grad_() if requires_grad else tensor)
    return made[source_count:]


def can_backpropagate(tensor: torch.Tensor) -> bool:
    """False if a backward pass has freed part of the tensor's history, or there is none."""
    nodes, seen = [tensor.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        try:
            for name in dir(node):
                if name.startswith("_saved_"):
                    getattr(node, name)
        except RuntimeError:
            return False
        nodes += [parent for parent, _ in node.next_functions]
    return tensor.grad_fn is not None
