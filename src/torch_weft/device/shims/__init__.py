"""Patches to PyTorch, each with its reason. None changes anything for other devices' tensors."""

import torch

from torch_weft.device.shims import autograd, modules, storage


def install(aten: torch.library.Library) -> None:
    autograd.install()
    modules.install(aten)
    storage.install()
