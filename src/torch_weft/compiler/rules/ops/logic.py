"""Comparisons, logical and bitwise operators, and selection by a mask."""

from types import NotImplementedType

import numpy as np
import torch

from torch_weft.compiler.rules.axes import apart
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import Array, ArrayType, Number, cast, is_float
from torch_weft.compiler.rules.elementwise import elementwise
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.internals.lazy_jax import jnp, lax

elementwise(aten.eq)(lambda x, y: jnp.equal(x, y))
elementwise(aten.ne)(lambda x, y: jnp.not_equal(x, y))
elementwise(aten.lt)(lambda x, y: jnp.less(x, y))
elementwise(aten.le)(lambda x, y: jnp.less_equal(x, y))
elementwise(aten.gt)(lambda x, y: jnp.greater(x, y))
elementwise(aten.ge)(lambda x, y: jnp.greater_equal(x, y))
elementwise(aten.isnan)(lambda x: jnp.isnan(x))
elementwise(aten.isinf)(lambda x: jnp.isinf(x))
elementwise(aten.isposinf)(lambda x: jnp.isposinf(x))
elementwise(aten.isneginf)(lambda x: jnp.isneginf(x))
elementwise(aten.logical_and)(lambda x, y: jnp.logical_and(x, y))
elementwise(aten.logical_or)(lambda x, y: jnp.logical_or(x, y))
elementwise(aten.logical_xor)(lambda x, y: jnp.logical_xor(x, y))
elementwise(aten.logical_not)(lambda x: jnp.logical_not(x))
elementwise(aten.bitwise_and)(lambda x, y: jnp.bitwise_and(x, y))
elementwise(aten.bitwise_or)(lambda x, y: jnp.bitwise_or(x, y))
elementwise(aten.bitwise_xor)(lambda x, y: jnp.bitwise_xor(x, y))
elementwise(aten.bitwise_not)(lambda x: jnp.bitwise_not(x))


@elementwise(aten.signbit)
def signbit(x: Array) -> Array:
    return jnp.signbit(x) if is_float(x.dtype) else x < 0


@elementwise(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(x: Array, count: Array) -> Array:
    return lax.shift_left(*jnp.broadcast_arrays(x, count))


@elementwise(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(x: Array, count: Array) -> Array:
    is_signed = np.issubdtype(x.dtype, np.signedinteger)
    shift = lax.shift_right_arithmetic if is_signed else lax.shift_right_logical
    return shift(*jnp.broadcast_arrays(x, count))


@rule(aten.where.self)
def where(condition: Array, x: Array | Number, y: Array | Number, *, out: ArrayType) -> Array:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))


@rule(aten.masked_fill, varying=("value",), axes=apart)
def masked_fill(x: Array, mask: Array, value: Array | Number) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)


@composite(aten.masked_fill.Tensor)
def check_masked_fill_by_tensor(
    x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor
) -> NotImplementedType:
    if value.is_complex() and not x.is_complex() and not value.ndim:
        message = f"value cannot be converted to type {x.dtype} without overflow"
        aten._assert_async.msg(value.imag == 0, message)
    return NotImplemented


@composite(aten.equal)
def equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@rule(aten._assert_async.default, aten._assert_async.msg, can_fail=True)
def assert_async(x: Array, message: str | None = None) -> None:
    if message is None:
        message = "Expected Tensor with single nonzero value, but got zero"
    literal = message.replace("{", "{{").replace("}", "}}")
    require(cast(x, bool), RuntimeError, literal or "Assertion is failed")


@composite(aten._functional_assert_async.msg)
def functional_assert_async(x: torch.Tensor, message: str, token: torch.Tensor) -> torch.Tensor:
    aten._assert_async.msg(x, message)
    return token.clone()
