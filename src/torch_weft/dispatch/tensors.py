"""Weft tensors: plain `torch.Tensor`s with true strides, whose storage carries a `Cell`."""

from typing import Any, TypeVar

import torch

from torch_weft.graph.layout import Layout, layout_of, row_major
from torch_weft.graph.tape import Cell
from torch_weft.graph.views import check_bounds
from torch_weft.internals.storages import give_size
from torch_weft.internals.torch_names import (
    create_empty_tensor,
    restride,
    set_conj_bit,
    set_neg_bit,
)

_Value = TypeVar("_Value")
DEVICE_TYPE = "weft"
torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
DEVICE = torch.device(DEVICE_TYPE, 0)


def tensor_over(cell: Cell, layout: Layout) -> torch.Tensor:
    """A tensor with a new storage, whose value is `cell`. Needs the session's lock."""
    tensor = create_empty_tensor(layout.shape, layout.dtype)
    storage = tensor.untyped_storage()
    give_size(storage, cell.layout.nbytes)
    storage.weft_cell = cell
    if layout.is_row_major and layout.numel:
        return tensor
    return restride(tensor, layout.shape, layout.strides, 0)


def blank_tensor(layout: Layout) -> torch.Tensor:
    storage = layout if layout.is_dense else row_major((layout.span,), layout.dtype)
    return tensor_over(Cell(storage), layout)


def is_weft(tensor: torch.Tensor) -> bool:
    return tensor.device.type == DEVICE_TYPE


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def cell_of(tensor: torch.Tensor) -> Cell:
    return cell_of_storage(tensor.untyped_storage())


def cell_of_storage(storage: Any) -> Cell:
    try:
        return storage.weft_cell
    except AttributeError:
        raise RuntimeError(
            "this weft storage has no value: it was made from an address, not by the device"
        ) from None


def locate(tensor: torch.Tensor) -> tuple[Cell, Layout, int]:
    """The cell, and the layout and offset of the tensor's elements in it."""
    cell, layout, offset = cell_of(tensor), layout_of(tensor), int(tensor.storage_offset())
    if layout is not cell.layout or offset:
        check_bounds(cell.layout, layout, offset)
    return cell, layout, offset


def without_lazy_bits(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that shows the elements as they are stored."""
    alias = restride(tensor, tuple(tensor.shape), tensor.stride(), 0)
    set_conj_bit(alias, False)
    set_neg_bit(alias, False)
    return alias


def with_bits_applied(values: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`values`, conjugated and negated for real as `source` is lazily."""
    values = values.conj_physical() if source.is_conj() else values
    return values.neg() if source.is_neg() else values


def resolved(value: _Value) -> _Value | torch.Tensor:
    if isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg()):
        return with_bits_applied(without_lazy_bits(value), value)
    return value
