"""Computed values, and their passage between PyTorch's memory and XLA's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_weft.compiler.rules.dtypes import numpy_dtype
from torch_weft.graph.layout import Layout
from torch_weft.internals.jax_names import export_dlpack, upload
from torch_weft.internals.torch_names import from_dlpack, restride
from torch_weft.runtime.backend import backend
from torch_weft.runtime.faults import Fault


class Buffer:
    """A value as a JAX array, as a PyTorch tensor, or as both over the same memory.

    The array has the layout's physical shape, so that both forms have the same bytes.
    Conversions must run under `plain_kernels` and `jax.enable_x64`.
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

    def as_array(self) -> jax.Array:
        if self.array is None:
            if self.tensor is None:  # failed work; what reads these zeros inherits the fault
                self.tensor = allocate(self.layout).zero_()
            self.array = _to_array(self.tensor.permute(self.layout.order).contiguous())
            if backend().platform != "cpu":
                self.tensor = None  # a second copy, which nothing needs
        return self.array

    def as_tensor(self) -> torch.Tensor:
        """For reading only. The launch that makes this buffer must have been settled."""
        if self.fault is not None:
            self.fault.throw()
        if self.tensor is None:
            layout = self.layout.packed
            self.tensor = restride(_to_tensor(self.array, layout), layout.shape, layout.strides, 0)
        return self.tensor

    def writable(self) -> "Buffer":
        """This buffer, or a copy if XLA has seen it: a running program may still be reading."""
        tensor = self.as_tensor()
        if self.array is None:
            return self
        return Buffer(self.layout, tensor=allocate(self.layout).copy_(tensor))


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


def _to_array(physical: torch.Tensor) -> jax.Array:
    # A dimension of size 1 may have any stride, from which JAX would infer a layout.
    flat, target = restride(physical, (physical.numel(),), (1,), 0), backend()
    if physical.is_cuda:  # copied, because XLA cannot donate memory that it does not own
        return jnp.copy(jax.dlpack.from_dlpack(flat.view(physical.shape)))
    # Not DLPack: XLA's threads would then wait for the GIL to free it, which at exit aborts.
    host = np.ndarray(physical.shape, numpy_dtype(physical.dtype), flat.view(torch.uint8).numpy())
    return upload(host, target.device, target.sharding)


def _to_tensor(array: jax.Array, layout: Layout) -> torch.Tensor:
    source = backend()
    if not layout.numel:
        return allocate(layout)
    if source.mesh and len(array.sharding.device_set) > 1:
        return _through_host(array, layout).to(source.torch_device)
    if source.platform == "cpu":
        return from_dlpack(export_dlpack(array))
    return torch.from_dlpack(array) if source.shares_memory else _through_host(array, layout)


def _through_host(array: jax.Array, layout: Layout) -> torch.Tensor:
    return torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).view(layout.dtype)
