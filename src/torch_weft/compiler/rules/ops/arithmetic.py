"""Arithmetic, rounding and clamping."""

from types import NotImplementedType

import numpy as np
import torch

from torch_weft.compiler.rules.axes import apart_on_ones
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import (
    Array,
    ArrayType,
    Number,
    cast,
    is_complex,
    is_constant,
    is_inexact,
    opaque,
    result_type,
    widen,
)
from torch_weft.compiler.rules.elementwise import computation_dtype, divide, elementwise
from torch_weft.compiler.rules.table import ALL, aten, composite, rule
from torch_weft.internals.lazy_jax import jnp, lax

elementwise(aten.neg)(lambda x: jnp.negative(x))
elementwise(aten.reciprocal)(lambda x: jnp.reciprocal(x))
elementwise(aten.maximum)(lambda x, y: jnp.maximum(x, y))
elementwise(aten.minimum)(lambda x, y: jnp.minimum(x, y))
elementwise(aten.fmax)(lambda x, y: jnp.fmax(x, y))
elementwise(aten.fmin)(lambda x, y: jnp.fmin(x, y))
elementwise(aten.copysign)(lambda x, y: jnp.copysign(x, y))
elementwise(aten.floor)(lambda x: jnp.floor(x))
elementwise(aten.ceil)(lambda x: jnp.ceil(x))
elementwise(aten.trunc)(lambda x: jnp.trunc(x))
elementwise(aten.round.default)(lambda x: jnp.round(x))
elementwise(aten.clamp_min)(lambda x, y: jnp.maximum(x, y))
elementwise(aten.clamp_max)(lambda x, y: jnp.minimum(x, y))


def _unsigned(x: Array) -> Array:
    """XLA assumes that a signed square or absolute value never wraps (openxla/xla#41784)."""
    return x.astype(f"u{x.dtype.name}")


def _by_parts(x: Array) -> Array:
    """Hides how a complex number was made: XLA would turn `(1 - z) + 1e-8` into `1 - z`."""
    return lax.complex(opaque(x.real), opaque(x.imag)) if is_complex(x.dtype) else x


@elementwise(aten.mul)
def multiply(x: Array, y: Array) -> Array:
    if x.dtype.kind == "i" and x.shape == y.shape:
        return (_unsigned(x) * _unsigned(y)).astype(x.dtype)
    return _by_parts(x) * _by_parts(y)


@elementwise(aten.div.Tensor, aten.div.Scalar)
def true_divide(x: Array, y: Array) -> Array:
    if is_complex(x.dtype):  # as in `divide`, so that XLA takes no reciprocal of a constant
        return _by_parts(x) / jnp.where(jnp.isnan(x), x, y)
    return divide(x, y)


@elementwise(aten.abs)
def absolute(x: Array) -> Array:
    if x.dtype.kind == "i":
        return jnp.where(x < 0, -_unsigned(x), _unsigned(x)).astype(x.dtype)
    return jnp.abs(x)


def scaled(x: Array, factor: Number) -> Array:
    return x if is_constant(factor) and factor == 1 else x * cast(factor, x.dtype)


def _with_alpha(
    x: Array | Number, y: Array | Number, alpha: Number, out: ArrayType
) -> tuple[Array, Array]:
    dtype = computation_dtype(out, x, y)
    return _by_parts(cast(x, dtype)), scaled(_by_parts(cast(y, dtype)), alpha)


@rule(aten.add, varying=(ALL,))
def add(x: Array | Number, y: Array | Number, alpha: Number, *, out: ArrayType) -> Array:
    return jnp.add(*_with_alpha(x, y, alpha, out))


@rule(aten.sub, varying=(ALL,))
def sub(x: Array | Number, y: Array | Number, alpha: Number, *, out: ArrayType) -> Array:
    return jnp.subtract(*_with_alpha(x, y, alpha, out))


@rule(aten.rsub, varying=(ALL,), is_pointwise=True)
def rsub(x: Array | Number, y: Array | Number, alpha: Number, *, out: ArrayType) -> Array:
    return sub(y, x, alpha, out=out)


