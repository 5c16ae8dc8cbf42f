"""Arithmetic, rounding and clamping."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.context import require
from torch_weft.lowerings.dtypes import Array, Number, cast, is_complex, is_constant, is_inexact
from torch_weft.lowerings.elementwise import computation_dtype, elementwise
from torch_weft.lowerings.table import ALL, aten, rule

elementwise(aten.mul)(jnp.multiply)
elementwise(aten.div.Tensor, aten.div.Scalar)(jnp.true_divide)
elementwise(aten.neg)(jnp.negative)
elementwise(aten.abs)(jnp.abs)
elementwise(aten.reciprocal)(jnp.reciprocal)
elementwise(aten.maximum)(jnp.maximum)
elementwise(aten.minimum)(jnp.minimum)
elementwise(aten.floor)(jnp.floor)
elementwise(aten.ceil)(jnp.ceil)
elementwise(aten.trunc)(jnp.trunc)
elementwise(aten.round.default)(jnp.round)
elementwise(aten.clamp_min)(jnp.maximum)
elementwise(aten.clamp_max)(jnp.minimum)
elementwise(aten._conj_physical)(jnp.conj)


def scaled(x: Array, factor: Number) -> Array:
    return x if is_constant(factor) and factor == 1 else x * cast(factor, x.dtype)


def _with_alpha(x: Any, y: Any, alpha: Number, out: Any) -> tuple[Array, Array]:
    dtype = computation_dtype(out, x, y)
    return cast(x, dtype), scaled(cast(y, dtype), alpha)


@rule(aten.add, varying=(ALL,))
def add(x: Any, y: Any, alpha: Number, *, out: Any) -> Array:
    return jnp.add(*_with_alpha(x, y, alpha, out))


@rule(aten.sub, varying=(ALL,))
def sub(x: Any, y: Any, alpha: Number, *, out: Any) -> Array:
    return jnp.subtract(*_with_alpha(x, y, alpha, out))


@elementwise(aten.addcmul)
def addcmul(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * a * b


@elementwise(aten.addcdiv)
def addcdiv(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * a / b


@elementwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    # From the nearer end, so that weights of 0 and 1 are exact.
    near_start = jnp.abs(weight) < 0.5
    return jnp.where(near_start, start, end) + jnp.where(near_start, weight, weight - 1) * (
        end - start
    )


@elementwise(aten.clamp)
def clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


@elementwise(aten.sign, aten.sgn)
def sign(x: Array) -> Array:
    if is_complex(x.dtype):
        return jnp.sign(x)
    return x if x.dtype == bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _require_divisor(y: Array) -> None:
    if not is_inexact(y.dtype):
        require(y != 0, RuntimeError, "ZeroDivisionError")


@elementwise(aten.fmod, can_fail=True)
def fmod(x: Array, y: Array) -> Array:
    _require_divisor(y)
    return jnp.fmod(x, y)


@elementwise(aten.remainder, can_fail=True)
def remainder(x: Array, y: Array) -> Array:
    _require_divisor(y)
    return jnp.remainder(x, y)


@elementwise(aten.floor_divide, can_fail=True)
def floor_divide(x: Array, y: Array) -> Array:
    _require_divisor(y)
    return jnp.where(y == 0, x / y, x // y) if is_inexact(x.dtype) else x // y


@elementwise(aten.div.Tensor_mode, aten.div.Scalar_mode, can_fail=True)
def rounded_div(x: Array, y: Array, rounding_mode: str | None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if is_inexact(x.dtype):
        return jnp.trunc(x / y) if rounding_mode else x / y
    _require_divisor(y)
    return lax.div(*jnp.broadcast_arrays(x, y))


@rule(aten.pow, varying=(ALL,))
def power(base: Any, exponent: Any, *, out: Any) -> Array:
    dtype = computation_dtype(out, base, exponent)
    base = cast(base, dtype)
    if is_constant(exponent) and is_inexact(dtype):
        if exponent in (-2, -1, 0, 1, 2, 3):
            return lax.integer_pow(base, int(exponent.real))
        if exponent in (0.5, -0.5):
            return lax.sqrt(base) if exponent == 0.5 else lax.rsqrt(base)
    exponent = cast(exponent, dtype)
    if is_inexact(dtype):
        return jnp.power(base, exponent)
    # A negative power truncates to 0, except of 1 and -1.
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, jnp.power(base, jnp.abs(exponent)))
