"""Patches to PyTorch, each with its reason. None changes anything for other devices' tensors."""

import torch

from torch_weft.device import autocast
from torch_weft.device.shims import (
    accelerator,
    autograd,
    checkpoint,
    exchange,
    grad_scaler,
    modules,
    pinning,
    storage,
)


def install(aten: torch.library.Library) -> None:
    accelerator.install()
    autocast.install(aten)
    autograd.install()
    checkpoint.install()
    exchange.install()
    grad_scaler.install()
    modules.install(aten)
    pinning.install(aten)
    storage.install(aten)
