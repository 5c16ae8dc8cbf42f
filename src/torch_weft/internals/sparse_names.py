"""PyTorch's private names for sparse tensors."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_weft.internals.torch_names import OpOverload
from torch_weft.types import Kernel

_C: Any = torch._C


def operators_for(dispatch_key: str) -> Iterator[OpOverload]:
    """The ATen operators that have a kernel under a key. No public function lists them."""
    for qualified in _C._dispatch_get_registrations_for_dispatch_key(dispatch_key):
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def borrowed_kernel(op: OpOverload, dispatch_key: str) -> Kernel:
    """Another backend's kernel. Calling one takes a key set, which has no public constructor."""
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, dispatch_key))
    return functools.partial(torch.library.get_kernel(op, dispatch_key).call_boxed, keys)


def parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values. The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def from_parts(
    indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int], is_coalesced: bool
) -> torch.Tensor:
    """Unlike the public constructor, it never reads the indices to check them."""
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices),
        values.ndim - 1,
        shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=is_coalesced,
    )
