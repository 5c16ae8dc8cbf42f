"""Stands in for the CPU's `isin` where the native front runs it directly.

ATen sorts all the elements, or compares each with every candidate. For integers that lie close
together, as the tokens of a vocabulary do, a table is ten times as fast.
"""

import torch

_LEAST_ELEMENTS = 4096
_FARTHEST = 1 << 62  # so that no index overflows


def isin(
    elements: torch.Tensor,
    candidates: torch.Tensor,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> torch.Tensor:
    are_indices = elements.dtype == candidates.dtype == torch.int64 and elements.is_contiguous()
    is_large = elements.numel() >= _LEAST_ELEMENTS and candidates.numel()
    if are_indices and is_large and not assume_unique:
        least, most = map(int, candidates.aminmax())
        if most - least <= elements.numel() and abs(least) < _FARTHEST:
            low, high = least - 1, most + 1  # they stand for all that lies beyond
            table = torch.full((high - low + 1,), invert, device=elements.device)
            table[candidates - low] = not invert
            places = elements.clamp(low, high).sub_(low)
            return table.index_select(0, places.view(-1)).view(elements.shape)
    return torch.isin(elements, candidates, assume_unique=assume_unique, invert=invert)
