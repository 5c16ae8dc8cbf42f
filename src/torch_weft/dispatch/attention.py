"""Sends `scaled_dot_product_attention` to its one rule, instead of PyTorch's decomposition."""

import math

import torch

from torch_weft.compiler.rules.ops.attention_dropout import (
    DROPPED_ATTENTION,
    DROPPED_ATTENTION_BACKWARD,
    attend_with_torch,
    draw_seeds,
)
from torch_weft.compiler.rules.tiled_attention import needs_tiles
from torch_weft.dispatch.own_gradients import Fused, can_fuse
from torch_weft.runtime.options import options as weft_options
from torch_weft.types import Kwargs

aten = torch.ops.aten
_REFUSES_TWO_MASKS = torch.__version__ >= "2.14"


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: float | None,
) -> torch.Tensor:
    is_refused = is_causal and attn_mask is not None and _REFUSES_TWO_MASKS
    fits = not is_refused and _fits_the_rule(query, key, value, attn_mask, options)
    if not fits or (
        dropout_p and not _drops_in_tiles(query, key, value, attn_mask, dropout_p, is_causal)
    ):
        # PyTorch's own composite: it raises for bad arguments, and handles the rest in steps.
        return aten.scaled_dot_product_attention.default.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    if dropout_p:
        scale = 1 / math.sqrt(query.shape[3]) if (given := options.get("scale")) is None else given
        return _dropping(dropout_p, is_causal, scale)(
            query, key, value, attn_mask, draw_seeds(query, key)
        )[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _drops_in_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    p: float,
    is_causal: bool,
) -> bool:
    is_valid = 0 < p < 1 and not (is_causal and mask is not None) and not weft_options.cpu_random
    return (
        is_valid and can_fuse(query, key, value, mask) and needs_tiles(query.shape[2], key.shape[2])
    )


def _dropping(*settings: float) -> Fused:
    return Fused(
        lambda *operands: DROPPED_ATTENTION(*operands, *settings),
        lambda *operands: DROPPED_ATTENTION_BACKWARD(*operands, *settings),
        lambda *operands: attend_with_torch(*operands, *settings),
        differentiable=1,
    )


def _fits_the_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    options: Kwargs,
) -> bool:
    """True where the CPU takes its flash kernel, which has no second or forward derivative either.

    As there, users who need those ask for `sdpa_kernel(SDPBackend.MATH)`.
    """
    if query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
        return False
    heads, shared_heads = query.shape[1], key.shape[1]
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and query.is_floating_point()
        and query.dtype == key.dtype == value.dtype
        and query.numel() * key.numel() > 0
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (heads % shared_heads == 0 if options.get("enable_gqa") else heads == shared_heads)
        and all(tensor.stride(3) == 1 for tensor in (query, key, value))
        and (mask is None or _fits_the_scores(mask, query, key))
    )


def _fits_the_scores(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    return (
        mask.ndim in (2, 4)
        and not mask.requires_grad
        and mask.dtype in (torch.bool, query.dtype, torch.promote_types(query.dtype, torch.float32))
        and all(n in (1, m) for n, m in zip(mask.shape, scores[-mask.ndim :], strict=True))
    )
