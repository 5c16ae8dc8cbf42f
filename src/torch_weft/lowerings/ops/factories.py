"""Operators that fill, copy or convert a tensor, or make one from nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_weft.lowerings.dtypes import Array, Number, cast, is_inexact
from torch_weft.lowerings.table import aten, rule


@rule(aten.fill, varying=("value",), overwrites=True)
def fill(x: Array, value: Array | Number) -> Array:
    return jnp.broadcast_to(cast(value, x.dtype), x.shape)


@rule(aten.zero, overwrites=True)
def zero(x: Array) -> Array:
    return jnp.zeros_like(x)


@rule(aten.copy.default, overwrites=True)
def copy(x: Array, source: Array) -> Array:
    return jnp.broadcast_to(cast(source, x.dtype), x.shape)


@rule(aten.clone, aten._to_copy)
def convert(x: Array) -> Array:
    return x  # every result is cast to its recorded dtype


@rule(aten.arange.start_step)
def arange(start: Number, end: Number, step: Number, *, out: Any) -> Array:
    is_exact = not is_inexact(out.dtype) and isinstance(start + step, int)
    dtype = np.int64 if is_exact or out.dtype == np.int64 else np.float64
    return cast(start, dtype) + cast(step, dtype) * lax.iota(dtype, out.size)
