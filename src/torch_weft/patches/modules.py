"""Lets `module.to` keep its Parameters, and so its tied weights, as it does with CUDA."""

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.patches import registry


@registry.override(
    "_has_compatible_shallow_copy_type",
    registry.DEVICE_KEYS,
    "`module.to` keeps its Parameters, and so its tied weights, only for a fixed list of devices.",
)
def _may_share_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    devices = {tensor.device.type, source.device.type}
    return devices <= {"cpu", DEVICE_TYPE} and tensor.layout == source.layout
