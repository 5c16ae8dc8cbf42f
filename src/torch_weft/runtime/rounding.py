"""Tells a wrong result from one that is only rounded otherwise.

No fixed tolerance can: Adam turns a gradient that is pure rounding error into a whole step, and a
ReLU turns one bit into a gradient. So the work is done again with every operand nudged in its last
places, and a difference counts only if it is well beyond what the nudges cause.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

_WIDE_ULPS, _NARROW_ULPS = 32, 1
_MARGIN = 4
_EXACT_INTEGERS = 128  # every float type holds these, and so does any sum of them


class Distance(NamedTuple):
    largest: float = 0.0
    mean: float = 0.0
    is_nan_alike: bool = True

    @classmethod
    def between(cls, found: torch.Tensor, expected: torch.Tensor) -> "Distance":
        errors = relative_errors(found, expected)
        if not errors.numel():
            return cls()
        is_nan_alike = not errors.isnan().any()
        errors = errors.nan_to_num(0, torch.inf)
        return cls(errors.max().item(), errors.mean().item(), is_nan_alike)

    def is_explained_by(self, noises: Iterable["Distance"]) -> bool:
        largest, mean, _ = map(max, zip(Distance(), *noises, strict=True))
        is_small = self.largest <= _MARGIN * largest and self.mean <= _MARGIN * mean
        return is_small and self.is_nan_alike


def relative_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Beyond the last places, over the element's size plus the typical one. NaN if only one is."""
    if not _is_inexact(expected):
        return (found != expected).double()
    wide = torch.complex128 if expected.is_complex() else torch.float64
    allowed, smallest = _nudge(expected.dtype), torch.finfo(expected.dtype).tiny
    found, expected = found.to(wide), expected.to(wide)
    sizes = expected.abs().nan_to_num(0, 0)
    typical = sizes[sizes > 0].median().nan_to_num(0) + smallest / allowed  # XLA flushes denormals
    errors = ((found - expected).abs() / (sizes + typical) - allowed).clamp_min(0)
    return errors.masked_fill((found == expected) | (found.isnan() & expected.isnan()), 0)


def nudged(tensor: torch.Tensor, generator: torch.Generator, direction: int) -> torch.Tensor:
    """Each element moved up or down, at random. The other `direction` mirrors every move."""
    if not _is_inexact(tensor) or tensor.itemsize == 1:
        return tensor
    signs = torch.randint(2, tensor.shape, generator=generator, dtype=torch.int8, device="cpu")
    moves = (2 * signs - 1).to(tensor.device, tensor.dtype) * (direction * _nudge(tensor.dtype))
    moved, size = tensor + tensor * moves, tensor.abs()
    is_exact = (size < _EXACT_INTEGERS) & (size == size.round())
    return torch.where(is_exact | ~moved.isfinite(), tensor, moved)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _nudge(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_WIDE_ULPS if dtype.itemsize >= 4 else _NARROW_ULPS)
