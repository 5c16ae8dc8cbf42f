"""Operators that move elements without computing on them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.dtypes import Array, Number, cast
from torch_weft.lowerings.table import aten, rule


@rule(aten.cat)
def cat(tensors: Sequence[Array], dim: int, *, out: Any) -> Array:
    # PyTorch lets an empty vector stand among tensors of any rank.
    parts = [cast(x, out.dtype) for x in tensors if x.ndim == out.ndim and x.size]
    return jnp.concatenate(parts, dim) if parts else jnp.zeros(out.shape, out.dtype)


@rule(aten.stack)
def stack(tensors: Sequence[Array], dim: int, *, out: Any) -> Array:
    return jnp.stack([cast(x, out.dtype) for x in tensors], dim)


@rule(aten.roll)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    if not dims:
        return roll(x.ravel(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.size and x.ndim and (split := -shift % x.shape[dim]):
            head, tail = jnp.split(x, [split], dim)
            x = jnp.concatenate([tail, head], dim)
    return x


@rule(aten.flip)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@rule(aten.constant_pad_nd, varying=("value",))
def constant_pad(x: Array, pad: Sequence[int], value: Number) -> Array:
    widths = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths[::-1])


@rule(aten.tril)
def tril(x: Array, diagonal: int) -> Array:
    return jnp.tril(x, diagonal)


@rule(aten.triu)
def triu(x: Array, diagonal: int) -> Array:
    return jnp.triu(x, diagonal)
