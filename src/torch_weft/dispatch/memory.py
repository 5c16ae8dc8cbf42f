"""The kernels that allocate, alias and resize. They write only what determinism asks for."""

from collections.abc import Sequence

import torch
import torch.utils.deterministic

from torch_weft.compiler.rules.dtypes import numpy_dtype
from torch_weft.dispatch import views
from torch_weft.dispatch.tensors import (
    blank_tensor,
    cell_of_storage,
    is_weft,
    set_size,
)
from torch_weft.dispatch.transfers import adopt_bytes, check_device
from torch_weft.graph.layout import Layout, layout_for, layout_of, row_major, row_major_strides
from torch_weft.internals.torch_names import (
    OpOverload,
    cpu_kernel,
    plain_functions,
    plain_kernels,
    restride,
)
from torch_weft.scheduling.session import session
from torch_weft.scheduling.tape_keeper import is_deterministic
from torch_weft.types import Kernel

aten = torch.ops.aten
Ints = Sequence[int]


_set_storage = cpu_kernel(aten.set_.source_Storage_storage_offset)


def _layout(
    size: Ints, dtype: torch.dtype | None, memory_format: torch.memory_format | None = None
) -> Layout:
    dtype = dtype or torch.get_default_dtype()
    if memory_format in (None, torch.contiguous_format) and min(size, default=0) >= 0:
        return row_major(size, dtype)
    with plain_kernels():
        return layout_of(torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format))


def _allocate(layout: Layout, device: torch.device | None) -> torch.Tensor:
    check_device(device)
    numpy_dtype(layout.dtype)  # refuses what XLA cannot hold
    if layout.span * layout.dtype.itemsize >> 60:
        raise RuntimeError(f"Storage size calculation overflowed with sizes={list(layout.shape)}")
    with session.lock:
        tensor = blank_tensor(layout)
    if is_deterministic():
        _fill_uninitialized(tensor, 0)
    return tensor


def _fill_uninitialized(tensor: torch.Tensor, start: int) -> None:
    """From this element of the storage on, with what the CPU puts in new memory."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize - start
    if count > 0 and torch.utils.deterministic.fill_uninitialized_memory:  # type: ignore[attr-defined]
        with plain_kernels(), plain_functions():
            filler = torch.empty((), dtype=tensor.dtype, device="cpu").item()
            if start or not layout_of(tensor).is_dense:
                tensor = restride(tensor, (count,), (1,), start - tensor.storage_offset())
            tensor.fill_(filler)


def empty(
    size: Ints,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> torch.Tensor:
    return _allocate(_layout(size, dtype, memory_format), device)


def empty_strided(
    size: Ints,
    stride: Ints,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> torch.Tensor:
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"sizes {size} and strides {stride} do not describe a tensor")
    return _allocate(layout_for(size, stride, dtype or torch.get_default_dtype()), device)


def new_storage(nbytes: int) -> torch.UntypedStorage:
    return empty((nbytes,), dtype=torch.uint8).untyped_storage()


def resize_storage(storage: torch.UntypedStorage, nbytes: int) -> None:
    """In place, so that every view of the storage follows."""
    if nbytes < 0:
        raise RuntimeError(f"a storage cannot have {nbytes} bytes")
    with session.lock:
        session.resize(cell_of_storage(storage), nbytes)
        set_size(storage, nbytes)


def set_storage(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, size: Ints, stride: Ints = ()
) -> torch.Tensor:
    if storage.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on '
            f'different device "{storage.device}". The devices must match.'
        )
    stride = stride or row_major_strides(size)
    if len(stride) == len(size):
        layout = layout_for(size, stride, tensor.dtype)
        needed = (offset + layout.span) * tensor.itemsize
        if layout.numel and needed > storage.nbytes():
            resize_storage(storage, needed)
    _set_storage(tensor, storage, offset, size, stride)
    adopt_bytes(tensor)
    return tensor


def set_whole_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return set_storage(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def set_like(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to one of {tensor.dtype}")
    offset = int(source.storage_offset())
    return set_storage(tensor, source.untyped_storage(), offset, source.shape, source.stride())


def resize_(
    tensor: torch.Tensor, size: Ints, *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    strides = _layout(size, tensor.dtype, memory_format).strides
    storage = tensor.untyped_storage()
    old_count = storage.nbytes() // tensor.itemsize
    set_storage(tensor, storage, int(tensor.storage_offset()), size, strides)
    if is_deterministic():
        _fill_uninitialized(tensor, old_count)
    return tensor


def is_set_to(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    def place(t: torch.Tensor) -> tuple[object, ...]:
        return id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride()

    return is_weft(tensor) and is_weft(other) and place(tensor) == place(other)


KERNELS: dict[OpOverload, Kernel] = {
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty_strided,
    aten._efficientzerotensor.default: lambda size, **options: empty(size, **options).zero_(),
    aten.set_.source_Storage_storage_offset: set_storage,
    aten.set_.source_Storage: set_whole_storage,
    aten.set_.source_Tensor: set_like,
    aten.set_.default: lambda tensor: set_whole_storage(tensor, new_storage(0)),
    aten.resize_.default: resize_,
    aten.is_set_to.default: is_set_to,
    aten.record_stream.default: lambda tensor, stream: None,
    **views.KERNELS,
}
