"""Attention's two operators for CUDA tensors. PyTorch has them for the CPU alone.

Without these, cold code would compile a program for each length, so `generate()` at each token.
"""

import math

import torch
from torch import Tensor

from torch_weft.compiler.rules.dtypes import widen_tensor


def _widened(x: Tensor, heads: int) -> Tensor:
    wide = widen_tensor(x)
    return wide if x.shape[1] == heads else wide.repeat_interleave(heads // x.shape[1], 1)


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    scores = (query @ key.mT).mul_(scale)
    if mask is not None:
        scores += mask
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
        scores.masked_fill_(later, -math.inf)
    return scores


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (_widened(x, query.shape[1]) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(q, k, is_causal, attn_mask, scale)
    peak = scores.amax(-1, keepdim=True)
    peak.masked_fill_(peak == -math.inf, 0)  # a row that is masked whole gives zeros
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
    total.masked_fill_(total == 0, 1)
    return torch.empty_like(query).copy_(scores @ v / total), (peak + total.log()).squeeze(-1)


def gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_total: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    g, q, k, v, out = (_widened(x, query.shape[1]) for x in (grad, query, key, value, result))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    weights = _scores(q, k, is_causal, attn_mask, scale).sub_(log_total[..., None]).exp_()
    grad_scores = (g @ v.mT).sub_((g * out).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
    found = grad_scores @ k, grad_scores.mT @ q, weights.mT @ g
    return tuple(
        torch.empty_like(x).copy_(each.unflatten(1, (x.shape[1], -1)).sum(2))
        for x, each in zip((query, key, value), found, strict=True)
    )


KERNELS = {
    "_scaled_dot_product_flash_attention_for_cpu": attend,
    "_scaled_dot_product_flash_attention_for_cpu_backward": gradients,
}
