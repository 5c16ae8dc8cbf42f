"""Attention over jagged nested tensors, as attention over a padded batch."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_weft.dispatch.tensors import is_weft
from torch_weft.patches import registry


def _padded(nested: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """(batch, head, position, feature), and which positions are real. Reads the longest length."""
    offsets, tokens = nested.offsets(), nested.values().transpose(0, 1)
    longest = nested._get_max_seqlen()
    places = offsets[:-1, None] + torch.arange(longest, device=offsets.device)
    is_real = places < offsets[1:, None]
    padded = torch.where(is_real[..., None, None], tokens[places * is_real], 0)
    return padded.transpose(1, 2), is_real


@registry.wrap(
    "torch.nested._internal.ops.jagged_scaled_dot_product_attention",
    "Off CUDA it goes through strided nested tensors, which the device lacks.",
    when="import torch.nested._internal.ops",
)
def _through_padding(
    original: registry.Original,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> object:
    operands = query, key, value
    is_ours = is_weft(query) and attn_mask is None
    if not (is_ours and all(map(_is_packed_by_position, operands))):
        return original(*operands, attn_mask, dropout_p, is_causal, **options)
    (q, _), (k, is_key), (v, _) = map(_padded, operands)
    visible = is_key[:, None, None]
    if is_causal:
        visible = visible.expand(-1, -1, q.shape[2], -1).tril()
    attended = F.scaled_dot_product_attention(q, k, v, visible, dropout_p, **options)
    offsets = query.offsets()
    places = torch.arange(query.values().shape[1], device=offsets.device)
    rows = torch.searchsorted(offsets[1:], places, right=True)
    tokens = attended.transpose(1, 2)[rows, places - offsets[rows]]
    result = torch.nested.nested_tensor_from_jagged(tokens, offsets, max_seqlen=q.shape[2])
    return result.transpose(1, 2)


def _is_packed_by_position(x: Any) -> bool:
    return x.layout == torch.jagged and x.ndim == 4 and x._ragged_idx == 2 and x.lengths() is None
