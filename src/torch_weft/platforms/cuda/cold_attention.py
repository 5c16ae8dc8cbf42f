"""Attention's two operators for CUDA tensors. PyTorch has them for the CPU alone.

Without these, cold code would compile a program for each length, so `generate()` at each token.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_weft.compiler.rules.dtypes import widen_tensor

_MOST_SCORES = 1 << 20  # at a time, for each head


def _widened(x: Tensor, heads: int) -> Tensor:
    wide = widen_tensor(x)
    return wide if x.shape[1] == heads else wide.repeat_interleave(heads // x.shape[1], 1)


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    """For one block of queries at a time, so that long sequences need little memory."""
    queries, keys = query.shape[2], key.shape[2]
    size = max(_MOST_SCORES // keys, 1)
    for first in range(0, queries, size):
        rows = slice(first, first + size)
        scores = (query[:, :, rows] @ key.mT).mul_(scale)
        if mask is not None:
            scores += mask.expand(*mask.shape[:-2], queries, keys)[..., rows, :]
        if is_causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores.masked_fill_(later.triu_(first + 1), -math.inf)
        yield rows, scores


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
    result, log_total = torch.empty_like(query), q.new_empty(q.shape[:3])
    for rows, scores in _scores(q, k, is_causal, attn_mask, scale):
        peak = scores.amax(-1, keepdim=True)
        peak.masked_fill_(peak == -math.inf, 0)  # a row that is masked whole gives zeros
        total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
        total.masked_fill_(total == 0, 1)
        result[:, :, rows] = scores @ v / total
        log_total[:, :, rows] = (peak + total.log()).squeeze(-1)
    return result, log_total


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
    grad_q, grad_k, grad_v = found = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    mean = (g * out).sum(-1, keepdim=True)
    for rows, scores in _scores(q, k, is_causal, attn_mask, scale):
        weights = scores.sub_(log_total[:, :, rows, None]).exp_()
        grad_scores = (g[:, :, rows] @ v.mT).sub_(mean[:, :, rows]).mul_(weights).mul_(scale)
        grad_q[:, :, rows] = grad_scores @ k
        grad_k += grad_scores.mT @ q[:, :, rows]
        grad_v += weights.mT @ g[:, :, rows]
    return tuple(
        torch.empty_like(x).copy_(each.unflatten(1, (x.shape[1], -1)).sum(2))
        for x, each in zip((query, key, value), found, strict=True)
    )


KERNELS = {
    "_scaled_dot_product_flash_attention_for_cpu": attend,
    "_scaled_dot_product_flash_attention_for_cpu_backward": gradients,
}
