"""Lets pinning succeed. A Python device has no pinned allocator, and an upload needs none.

So a pinned tensor is an ordinary copy with a mark on its storage.
"""

import functools
from typing import Any

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE


def _pin(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    copy = tensor.clone()
    copy.untyped_storage().weft_is_pinned = True  # type: ignore[attr-defined]
    return copy


def _is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), "weft_is_pinned")


def _offload_without_pinning() -> None:
    """`save_on_cpu` calls `torch.empty(pin_memory=True)`, which no kernel of ours sees."""
    hooks: Any = torch.autograd.graph.save_on_cpu
    original = hooks.__init__

    @functools.wraps(original)
    def initialize(self: Any, pin_memory: bool = False, device_type: str = "cuda") -> None:
        original(self, pin_memory and device_type != DEVICE_TYPE, device_type)

    hooks.__init__ = initialize


def install(aten: torch.library.Library) -> None:
    aten.impl("_pin_memory", _pin, "CPU")
    aten.impl("is_pinned", _is_pinned, "CPU")
    _offload_without_pinning()
