"""`GradScaler`'s overflow check and scale update."""

from collections.abc import Sequence

import torch

from torch_weft.compiler.rules.dtypes import widen_tensor
from torch_weft.compiler.rules.table import aten, composite


@composite(aten._amp_foreach_non_finite_check_and_unscale_.default)
def check_and_unscale_(
    gradients: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor
) -> None:
    for gradient in gradients:
        # Zero times a finite number is zero, and times any other is NaN.
        found_inf.masked_fill_((gradient * 0).sum().isnan(), 1)
        gradient.copy_(widen_tensor(gradient) * inverse_scale.reshape(()))


@composite(aten._amp_update_scale_.default)
def update_scale_(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    found_inf: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> torch.Tensor:
    overflowed = found_inf.reshape(()) != 0
    count = good_steps.reshape(()) + 1
    is_due, grown = count == interval, scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    good_steps.copy_(count.masked_fill(overflowed | is_due, 0))
    return scale.copy_(torch.where(overflowed, scale * backoff, kept))
