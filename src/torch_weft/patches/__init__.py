"""Changes to PyTorch and other libraries. Each is declared in `registry`, and made through it."""

import torch

from torch_weft.device import autocast
from torch_weft.patches import (
    accelerator,
    autograd,
    checkpoint,
    default_dtype,
    dlpack,
    grad_scaler,
    internal,
    libraries,
    modules,
    pinning,
    raw_pointers,
    registry,
    storage,
)


def install(aten: torch.library.Library) -> None:
    autocast.install(aten)
    autograd.install()
    default_dtype.install()
    checkpoint.install()
    for module in (
        accelerator,
        dlpack,
        grad_scaler,
        internal,
        libraries,
        modules,
        pinning,
        raw_pointers,
        storage,
    ):
        registry.apply(module.__name__)
