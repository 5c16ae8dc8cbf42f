"""Lets `module.to` keep its Parameters, and so its tied weights, as it does with CUDA.

PyTorch keeps a Parameter only if `.data` may be assigned across the two devices, and its list of
such devices is fixed.
"""

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE


def _may_share_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    devices = {tensor.device.type, source.device.type}
    return devices <= {"cpu", DEVICE_TYPE} and tensor.layout == source.layout


def install(aten: torch.library.Library) -> None:
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _may_share_data, key)
