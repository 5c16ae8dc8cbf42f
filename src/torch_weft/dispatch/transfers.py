"""Copies between the device and the host."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torch_weft.diagnostics.meter import Kind
from torch_weft.diagnostics.sampling import sampler
from torch_weft.diagnostics.timing import uncounted_time
from torch_weft.dispatch.tensors import (
    DEVICE,
    cell_of,
    is_weft,
    locate,
    resolved,
    tensor_over,
    with_bits_applied,
    without_lazy_bits,
)
from torch_weft.graph.layout import Layout, layout_of
from torch_weft.graph.tape import Cell
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.runtime.backend import backend
from torch_weft.runtime.buffers import Buffer, allocate, view_of
from torch_weft.scheduling.session import session
from torch_weft.types import Kernel, Scalar

_Result = TypeVar("_Result")


def upload(source: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A weft tensor with a copy of `source`, taken now: the user may write to it next."""
    with session.lock, plain_kernels():
        backend()
        session.before_upload(layout.nbytes)
        start = uncounted_time()
        copy = allocate(layout).copy_(without_lazy_bits(source)) if layout.numel else None
        sampler.note_call(Kind.COPY, uncounted_time() - start)
        copy = None if copy is None else with_bits_applied(copy, source)
        buffer = None if copy is None else Buffer(layout, tensor=copy)
        cell = Cell(layout, None, buffer)
        session.note_upload(cell)
        return tensor_over(cell, layout)


def read_with(
    tensors: Sequence[torch.Tensor], consume: Callable[[torch.Tensor], _Result]
) -> list[_Result]:
    """Compute `tensors` with one cut, and apply `consume` to a read-only view of each value."""
    with session.lock:
        if stand_in := session.stand_in:
            return [consume(stand_in(tensor)) for tensor in tensors]
        tensors = [_worth_transferring(resolved(tensor)) for tensor in tensors]
        locations = [locate(tensor) for tensor in tensors]
        session.compute([cell for cell, _, _ in locations])
        sampler.note_call(Kind.READ)
        start = uncounted_time()
        with plain_kernels():
            if not backend().shares_memory:
                for cell, _, _ in locations:
                    if cell.buffer is not None and cell.buffer.array is not None:
                        cell.buffer.array.copy_to_host_async()
            views = [_view(*location) for location in locations]
        results = [consume(view) for view in views]
        sampler.note_call(Kind.COPY, uncounted_time() - start)
        return results


def _worth_transferring(tensor: torch.Tensor) -> torch.Tensor:
    """Where a read crosses a bus, a small part of a large storage is cut out first."""
    is_small_part = cell_of(tensor).layout.nbytes > max(4 * tensor.nbytes, 1 << 20)
    return tensor.clone() if is_small_part and not backend().shares_memory else tensor


def _view(cell: Cell, layout: Layout, offset: int) -> torch.Tensor:
    if cell.buffer is None or not layout.numel:
        return allocate(layout).zero_()
    return view_of(cell.buffer.as_tensor(), layout, offset)


def item(tensor: torch.Tensor) -> complex:
    if tensor.numel() != 1:
        raise RuntimeError(f"a Tensor with {tensor.numel()} elements cannot be converted to Scalar")
    if session.is_capturing and (answer := session.answer(tensor)) is not None:
        return answer
    with plain_kernels():
        return read_with([tensor], torch.Tensor.item)[0]


def copying_kernel(copy_on_device: Kernel) -> Kernel:
    def copy_(
        destination: torch.Tensor, source: torch.Tensor | Scalar, non_blocking: bool = False
    ) -> torch.Tensor:
        if not isinstance(source, torch.Tensor):
            return destination.fill_(source)
        if not is_weft(destination):
            read_with([source], destination.copy_)
            return destination
        target = destination
        if destination.is_conj() or destination.is_neg():
            source, target = with_bits_applied(source, destination), without_lazy_bits(destination)
        if is_weft(source):
            copy_on_device(target, resolved(source))
        elif not _replace_contents(target, source):
            copy_on_device(target, upload(source, layout_of(source).packed))
        return destination

    return copy_


def _replace_contents(destination: torch.Tensor, source: torch.Tensor) -> bool:
    """Upload straight into a storage that `destination` covers, if the tape has no stake in it."""
    with session.lock:
        cell, layout, _ = locate(destination)
        is_whole = layout.is_dense and layout.nbytes == cell.layout.nbytes
        is_free = cell.slot is None and not session.is_capturing
        if not (is_whole and is_free and source.shape == destination.shape):
            return False
        session.move(cell_of(upload(source, layout)), cell)
        return True


def adopt_bytes(tensor: torch.Tensor) -> None:
    """Give a storage of raw bytes, as loading or `deepcopy` makes, the layout of its tensor.

    Otherwise every read would be a bitcast, and a resumed run would compile other programs.
    """
    with session.lock:
        cell, layout = cell_of(tensor), layout_of(tensor)
        is_whole = layout.is_dense and layout.numel and layout.nbytes == cell.layout.nbytes
        if not is_whole or not (cell.layout.dtype == torch.uint8 != layout.dtype):
            return
        raw = cell.buffer
        if cell.is_pending:
            with plain_kernels():
                copy = cell_of(tensor.clone())
            session.move(copy, cell)
        elif cell.slot is None and raw and raw.array is None and raw.tensor is not None:
            with plain_kernels():
                typed = view_of(raw.tensor, layout, 0)
            cell.hold(Buffer(layout, tensor=typed))


def converting_kernel(convert_on_device: Kernel) -> Kernel:
    def _to_copy(source: torch.Tensor, **options: Any) -> torch.Tensor:
        device = options.pop("device", None) or source.device
        dtype = options.get("dtype") or source.dtype
        memory_format = options.get("memory_format") or torch.preserve_format
        if options.get("layout") not in (None, torch.strided):
            raise RuntimeError(f"to() cannot change the layout to {options['layout']}")
        check_device(device)
        if is_weft(source) and device.type == DEVICE.type:
            return convert_on_device(resolved(source), dtype=dtype, memory_format=memory_format)
        result = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format)
        if device.type == DEVICE.type:
            return upload(source, layout_of(result))
        return result if result.is_meta else result.copy_(source)

    return _to_copy


def check_device(device: torch.device | None) -> None:
    if device is None or device.type != DEVICE.type or device.index in (None, 0):
        return
    # Under torchrun, a script names its one device by its local rank.
    if str(device.index) != os.environ.get("LOCAL_RANK"):
        raise RuntimeError(f"invalid device {device}: a process has one weft device, {DEVICE}")
