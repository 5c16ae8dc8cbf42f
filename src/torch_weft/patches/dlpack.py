"""DLPack, which would hand out a storage's fake address."""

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


def _is_weft_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and is_weft(value)


@for_weft("torch.Tensor.__dlpack__", _FAKE_ADDRESS)
def _export(original: Original, tensor: torch.Tensor, **options: object) -> object:
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if options.get("copy") is False:
        raise BufferError("a weft tensor is exported as a copy: its memory is not writable")
    return original(read_with([tensor], torch.clone)[0], **options)


@for_weft("torch.Tensor.__dlpack_device__", "It must name the device of the exported copy.")
def _export_device(original: Original, tensor: torch.Tensor) -> object:
    return original(torch.empty(0, device=backend().torch_device))


@registry.wrap("torch.utils.dlpack.to_dlpack", _FAKE_ADDRESS)
def _to_dlpack(original: Original, data: object, *args: object, **kwargs: object) -> object:
    if _is_weft_tensor(data):
        data = read_with([data.detach()], torch.clone)[0]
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
    return original(ext_tensor, device=device, copy=copy)


@registry.replace("torch.to_dlpack", "Another name for `torch.utils.dlpack.to_dlpack`.")
def _share_to_dlpack(_: object) -> object:
    return torch.utils.dlpack.to_dlpack


@registry.replace("torch.from_dlpack", "Another name for `torch.utils.dlpack.from_dlpack`.")
def _share_from_dlpack(_: object) -> object:
    return torch.utils.dlpack.from_dlpack
