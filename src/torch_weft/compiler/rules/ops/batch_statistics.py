"""The steps of batch normalisation that `SyncBatchNorm` calls between its collectives.

PyTorch has them on accelerators only, so they are composites.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_weft.compiler.rules.dtypes import widen_tensor
from torch_weft.compiler.rules.table import aten, composite


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(x: Tensor, vector: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the distances from a rough mean is its error."""
    x = widen_tensor(x)
    rough = x.mean(_other_dims(x))
    variance, error = torch.var_mean(x - _per_channel(x, rough), _other_dims(x), correction=0)
    return rough + error.nan_to_num(0, 0, 0), variance


def _update(
    running: Sequence[Tensor | None],
    mean: Tensor,
    variance: Tensor,
    count: Tensor | int,
    momentum: float,
) -> None:
    for old, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
        if old is not None:
            old.copy_(momentum * new + (1 - momentum) * old)


@composite(aten.batch_norm_stats.default, probe=False)
def statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean, variance = _moments(x)
    return mean, (variance + eps).rsqrt()


@composite(aten.batch_norm_update_stats.default)
def update_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    mean, variance = _moments(x)
    _update((running_mean, running_var), mean, variance, x.numel() // x.shape[1], momentum)
    dtype = (x if running_mean is None else running_mean).dtype
    return mean.to(dtype), variance.to(dtype)


@composite(aten.batch_norm_gather_stats_with_counts.default, probe=False)
@composite(aten.batch_norm_gather_stats.default, probe=False)
def gather_statistics(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """`means` and `scales` have a row for each process."""
    if not isinstance(counts, Tensor):
        counts = means.new_full((len(means),), counts)
    counts = counts.to(means.dtype)[:, None]
    count = counts.sum()
    rough = (means * counts).sum(0) / count
    error = ((means - rough) * counts).sum(0) / count
    mean = rough + error
    spreads = (scales.pow(-2) - eps).clamp_min(0) + (means - rough - error).square()
    variance = torch.where(counts > 0, spreads * counts, 0).sum(0) / count
    _update((running_mean, running_var), mean, variance, count, momentum)
    return mean, (variance + eps).rsqrt()


@composite(aten.batch_norm_elemt.default, probe=False)
def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, eps: float
) -> Tensor:
    gain = scale if weight is None else scale * weight
    result = (x - _per_channel(x, mean)) * _per_channel(x, gain)
    return (result if bias is None else result + _per_channel(x, bias)).to(x.dtype)


@composite(aten.batch_norm_backward_reduce.default, probe=False)
def gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    total = widen_tensor(grad).sum(_other_dims(x))
    along = (grad * (x - _per_channel(x, mean))).sum(_other_dims(x))
    dtype = (mean if weight is None else weight).dtype
    results = total, along, (along * scale).to(dtype), total.to(dtype)
    return tuple(r if w else None for r, w in zip(results, (wanted[0], *wanted), strict=True))


@composite(aten.batch_norm_backward_elemt.default, probe=False)
def input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    total: Tensor,
    along: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    vectors = mean, total / count, along * scale.square() / count
    mean, offset, slope = (_per_channel(x, vector) for vector in vectors)
    gain = _per_channel(x, scale if weight is None else scale * weight)
    return ((grad - offset - (x - mean) * slope) * gain).to(x.dtype)
