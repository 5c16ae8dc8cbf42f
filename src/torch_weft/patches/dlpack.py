"""DLPack, which would hand out a storage's fake address."""

import weakref
from typing import TypeGuard

import torch
import torch.utils.dlpack

from torch_weft.dispatch.tensors import DEVICE, is_weft
from torch_weft.dispatch.transfers import read_with
from torch_weft.patches import registry
from torch_weft.patches.registry import Original
from torch_weft.patches.storage import for_weft
from torch_weft.runtime.backend import backend

_FAKE_ADDRESS = "It would hand out an address that has no memory behind it."
# The storage of each exported copy that is still alive, by its address.
_exported = weakref.WeakValueDictionary[int, torch.UntypedStorage]()


def _is_weft_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and is_weft(value)


def _copy_to_export(tensor: torch.Tensor) -> torch.Tensor:
    [copy] = read_with([tensor.detach()], torch.clone)
    if copy.numel():
        _exported[copy.data_ptr()] = copy.untyped_storage()
    return copy


@for_weft("torch.Tensor.__dlpack__", _FAKE_ADDRESS)
def _export(original: Original, tensor: torch.Tensor, **options: object) -> object:
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if options.get("copy") is False:
        raise BufferError("a weft tensor is exported as a copy: its memory is not writable")
    return original(_copy_to_export(tensor), **options)


@for_weft("torch.Tensor.__dlpack_device__", "It must name the device of the exported copy.")
def _export_device(original: Original, tensor: torch.Tensor) -> object:
    return original(torch.empty(0, device=backend().torch_device))


@registry.wrap("torch.utils.dlpack.to_dlpack", _FAKE_ADDRESS)
def _to_dlpack(original: Original, data: object, *args: object, **kwargs: object) -> object:
    if _is_weft_tensor(data):
        data = _copy_to_export(data)
    return original(data, *args, **kwargs)


@registry.wrap("torch.utils.dlpack.from_dlpack", "A weft tensor would come back on another device.")
def _from_dlpack(
    original: Original,
    ext_tensor: object,
    *,
    device: torch.device | str | int | None = None,
    copy: bool | None = None,
) -> object:
    stays = device is None or torch.device(device).type == DEVICE.type
    if _is_weft_tensor(ext_tensor) and stays and not ext_tensor.requires_grad:
        return ext_tensor.detach().to(device, copy=bool(copy))  # an alias, as on CUDA
    if stays and type(ext_tensor).__name__ == "PyCapsule":
        found = original(ext_tensor)
        assert isinstance(found, torch.Tensor)
        is_ours = found.data_ptr() in _exported
        return found.to(DEVICE if is_ours else device, copy=bool(copy))
    return original(ext_tensor, device=device, copy=copy)


@registry.replace("torch.to_dlpack", "Another name for `torch.utils.dlpack.to_dlpack`.")
def _share_to_dlpack(_: object) -> object:
    return torch.utils.dlpack.to_dlpack


@registry.replace("torch.from_dlpack", "Another name for `torch.utils.dlpack.from_dlpack`.")
def _share_from_dlpack(_: object) -> object:
    return torch.utils.dlpack.from_dlpack
