"""Comparisons, logical and bitwise operators, and selection by a mask."""

from typing import Any

import jax.numpy as jnp

from torch_weft.lowerings.dtypes import Array, cast
from torch_weft.lowerings.elementwise import elementwise
from torch_weft.lowerings.table import aten, rule

elementwise(aten.eq)(jnp.equal)
elementwise(aten.ne)(jnp.not_equal)
elementwise(aten.lt)(jnp.less)
elementwise(aten.le)(jnp.less_equal)
elementwise(aten.gt)(jnp.greater)
elementwise(aten.ge)(jnp.greater_equal)
elementwise(aten.isnan)(jnp.isnan)
elementwise(aten.isinf)(jnp.isinf)
elementwise(aten.logical_and)(jnp.logical_and)
elementwise(aten.logical_or)(jnp.logical_or)
elementwise(aten.logical_xor)(jnp.logical_xor)
elementwise(aten.logical_not)(jnp.logical_not)
elementwise(aten.bitwise_and)(jnp.bitwise_and)
elementwise(aten.bitwise_or)(jnp.bitwise_or)
elementwise(aten.bitwise_xor)(jnp.bitwise_xor)
elementwise(aten.bitwise_not)(jnp.bitwise_not)


@rule(aten.where.self)
def where(condition: Array, x: Any, y: Any, *, out: Any) -> Array:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))


@rule(aten.masked_fill, varying=("value",))
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)
