"""The operators that padding brings in. Their arithmetic serves tensors and JAX's arrays alike.

An axis is given as its factors' true `sizes` and their `bounds`. The padding is at -1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_SCHEMAS = {
    "true_positions": "Tensor positions, Tensor sizes, int[] bounds",
    "padded_positions": "Tensor positions, Tensor sizes, int[] bounds",
    "take": "Tensor self, int dim, Tensor positions",
}
for _name, _arguments in _SCHEMAS.items():
    torch.library.define(f"weft::{_name}", f"({_arguments}) -> Tensor")
TRUE_POSITIONS = torch.ops.weft.true_positions.default
PADDED_POSITIONS = torch.ops.weft.padded_positions.default
TAKE = torch.ops.weft.take.default

Integers = Any  # a tensor or an array


def renumbered(
    positions: Integers, old: Sequence[Any], new: Sequence[Any], where: Callable[..., Integers]
) -> Integers:
    """The same digits, in the radices `new` instead of `old`. -1 if they do not fit either."""
    found, weight, fits = positions * 0, 1, positions >= 0
    for index in reversed(range(len(old))):
        digit = positions % old[index] if index else positions
        positions = positions // old[index]
        fits = fits & (digit < old[index]) & (digit < new[index])
        found, weight = found + digit * weight, weight * new[index]
    return where(fits, found, -1)


def _true_positions(positions: Tensor, sizes: Tensor, bounds: Sequence[int]) -> Tensor:
    return renumbered(positions, bounds, sizes.unbind(), torch.where).to(positions.dtype)


def _padded_positions(positions: Tensor, sizes: Tensor, bounds: Sequence[int]) -> Tensor:
    return renumbered(positions, sizes.unbind(), bounds, torch.where).to(positions.dtype)


def _take(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    is_inside = (positions >= 0) & (positions < x.shape[dim])
    return x.index_select(dim, torch.where(is_inside, positions, x.shape[dim] - 1))


for _op, _kernel in (
    (TRUE_POSITIONS, _true_positions),
    (PADDED_POSITIONS, _padded_positions),
    (TAKE, _take),
):
    torch.library.impl(_op.name(), "CompositeExplicitAutograd", _kernel)
