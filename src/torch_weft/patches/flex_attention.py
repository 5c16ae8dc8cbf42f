"""`flex_attention`, as PyTorch's plain formula, which autograd then differentiates."""

import sys

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE, is_weft
from torch_weft.internals.ecosystem_names import DispatchKey
from torch_weft.patches import registry

_MODULE = "torch.nn.attention.flex_attention"
_ON_IMPORT = f"import {_MODULE}"


@registry.replace(f"{_MODULE}._validate_device", "It has a fixed list of devices.", when=_ON_IMPORT)
def _accepting_the_device(original: registry.Original) -> registry.Original:
    def validate(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if not is_weft(query):
            original(query, key, value)

    return validate


@registry.change(
    "torch.ops.higher_order.flex_attention: AutocastPrivateUse1, AutogradPrivateUse1",
    "It has no autocast here, and its own gradient would trace the score function at every call.",
    when=_ON_IMPORT,
)
def _add_kernels() -> None:
    operators = sys.modules["torch._higher_order_ops.flex_attention"]

    @operators.flex_attention.py_impl(DispatchKey.AutocastPrivateUse1)
    def narrowed(*args: torch.Tensor) -> object:
        dtype = torch.get_autocast_dtype(DEVICE_TYPE)
        operands = (x if x.dtype == torch.float64 else x.to(dtype) for x in args[:3])
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return operators.flex_attention(*operands, *args[3:])

    operators.flex_attention.py_impl(DispatchKey.AutogradPrivateUse1)(operators.sdpa_dense)
