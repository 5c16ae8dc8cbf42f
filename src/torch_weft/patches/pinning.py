"""Lets pinning succeed. A Python device has no pinned allocator, and an upload needs none.

So a pinned tensor is an ordinary copy with a mark on its storage.
"""

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.patches import registry


def mark_as_pinned(tensor: torch.Tensor) -> torch.Tensor:
    tensor.untyped_storage().weft_is_pinned = True  # type: ignore[attr-defined]
    return tensor


@registry.override("_pin_memory", ["CPU"], "It needs a pinned allocator, and the device has none.")
def _pin(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return mark_as_pinned(tensor.clone())


@registry.override("is_pinned", ["CPU"], "It must know the tensors that `pin_memory` has marked.")
def _is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    return hasattr(tensor.untyped_storage(), "weft_is_pinned")


@registry.wrap(
    "torch.autograd.graph.save_on_cpu.__init__",
    "It would call `torch.empty(pin_memory=True)`, which needs a pinned allocator.",
)
def _offload_without_pinning(
    original: registry.Original, hooks: object, pin_memory: bool = False, device_type: str = "cuda"
) -> None:
    original(hooks, pin_memory and device_type != DEVICE_TYPE, device_type)
