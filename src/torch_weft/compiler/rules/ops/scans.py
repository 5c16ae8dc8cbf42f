"""Running sums, products and extremes along a dimension.

A tree of floating-point operations rounds each prefix in its own way, so that a sum of positive
numbers can fall. Each such scan therefore has two forms: PyTorch's own loop, and a tree that is
corrected afterwards, for the platforms on which a loop is slow.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from torch_weft.compiler.rules.axes import along_dim
from torch_weft.compiler.rules.context import overridable
from torch_weft.compiler.rules.dtypes import (
    Array,
    ArrayType,
    DType,
    accumulation_dtype,
    cast,
    is_complex,
    is_inexact,
    widen,
)
from torch_weft.compiler.rules.ops.transcendental import logaddexp
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jax, jnp, lax

Indexed = tuple[Array, Array]
Scan = Callable[[Array, int], Array]
Bounds = tuple[Array, Array]
LongFloat = tuple[Array, Array, Array]  # (head + tail) * 2 ** exponent
State = TypeVar("State")


def _loop_dtype(dtype: DType) -> np.dtype:
    """What the CPU's loops accumulate in."""
    if np.dtype(dtype).itemsize < 4:
        return accumulation_dtype(dtype)
    return np.promote_types(dtype, np.float64)


def _in_a_loop(combine: Callable[[Array, Array], Array], start: float, x: Array, dim: int) -> Array:
    def step(total: Array, element: Array) -> tuple[Array, Array]:
        total = combine(total, cast(element, total.dtype))
        return total, cast(total, x.dtype)

    rows = jnp.moveaxis(x, dim, 0)
    totals = lax.scan(step, jnp.full(rows.shape[1:], start, _loop_dtype(x.dtype)), rows)[1]
    return jnp.moveaxis(totals, 0, dim)


def sums_in_a_loop(x: Array, dim: int) -> Array:
    return _in_a_loop(lax.add, 0, x, dim)


def products_in_a_loop(x: Array, dim: int) -> Array:
    return _in_a_loop(lax.mul, 1, x, dim)


def log_sums_in_a_loop(x: Array, dim: int) -> Array:
    return _in_a_loop(logaddexp, -np.inf, x, dim)


def _in_a_tree(combine: Callable[[State, State], State], elements: State, dim: int) -> State:
    length = jax.tree.leaves(elements)[0].shape[dim]
    if not jax.export.is_symbolic_dim(length):
        return lax.associative_scan(combine, elements, axis=dim)

    def double_reach(state: State, reach: Array) -> tuple[State, None]:
        """A length that is not known yet cannot be halved."""
        sources = jnp.arange(length, dtype=np.int32) - reach
        earlier = jax.tree.map(lambda x: jnp.take(x, sources, dim, mode="clip"), state)

        def choose(new: Array, old: Array) -> Array:
            return jnp.where(lax.broadcasted_iota(np.int32, old.shape, dim) < reach, old, new)

        return jax.tree.map(choose, combine(earlier, state), state), None

    return lax.scan(double_reach, elements, 1 << jnp.arange(31, dtype=np.int32))[0]


def _steadied(estimates: Array, rises: Array, falls: Array, dim: int) -> Array:
    """`estimates`, moved by no more than their error, so that each step goes the right way.

    Each result is the one before it, clamped: from below by its estimate where the scan rises, and
    from above where it falls. Two clamps make a clamp, with no rounding.
    """

    def compose(first: Bounds, second: Bounds) -> Bounds:
        return jnp.clip(first[0], *second), jnp.clip(first[1], *second)

    is_fixed = (lax.broadcasted_iota(np.int32, estimates.shape, dim) == 0) | jnp.isnan(estimates)
    low = jnp.where(rises | is_fixed, estimates, -np.inf)
    high = jnp.where(falls | is_fixed, estimates, np.inf)
    return _in_a_tree(compose, (low, high), dim)[0]


def sums_in_a_tree(x: Array, dim: int) -> Array:
    if is_complex(x.dtype):
        return lax.complex(sums_in_a_tree(x.real, dim), sums_in_a_tree(x.imag, dim))
    return _steadied(lax.cumsum(widen(x), dim), x > 0, x < 0, dim)


