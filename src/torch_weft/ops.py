"""Operators that PyTorch itself does not have."""

from torch_weft.device.detection import nms, nms_padded

__all__ = ["nms", "nms_padded"]
