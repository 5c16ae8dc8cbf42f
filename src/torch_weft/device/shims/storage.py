"""Guards the storage methods that would allocate on the device or read a fake address.

A Python device has no allocator, and its storages have no memory: unpatched, these segfault.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_weft.device.memory import new_storage, resize_storage
from torch_weft.device.tensors import DEVICE, DEVICE_TYPE
from torch_weft.device.transfers import read_with
from torch_weft.runtime.backend import backend

_Storage: Any = torch.UntypedStorage


def patch(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method for weft objects. The replacement gets the original first."""

    def apply(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.device.type == DEVICE_TYPE:
                return replacement(original, self, *args, **kwargs)
            return original(self, *args, **kwargs)

        setattr(owner, name, method)

    return apply


def _as_bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage)


def _install_constructor() -> None:
    original = _Storage.__new__

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != DEVICE_TYPE:
            return original(cls, *args, **kwargs)
        if not args or isinstance(args[0], int):
            return new_storage(args[0] if args else 0)
        return torch.tensor(args[0], dtype=torch.uint8, device=DEVICE).untyped_storage()

    _Storage.__new__ = staticmethod(construct)


def install() -> None:
    _install_constructor()

    @patch(_Storage, "new")
    def new(_: Any, storage: Any) -> Any:
        return new_storage(0)

    @patch(_Storage, "resize_")
    def resize_(_: Any, storage: Any, nbytes: int) -> Any:
        resize_storage(storage, nbytes)
        return storage

    @patch(_Storage, "_byteswap")
    def byteswap(_: Any, storage: Any, element_size: int) -> None:
        elements = _as_bytes(storage).view(-1, element_size)
        elements.copy_(elements.flip(1))

    @patch(_Storage, "_write_file")
    def write_file(original: Any, storage: Any, *args: Any) -> None:
        original(storage.cpu(), *args)

    @patch(_Storage, "_set_from_file")
    def set_from_file(original: Any, storage: Any, *args: Any) -> Any:
        return storage.copy_(original(_Storage(storage.nbytes()), *args))

    @patch(torch.Tensor, "__dlpack__")
    def export(original: Any, tensor: torch.Tensor, **options: Any) -> Any:
        if tensor.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        if options.get("copy") is False:
            raise BufferError("a weft tensor is exported as a copy: its memory is not writable")
        return original(read_with([tensor], torch.clone)[0], **options)

    @patch(torch.Tensor, "__dlpack_device__")
    def export_device(original: Any, tensor: torch.Tensor) -> Any:
        return original(torch.empty(0, device=backend().torch_device))