def _long_float(large: Array, small: Array, exponent: Array | int) -> LongFloat:
    """The head has half of the digits, so that the product of two heads is exact."""
    info = jnp.finfo(large.dtype)
    head = lax.reduce_precision(large + small, info.nexp, (info.nmant - 1) // 2)
    fraction, shift = jnp.frexp(head)
    is_finite = jnp.isfinite(large)
    tail = jnp.where(is_finite, jnp.ldexp((large - head) + small, -shift), 0)
    return jnp.where(is_finite, fraction, large), tail, exponent + shift


def products_in_a_tree(x: Array, dim: int) -> Array:
    """With more digits and more range: every rounding counts, and 0 * (big * big) is not NaN."""
    if is_complex(x.dtype):
        return lax.cumprod(x, dim)

    def multiply(a: LongFloat, b: LongFloat) -> LongFloat:
        return _long_float(a[0] * b[0], a[0] * b[1] + a[1] * (b[0] + b[1]), a[2] + b[2])

    fraction, exponent = jnp.frexp(widen(x))
    factors = _long_float(fraction, jnp.zeros_like(fraction), exponent)
    head, tail, exponent = _in_a_tree(multiply, factors, dim)
    limit = 3 * jnp.finfo(head.dtype).maxexp // 2
    return jnp.ldexp(head + tail, jnp.clip(exponent, -limit, limit))


def log_sums_in_a_tree(x: Array, dim: int) -> Array:
    estimates = _in_a_tree(logaddexp, widen(x), dim)
    if is_complex(x.dtype):
        return estimates
    return _steadied(estimates, x > -np.inf, jnp.zeros(x.shape, bool), dim)


@overridable
def choose_form(in_a_loop: Scan, in_a_tree: Scan) -> Scan:
    return in_a_tree


def _scan(x: Array, dim: int, in_a_loop: Scan, in_a_tree: Scan) -> Array:
    if not x.ndim or not x.size:
        return x
    return choose_form(in_a_loop, in_a_tree)(x, dim % x.ndim)


@rule(aten.cumsum, axes=along_dim(0, is_ordered=True))
def cumsum(x: Array, dim: int, *, out: ArrayType) -> Array:
    x = cast(x, out.dtype)
    if x.ndim and not is_inexact(x.dtype):
        return jnp.cumsum(x, dim)
    return _scan(x, dim, sums_in_a_loop, sums_in_a_tree)


@rule(aten.cumprod, axes=along_dim(0, is_ordered=True))
def cumprod(x: Array, dim: int, *, out: ArrayType) -> Array:
    x = cast(x, out.dtype)
    if x.ndim and not is_inexact(x.dtype):
        return jnp.cumprod(x, dim)
    return _scan(x, dim, products_in_a_loop, products_in_a_tree)


@rule(aten.logcumsumexp, aten._logcumsumexp, axes=along_dim(0, is_ordered=True))
def logcumsumexp(x: Array, dim: int) -> Array:
    return _scan(x, dim, log_sums_in_a_loop, log_sums_in_a_tree)


def _running_extreme(x: Array, dim: int, scan: Scan) -> Indexed:
    """Among equal elements, or NaNs, the index is the latest one's."""
    if not x.ndim:
        return x, jnp.zeros((), np.int64)
    dim %= x.ndim
    x = x.astype(np.uint8) if x.dtype == np.bool_ else x
    extremes = scan(x, dim)
    is_record = (x == extremes) | jnp.isnan(x)
    index = lax.broadcasted_iota(np.int64, x.shape, dim)
    return extremes, lax.cummax(jnp.where(is_record, index, 0), dim)


@rule(aten.cummax, axes=along_dim(0, is_ordered=True))
def cummax(x: Array, dim: int) -> Indexed:
    return _running_extreme(x, dim, lax.cummax)


@rule(aten.cummin, axes=along_dim(0, is_ordered=True))
def cummin(x: Array, dim: int) -> Indexed:
    return _running_extreme(x, dim, lax.cummin)
