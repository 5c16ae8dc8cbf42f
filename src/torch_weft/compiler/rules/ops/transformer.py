"""The inference fast paths of `MultiheadAttention` and `TransformerEncoderLayer`."""

import math

import torch.nn.functional as F
from torch import Tensor

from torch_weft.compiler.rules.table import aten, composite

KEY_PADDING = 1  # the `mask_type` of a (batch, key) mask; the others broadcast as they are


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


@composite(aten._transform_bias_rescale_qkv.default)
def split_projections(packed: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (_split_heads(x, heads) for x in (packed + bias).tensor_split(3, -1))
    return query / math.sqrt(query.shape[-1]), key, value


@composite(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        projected = F.linear(query, in_weight, in_bias).tensor_split(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (_split_heads(x, heads) for x in projected)
    weights = None
    if mask is None and not need_weights:
        mixed = F.scaled_dot_product_attention(query, key, value)
    else:
        scores = (query / math.sqrt(width // heads)) @ key.mT
        if mask is not None:  # on this path every number but zero masks, as on the CPU
            mask = mask[:, None, None] if mask_type == KEY_PADDING and mask.ndim == 2 else mask
            scores = scores.masked_fill(mask.bool(), -math.inf)
        weights = scores.softmax(-1)
        mixed = weights @ value
    result = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    if weights is None or not need_weights:
        return result, None
    return result, weights.mean(1) if average_weights else weights


@composite(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    weight_1: Tensor,
    bias_1: Tensor,
    weight_2: Tensor,
    bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[
            0
        ]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, weight_1, bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), weight_2, bias_2)

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
