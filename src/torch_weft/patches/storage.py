"""Guards the storage methods that would allocate on the device or read a fake address.

A Python device has no allocator, and its storages have no memory: unpatched, these segfault.
"""

import functools
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from torch_weft.dispatch.memory import new_storage, resize_storage
from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE
from torch_weft.dispatch.transfers import check_device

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


def _from_bytes(values: Any) -> Any:
    return torch.tensor(values, dtype=torch.uint8, device=DEVICE).untyped_storage()


def _install_constructor() -> None:
    original = _Storage.__new__

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != DEVICE_TYPE:
            return original(cls, *args, **kwargs)
        check_device(torch.device(device))
        if not args or isinstance(args[0], int):
            return new_storage(args[0] if args else 0)
        return _from_bytes(args[0])

    _Storage.__new__ = staticmethod(construct)


def _reduce_for_another_process(storage: Any) -> Any:
    """By value. The error from trying to share it would be lost in a queue's thread, and hang."""
    if storage.device.type != DEVICE_TYPE:
        return reduce_storage(storage)
    return _from_bytes, (_as_bytes(storage).numpy(force=True),)


def install(aten: torch.library.Library) -> None:
    _install_constructor()
    ForkingPickler.register(_Storage, _reduce_for_another_process)
    aten.impl("_lazy_clone", torch.clone, "PrivateUse1")  # copy-on-write needs an allocator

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

    @patch(_Storage, "resizable")
    def resizable(_: Any, storage: Any) -> bool:
        return True

    @patch(_Storage, "__getitem__")
    def get_item(original: Any, storage: Any, index: Any) -> Any:
        if isinstance(index, slice):
            raise NotImplementedError("a weft storage cannot be sliced: slice a tensor over it")
        return original(storage, index)

    @patch(_Storage, "to")
    def to(original: Any, storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
        return original(storage, device=device)  # a non-blocking copy would allocate pinned memory

    @patch(_Storage, "share_memory_")
    def share_memory_(_: Any, storage: Any) -> Any:
        warnings.warn("weft memory cannot be shared: another process gets a copy", stacklevel=4)
        return storage
