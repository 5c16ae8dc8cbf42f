"""Comparisons, logical and bitwise operators, and selection by a mask."""

from types import NotImplementedType

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import Array, ArrayType, Number, cast, is_float
from torch_weft.compiler.rules.elementwise import elementwise
from torch_weft.compiler.rules.table import aten, composite, rule

elementwise(aten.eq)(jnp.equal)
elementwise(aten.ne)(jnp.not_equal)
elementwise(aten.lt)(jnp.less)
elementwise(aten.le)(jnp.less_equal)
elementwise(aten.gt)(jnp.greater)
elementwise(aten.ge)(jnp.greater_equal)
elementwise(aten.isnan)(jnp.isnan)
elementwise(aten.isinf)(jnp.isinf)
elementwise(aten.isposinf)(jnp.isposinf)
elementwise(aten.isneginf)(jnp.isneginf)
elementwise(aten.logical_and)(jnp.logical_and)
elementwise(aten.logical_or)(jnp.logical_or)
elementwise(aten.logical_xor)(jnp.logical_xor)
elementwise(aten.logical_not)(jnp.logical_not)
elementwise(aten.bitwise_and)(jnp.bitwise_and)
elementwise(aten.bitwise_or)(jnp.bitwise_or)
elementwise(aten.bitwise_xor)(jnp.bitwise_xor)
elementwise(aten.bitwise_not)(jnp.bitwise_not)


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


@rule(aten.masked_fill, varying=("value",))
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
