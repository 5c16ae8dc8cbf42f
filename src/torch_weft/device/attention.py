"""Sends `scaled_dot_product_attention` to its one rule, instead of PyTorch's decomposition."""

import math
from typing import Any

import torch

aten = torch.ops.aten


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    if dropout_p or not _fits_the_rule(query, key, value, attn_mask, is_causal, options):
        # PyTorch's own composite: it raises for bad arguments, and handles the rest in steps.
        return aten.scaled_dot_product_attention.default.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    shape = query.shape
    if query.ndim == 3:
        query, key, value = query[None], key[None], value[None]
        attn_mask = attn_mask if attn_mask is None else attn_mask[None]
    result, _ = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )
    return result if len(shape) == 4 else result.squeeze(0)


def _fits_the_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    options: dict[str, Any],
) -> bool:
    if query.ndim not in (3, 4) or key.ndim != query.ndim or key.shape != value.shape:
        return False
    # The rule has a first derivative only, and none for the mask. As on the CPU, users who need
    # more ask for `sdpa_kernel(SDPBackend.MATH)`.
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    if mask is not None and (
        is_causal or mask.requires_grad or mask.dtype not in (torch.bool, query.dtype)
    ):
        return False
    heads, shared_heads = query.shape[-3], key.shape[-3]
    return (
        query.is_floating_point()
        and query.dtype == key.dtype == value.dtype
        and query.numel() * key.numel() > 0
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and (heads % shared_heads == 0 if options.get("enable_gqa") else heads == shared_heads)
        and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    )
