"""`torch.weft.amp`, as `torch.cuda.amp` is for CUDA."""

import functools
from typing import Any

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type=DEVICE_TYPE)
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type=DEVICE_TYPE)


def autocast(
    enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast(DEVICE_TYPE, dtype, enabled, cache_enabled)


def GradScaler(*args: Any, **kwargs: Any) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(DEVICE_TYPE, *args, **kwargs)
