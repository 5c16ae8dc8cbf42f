"""Computed values, and their passage between PyTorch's memory and XLA's."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_weft.graph.layout import Layout
from torch_weft.internals.lazy_jax import jax
from torch_weft.internals.torch_names import restride
from torch_weft.platforms.base import through_host
from torch_weft.runtime.backend import backend
from torch_weft.runtime.faults import Fault
from torch_weft.runtime.front import front

fault_of = operator.attrgetter("fault")


class Buffer:
    """A value as a JAX array, as a PyTorch tensor, or as both over the same memory.

    The array has the layout's physical shape, so that both forms have the same bytes.
    Conversions must run under `plain_kernels`, and that to an array under `jax.enable_x64`.
    """

    __slots__ = ("array", "fault", "layout", "tensor")

    def __init__(
        self,
        layout: Layout,
        array: Any = None,
        tensor: torch.Tensor | None = None,
        fault: Fault | None = None,
    ) -> None:
        self.layout = layout
        self.array = array
        self.tensor = tensor
        self.fault = fault

    def as_array(self, is_donated: bool = False) -> jax.Array:
        if self.array is None:
            if self.tensor is None:  # failed work; what reads these zeros inherits the fault
                self.tensor = allocate(self.layout).zero_()
            physical, running = self.tensor.permute(self.layout.order).contiguous(), backend()
            platform = running.platform
            to_array = platform.to_donatable_array if is_donated else platform.to_array
            self.array = to_array(physical, running.device, running.sharding)
            if is_donated or not running.shares_memory:
                self.tensor = None  # a second copy, which nothing needs
        return self.array

    def prepare_donation(self) -> None:
        """For a buffer that PyTorch owns or has a view of."""
        running = backend()
        if running.shares_memory and not running.platform.is_host:
            self.array = None  # only the CPU's client copies such memory by itself
        self.as_array(is_donated=True)
        self.tensor = None

    def as_tensor(self) -> torch.Tensor:
        """For reading only. The launch that makes this buffer must have been settled."""
        if self.fault is not None:
            self.fault.throw()
        if self.tensor is None:
            layout = self.layout.packed
            self.tensor = restride(_to_tensor(self.array, layout), layout.shape, layout.strides, 0)
        return self.tensor

    def shorten(self, layout: Layout) -> None:
        """From now on, a flat buffer holds only a value of `layout`, at its start."""
        self.__class__, self.layout = PaddedBuffer, layout
        if self.tensor is not None:
            self.tensor = restride(self.tensor, layout.shape, layout.packed.strides, 0)

    def writable(self) -> Buffer:
        """This buffer, or a copy if XLA has seen it: a running program may still be reading."""
        tensor = self.as_tensor()
        if self.array is None:
            return self
        return Buffer(self.layout, tensor=allocate(self.layout).copy_(tensor))


class PaddedBuffer(Buffer):
    """Its array may be flat and longer than the value, as a padded graph's program has left it."""

    __slots__ = ()

    def as_array(self, is_donated: bool = False) -> jax.Array:
        if self.array is not None and self.array.shape != self.layout.physical_shape:
            running, shape = backend(), self.layout.physical_shape
            self.array = running.platform.resized(
                self.array, shape, running.device, running.sharding
            )
            self.tensor = None
        return super().as_array(is_donated)


def buffers_over(layouts: Sequence[Layout], arrays: list[Any]) -> list[Buffer]:
    return (
        front.buffers_over(list(layouts), arrays) if front else list(map(Buffer, layouts, arrays))
    )


def allocate(layout: Layout) -> torch.Tensor:
    layout = layout.packed
    device = backend().torch_device
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)


def view_of(storage: torch.Tensor, view: Layout, offset: int) -> torch.Tensor:
    """The elements that a weft tensor with this layout and offset has in `storage`."""
    if view.dtype == storage.dtype:
        return restride(storage, view.shape, view.strides, offset)
    typed = torch.empty(0, dtype=view.dtype, device=storage.device)
    return typed.set_(storage.untyped_storage(), offset, view.shape, view.strides)


def _to_tensor(array: jax.Array, layout: Layout) -> torch.Tensor:
    source = backend()
    if not layout.numel:
        return allocate(layout)
    if source.mesh and len(array.sharding.device_set) > 1:
        with jax.enable_x64(True):
            return through_host(array, layout.dtype).to(source.torch_device)
    return source.platform.to_tensor(array, layout.dtype)
