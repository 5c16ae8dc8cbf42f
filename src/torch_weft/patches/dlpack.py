"""DLPack, which would hand out a storage's fake address."""

import functools
from typing import Any

import torch
import torch.utils.dlpack

from torch_weft.dispatch.tensors import DEVICE, is_weft
from torch_weft.dispatch.transfers import read_with
from torch_weft.patches.storage import patch
from torch_weft.runtime.backend import backend


def _is_weft_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_weft(value)


def install() -> None:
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

    to_capsule, from_object = torch.to_dlpack, torch.from_dlpack

    @functools.wraps(to_capsule)
    def to_dlpack(data: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_weft_tensor(data):
            data = read_with([data.detach()], torch.clone)[0]
        return to_capsule(data, *args, **kwargs)

    @functools.wraps(from_object)
    def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Any:
        stays = device is None or torch.device(device).type == DEVICE.type
        if _is_weft_tensor(ext_tensor) and stays and not ext_tensor.requires_grad:
            return ext_tensor.detach().to(device, copy=bool(copy))  # an alias, as on CUDA
        return from_object(ext_tensor, device=device, copy=copy)

    for owner in (torch, torch.utils.dlpack):
        vars(owner).update(to_dlpack=to_dlpack, from_dlpack=from_dlpack)
