"""Running sums, products and extremes along a dimension."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_weft.compiler.rules.dtypes import Array, widen
from torch_weft.compiler.rules.ops.reductions import accumulated
from torch_weft.compiler.rules.ops.transcendental import logaddexp
from torch_weft.compiler.rules.table import aten, rule

Indexed = tuple[Array, Array]


@rule(aten.cumsum)
def cumsum(x: Array, dim: int, *, out: Any) -> Array:
    x = accumulated(x, out)
    return jnp.cumsum(x, dim) if x.ndim else x


@rule(aten.cumprod)
def cumprod(x: Array, dim: int, *, out: Any) -> Array:
    x = accumulated(x, out)
    return jnp.cumprod(x, dim) if x.ndim else x


@rule(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(x: Array, dim: int) -> Array:
    return lax.associative_scan(logaddexp, widen(x), axis=dim % x.ndim) if x.ndim else x


def _running_extreme(x: Array, dim: int, scan: Callable[[Array, int], Array]) -> Indexed:
    """Among equal elements, or NaNs, the index is the latest one's."""
    if not x.ndim:
        return x, jnp.zeros((), np.int64)
    dim %= x.ndim
    x = x.astype(np.uint8) if x.dtype == np.bool_ else x
    extremes = scan(x, dim)
    is_record = (x == extremes) | jnp.isnan(x)
    index = lax.broadcasted_iota(np.int64, x.shape, dim)
    return extremes, lax.cummax(jnp.where(is_record, index, 0), dim)


@rule(aten.cummax)
def cummax(x: Array, dim: int) -> Indexed:
    return _running_extreme(x, dim, lax.cummax)


@rule(aten.cummin)
def cummin(x: Array, dim: int) -> Indexed:
    return _running_extreme(x, dim, lax.cummin)
