"""The tensors that a step leaves behind: what it returns, and what it binds to a name."""

from typing import Any, NamedTuple

import torch

from torch_weft.dispatch.memory import empty, set_storage
from torch_weft.dispatch.tensors import locate, tensor_over
from torch_weft.graph.layout import Layout
from torch_weft.graph.tape import Cell
from torch_weft.internals.capture_names import base_of
from torch_weft.replay.nests import Unreplayable
from torch_weft.replay.places import attachments


class Product(NamedTuple):
    """How to make one tensor again. Tensors and cells are numbered from the sources on."""

    same_as: int | None = None
    cell: int = -1
    layout: Layout | None = None
    offset: int = 0  # for a view of a source, from where that source starts
    requires_grad: bool = False
    is_view: bool = False  # to autograd, so it shares its base's count of writes
    is_inference: bool = False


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
        if attachments(tensor):
            raise Unreplayable("it gives a new tensor attributes or hooks")
        cell, layout, offset = locate(tensor)
        if cell_numbers.setdefault(cell, len(cells)) == len(cells):
            cells.append(cell)
        if cell_numbers[cell] < len(starts):
            offset -= starts[cell_numbers[cell]]
        is_new_leaf = tensor.requires_grad and tensor.is_leaf
        flags = is_new_leaf, base_of(tensor) is not None, tensor.is_inference()
        described.append(Product(None, cell_numbers[cell], layout, offset, *flags))
    return described


def build(
    products: list[Product], tensors: list[torch.Tensor], cells: list[Cell]
) -> list[torch.Tensor]:
    made = list(tensors)
    owners = dict(enumerate(tensors))  # by the number of its cell
    in_inference_mode = torch.is_inference_mode_enabled()
    for product in products:
        if product.same_as is not None:
            made.append(made[product.same_as])
        elif product.is_inference is in_inference_mode:
            made.append(_build_one(product, cells[product.cell], owners, len(tensors)))
        else:
            with torch.inference_mode(product.is_inference):
                made.append(_build_one(product, cells[product.cell], owners, len(tensors)))
    return made[len(tensors) :]


def _build_one(
    product: Product, cell: Cell, owners: dict[int, torch.Tensor], source_count: int
) -> torch.Tensor:
    layout: Any = product.layout
    offset, tensor = product.offset, owners.get(product.cell)
    is_new = tensor is None
    if tensor is None:
        tensor = owners[product.cell] = tensor_over(cell, cell.layout)
    elif product.cell < source_count:
        offset += int(tensor.storage_offset())
    if not is_new or layout is not cell.layout:
        if product.is_view and layout.dtype == tensor.dtype and not tensor.requires_grad:
            tensor = tensor.as_strided(layout.shape, layout.strides, offset)
        else:
            storage, blank = tensor.untyped_storage(), empty((0,), dtype=layout.dtype)
            tensor = set_storage(blank, storage, offset, layout.shape, layout.strides)
    return tensor.requires_grad_() if product.requires_grad else tensor
