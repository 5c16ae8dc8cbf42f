"""The source of randomness, and the samplers built on it.

The stream is SplitMix64: element i is a hash of `stream + (i + 1) * GAMMA`. It is written once for
XLA and once in PyTorch's integer operators, so that every speed draws the same numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from torch_weft.lowerings.dtypes import Array, Number, cast
from torch_weft.lowerings.table import aten, composite, rule

GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_CPU_CHUNK = 1 << 16  # elements: two int64 arrays of them stay in the cache


def as_signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def mix(state: Any, constant: Any = lambda value: value) -> Any:
    """SplitMix64's hash, of a uint64 array; `constant` makes its constants of that type."""
    for shift, factor in _ROUNDS:
        state = (state ^ (state >> constant(shift))) * constant(factor) & constant((1 << 64) - 1)
    return state ^ (state >> constant(_LAST_SHIFT))


def random_bits(shape: Sequence[int], stream: Number) -> Array:
    start = cast(cast(stream, np.int64), np.uint64)
    counts = lax.iota(np.uint64, math.prod(shape)).reshape(shape) + np.uint64(1)
    return mix(start + counts * np.uint64(GAMMA), np.uint64)


def jax_key(stream: Number) -> Array:
    """For samplers that need an unknown number of draws."""
    words = lax.bitcast_convert_type(random_bits((), stream), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _digits(dtype: Any) -> int:
    """The bits of precision: a uniform number is a multiple of 2 ** -digits."""
    return 1 - round(math.log2(float(dtype.eps)))


def _uniform_with_torch(size: Sequence[int], *, stream: int, **options: Any) -> torch.Tensor:
    result = torch.empty(size, dtype=options.get("dtype"), device=options["device"])
    digits = _digits(torch.finfo(result.dtype))
    flat = (torch.view_as_real(result) if result.is_complex() else result).view(-1)
    chunk = max(min(_CPU_CHUNK, len(flat)) if flat.is_cpu else len(flat), 1)
    steps = torch.arange(1, chunk + 1, device=flat.device).mul_(as_signed(GAMMA))
    for start in range(0, len(flat), chunk):
        part = flat[start : start + chunk]
        state = steps[: len(part)] + as_signed(stream + start * GAMMA)
        for shift, factor in _ROUNDS:
            state.bitwise_xor_(_shift_right(state, shift)).mul_(as_signed(factor))
        if digits > _LAST_SHIFT:  # the last round leaves the top bits as they are
            state.bitwise_xor_(_shift_right(state, _LAST_SHIFT))
        part.copy_(_shift_right(state, 64 - digits)).mul_(2.0**-digits)
    return result


def _shift_right(state: torch.Tensor, shift: int) -> torch.Tensor:
    return (state >> shift).bitwise_and_((1 << 64 - shift) - 1)


@rule(aten.rand.default, aten.rand.generator, is_random=True, torch_kernel=_uniform_with_torch)
def uniform(size: Sequence[int], *, out: Any, stream: Number) -> Array:
    real = jax.dtypes.finfo(out.dtype)
    digits = _digits(real)
    is_pair = real.dtype != out.dtype
    bits = random_bits((*size, 2) if is_pair else size, stream) >> np.uint64(64 - digits)
    if digits < 32:
        numbers = cast(cast(bits, np.int32), np.float32) * 2.0**-digits
    else:
        numbers = cast(cast(bits, np.int64), np.float64) * 2.0**-digits
    return lax.complex(numbers[..., 0], numbers[..., 1]) if is_pair else numbers


def draw(like: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """Uniform numbers in [0, 1) with the shape of `like`, in float32 at least."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.rand(like.shape, dtype=dtype, device=like.device, generator=generator)


@composite(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: torch.Tensor, p: Any, generator: Any) -> torch.Tensor:
    return x.copy_(draw(x, generator) < p)


@composite(aten.uniform_.default)
def uniform_(x: torch.Tensor, low: float, high: float, generator: Any) -> torch.Tensor:
    unit = torch.rand(x.shape, dtype=x.dtype, device=x.device, generator=generator)
    return x.copy_(unit * (high - low) + low)


@composite(aten.normal_.default)
def normal_(x: torch.Tensor, mean: float, std: float, generator: Any) -> torch.Tensor:
    radius = (-2 * torch.log1p(-draw(x, generator))).sqrt()
    return x.copy_(radius * torch.cos(2 * math.pi * draw(x, generator)) * std + mean)


@composite(aten.native_dropout)
def dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = draw(x, None) >= p
    return x * keep * (1 / (1 - p) if p < 1 else 0.0), keep
