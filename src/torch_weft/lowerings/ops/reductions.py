"""Reductions over dimensions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from torch_weft.lowerings.dtypes import Array, Number, accumulation_dtype, cast, widen
from torch_weft.lowerings.table import aten, rule

Dims = int | Sequence[int] | None


def axes(x: Array, dim: Dims) -> tuple[int, ...]:
    """No dimensions means all of them, and a 0-dim tensor accepts dimension 0."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(d % x.ndim for d in dims) if x.ndim else ()


def _accumulated(x: Array, out: Any) -> Array:
    return cast(cast(x, out.dtype), accumulation_dtype(out.dtype))


@rule(aten.sum)
def sum_(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Any) -> Array:
    return _accumulated(x, out).sum(axes(x, dim), keepdims=keepdim)


@rule(aten.mean)
def mean(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Any) -> Array:
    return _accumulated(x, out).mean(axes(x, dim), keepdims=keepdim)


@rule(aten.amax, aten.max.default)
def amax(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.max(axes(x, dim), keepdims=keepdim)


@rule(aten.amin, aten.min.default)
def amin(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.min(axes(x, dim), keepdims=keepdim)


@rule(aten.argmax)
def argmax(x: Array, dim: int | None, keepdim: bool) -> Array:
    return jnp.argmax(x, dim if x.ndim else None, keepdims=keepdim)


@rule(aten.argmin)
def argmin(x: Array, dim: int | None, keepdim: bool) -> Array:
    return jnp.argmin(x, dim if x.ndim else None, keepdims=keepdim)


@rule(aten.max.dim)
def max_with_index(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return amax(x, dim, keepdim), argmax(x, dim, keepdim)


@rule(aten.min.dim)
def min_with_index(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return amin(x, dim, keepdim), argmin(x, dim, keepdim)


@rule(aten.any)
def any_(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return cast(x, bool).any(() if dim == [] else axes(x, dim), keepdims=keepdim)


@rule(aten.all)
def all_(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return cast(x, bool).all(() if dim == [] else axes(x, dim), keepdims=keepdim)


@rule(aten.linalg_vector_norm)
def vector_norm(x: Array, order: Number, dim: Dims, keepdim: bool, *, dtype: Any) -> Array:
    size = jnp.abs(widen(x if dtype is None else cast(x, dtype)))
    over: dict[str, Any] = {"axis": axes(x, dim), "keepdims": keepdim}
    if order == 0:
        return (size != 0).sum(**over)
    if order in (jnp.inf, -jnp.inf):
        return size.max(**over) if order > 0 else size.min(**over)
    if order == 2:
        return jnp.sqrt((size * size).sum(**over))
    return (size**order).sum(**over) ** (1 / order)
