"""The dtypes that CUDA's kernels take and the CPU's refuse.

Libraries follow their CUDA path on any device that is not the CPU. Such a call is made in a wider
dtype, so that every speed has a kernel for it.
"""

from typing import Any

import torch

from torch_weft.internals.torch_names import OpOverload, pytree
from torch_weft.types import Kernel

aten = torch.ops.aten

_HALVES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
WIDER: dict[OpOverload, dict[torch.dtype, torch.dtype]] = {
    aten.histc.default: dict.fromkeys(_INTEGERS, torch.float64),
    **{op.default: {torch.bool: torch.uint8} for op in (aten.abs, aten.trace)},
    **{
        op.default: _HALVES
        for op in (
            aten._upsample_bicubic2d_aa,
            aten._upsample_bicubic2d_aa_backward,
            aten._upsample_bilinear2d_aa,
            aten._upsample_bilinear2d_aa_backward,
            aten.avg_pool3d,
            aten.avg_pool3d_backward,
            aten.multi_margin_loss,
            aten.multi_margin_loss_backward,
            aten.multilabel_margin_loss_backward,
            aten.multilabel_margin_loss_forward,
        )
    },
}


def widening(op: OpOverload, kernel: Kernel) -> Kernel:
    wider = WIDER[op]

    def widened(first: torch.Tensor, *args: object, **kwargs: object) -> object:
        if (narrow := first.dtype) not in wider:
            return kernel(first, *args, **kwargs)
        wide = wider[narrow]
        return _converted(kernel(*_converted((first, *args), narrow, wide), **kwargs), wide, narrow)

    return widened


def _converted(nest: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, nest)
