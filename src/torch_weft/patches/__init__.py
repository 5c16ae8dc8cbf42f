"""Patches to PyTorch, each with its reason. None changes anything for other devices' tensors."""

import torch

from torch_weft.device import autocast
from torch_weft.patches import (
    accelerator,
    autograd,
    checkpoint,
    default_dtype,
    dlpack,
    grad_scaler,
    libraries,
    modules,
    pinning,
    raw_pointers,
    storage,
)


def install(aten: torch.library.Library) -> None:
    accelerator.install()
    autocast.install(aten)
    autograd.install()
    default_dtype.install()
    checkpoint.install()
    dlpack.install()
    grad_scaler.install()
    libraries.install()
    modules.install(aten)
    pinning.install(aten)
    raw_pointers.install(aten)
    storage.install(aten)