@elementwise(aten.addcmul)
def addcmul(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * a * b


@elementwise(aten.addcdiv)
def addcdiv(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + divide(value * a, b)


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


@elementwise(aten.heaviside)
def heaviside(x: Array, at_zero: Array) -> Array:
    return jnp.where(x == 0, at_zero, x > 0)


@elementwise(aten.frac)
def frac(x: Array) -> Array:
    return x - jnp.trunc(x)


@rule(aten.round.decimals)
def round_to_decimals(x: Array, *, decimals: int) -> Array:
    x = widen(x)
    if not is_inexact(x.dtype):
        return x
    scale = cast(10.0 ** abs(decimals), x.dtype)
    return (
        jnp.round(divide(x, scale)) * scale if decimals < 0 else divide(jnp.round(x * scale), scale)
    )


@rule(aten.nan_to_num, varying=(ALL,))
def nan_to_num(x: Array, nan: Number, posinf: Number, neginf: Number) -> Array:
    if is_complex(x.dtype):
        return lax.complex(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    if not is_inexact(x.dtype):
        return x
    largest = float(jnp.finfo(x.dtype).max)
    cases = (
        (jnp.isnan(x), nan, 0),
        (x == jnp.inf, posinf, largest),
        (x == -jnp.inf, neginf, -largest),
    )
    for found, given, default in cases:
        x = jnp.where(found, cast(default if given is None else given, x.dtype), x)
    return x


@rule(aten.nextafter)
def nextafter(x: Array | Number, towards: Array | Number, *, out: ArrayType) -> Array:
    return jnp.nextafter(cast(x, out.dtype), cast(towards, out.dtype))


@rule(aten.frexp.Tensor)
def frexp(x: Array) -> tuple[Array, Array]:
    return jnp.frexp(widen(x))


@rule(aten.ldexp.Tensor)
def ldexp(x: Array | Number, exponent: Array | Number, *, out: ArrayType) -> Array:
    x = widen(cast(x, out.dtype))
    if is_complex(x.dtype) or is_inexact(result_type(exponent)):
        return x * jnp.power(2, cast(exponent, x.dtype))
    return jnp.ldexp(x, jnp.clip(cast(exponent, np.int64), -4096, 4096))


@elementwise(aten.gcd, axes=apart_on_ones)
def gcd(x: Array, y: Array) -> Array:
    """Euclid's algorithm, in the CPU's steps. `jnp.gcd` never ends for the lowest integer."""

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = pair
        return jnp.where(a != 0, lax.rem(b, a), a), jnp.where(a != 0, a, b)

    x, y = jnp.broadcast_arrays(absolute(x), absolute(y))
    return lax.while_loop(lambda pair: pair[0].any(), step, (x, y))[1]


@elementwise(aten.lcm, axes=apart_on_ones)
def lcm(x: Array, y: Array) -> Array:
    x, y = (cast(v, np.promote_types(v.dtype, np.int32)) for v in (x, y))  # as C++ promotes
    common = gcd(x, y)
    return absolute(x // jnp.where(common == 0, 1, common) * y)


def _require_divisor(x: Array, y: Array) -> None:
    if x.size and not is_inexact(y.dtype):
        require(y != 0, RuntimeError, "ZeroDivisionError")


@elementwise(aten.fmod, rounds_operands=True, can_fail=True)
def fmod(x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    return jnp.fmod(x, y)


@elementwise(aten.remainder, rounds_operands=True, can_fail=True)
def remainder(x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    return jnp.remainder(x, y)


@elementwise(aten.floor_divide, can_fail=True)
def floor_divide(x: Array, y: Array) -> Array:
    _require_divisor(x, y)
    if not is_inexact(x.dtype):
        return x // y
    quotient = x // y
    return jnp.where(y == 0, x / y, jnp.where(quotient == 0, jnp.copysign(0, x / y), quotient))


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode, varying=(ALL,), can_fail=True)
def rounded_div(
    x: Array | Number, y: Array | Number, rounding_mode: str | None, *, out: ArrayType
) -> Array:
    dtype = computation_dtype(out, x, y)
    x, y = cast(x, dtype), cast(y, dtype)
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if is_inexact(dtype):
        # Unless the divisor is one number, the CPU rounds a narrow quotient before truncating it.
        quotient = cast(divide(x, y), dtype if y.size == 1 else out.dtype)
        return jnp.trunc(quotient) if rounding_mode else quotient
    _require_divisor(x, y)
    return lax.div(*jnp.broadcast_arrays(x, y))


@rule(aten.pow, varying=(ALL,))
def power(base: Array | Number, exponent: Array | Number, *, out: ArrayType) -> Array:
    dtype = computation_dtype(out, base, exponent)
    base = cast(base, dtype)
    if is_constant(exponent) and is_inexact(dtype):
        if exponent in (-2, -1, 0, 1, 2, 3):
            return lax.integer_pow(base, int(exponent.real))
        if exponent in (0.5, -0.5):
            return lax.sqrt(base) if exponent == 0.5 else lax.rsqrt(base)
    if is_inexact(dtype):
        result = jnp.power(base, cast(exponent, dtype))
        if not is_constant(exponent) and exponent.weak_type and out.dtype != np.float16:
            # A number that changes. The CPU's roots differ from its powers at -0 and -inf.
            root = jnp.where(exponent > 0, lax.sqrt(base), lax.rsqrt(base))
            return jnp.where(jnp.abs(exponent) == 0.5, root, result)
        return result
    base = cast(base, np.uint8) if dtype == np.bool_ else base
    if is_constant(exponent) and exponent >= 0:
        wrapping = _unsigned(base) if dtype.kind == "i" else base
        return lax.integer_pow(wrapping, int(exponent)).astype(base.dtype)
    return _integer_power(*jnp.broadcast_arrays(base, cast(exponent, base.dtype)))


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring. `jnp.power` only reads six bits of the exponent."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    # A negative power truncates to 0, except of 1 and -1, where its parity decides.
    start = cast((exponent >= 0) | (jnp.abs(base) == 1), base.dtype)
    bits = jnp.where(exponent < 0, exponent & 1, exponent)
    return lax.while_loop(lambda state: state[2].any(), step, (start, base, bits))[0]


@composite(aten.pow.Tensor_Scalar)
def check_exponent(base: torch.Tensor, exponent: Number) -> NotImplementedType:
    if (
        type(exponent) is int
        and exponent < 0
        and not (base.is_floating_point() or base.is_complex())
    ):
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    return NotImplemented
