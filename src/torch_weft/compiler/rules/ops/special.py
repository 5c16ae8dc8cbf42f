"""The error function, the gamma function, and their relatives."""

import math
from collections.abc import Callable

import numpy as np

from torch_weft.compiler.rules.axes import apart_on_ones
from torch_weft.compiler.rules.dtypes import Array, cast
from torch_weft.compiler.rules.elementwise import elementwise
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jax, jax_special, jnp, lax

# B(2k) / (2k)! for k from 1, where B are the Bernoulli numbers.
_EULER_MACLAURIN = [
    bernoulli / math.factorial(2 * k)
    for k, bernoulli in enumerate(
        (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510), 1
    )
]
_ZETA_TERMS = 10  # summed directly, before the Euler-Maclaurin tail
_ERFCX_ASYMPTOTIC = 25.0  # beyond this, erfc nears underflow

elementwise(aten.erf)(lambda x: lax.erf(x))
elementwise(aten.erfc)(lambda x: lax.erfc(x))
elementwise(aten.erfinv)(lambda x: lax.erf_inv(x))


def in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    """For formulas that cancel, or magnify an error, by more than float32 can spare."""

    def widened(*arrays: Array) -> Array:
        with jax.enable_x64(True):
            return function(*(cast(x, np.float64) for x in arrays))

    return widened


@elementwise(aten.special_erfcx)
@in_double
def erfcx(x: Array) -> Array:
    terms = [(-0.5) ** k * math.prod(range(1, 2 * k, 2)) for k in reversed(range(8))]
    far = jnp.polyval(np.array(terms), 1 / (x * x)) / (x * math.sqrt(math.pi))
    return jnp.where(x > _ERFCX_ASYMPTOTIC, far, lax.exp(x * x) * lax.erfc(x))


@elementwise(aten.special_log_ndtr)
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, lax.log(erfcx(-t) / 2) - t * t, lax.log1p(-lax.erfc(t) / 2))


@elementwise(aten.special_ndtri)
def ndtri(p: Array) -> Array:
    return jnp.where((p < 0) | (p > 1), jnp.nan, jax_special.ndtri(p))


elementwise(aten.lgamma)(in_double(lambda x: lax.lgamma(x)))


@elementwise(aten.digamma)
@in_double
def digamma(x: Array) -> Array:
    at_ends = jnp.where(x == 0, jnp.copysign(jnp.inf, -x), x)
    return jnp.where((x == 0) | (x == jnp.inf), at_ends, lax.digamma(x))


@elementwise(aten.special_zeta, axes=apart_on_ones)
@in_double
def zeta(x: Array, q: Array) -> Array:
    x, q = jnp.broadcast_arrays(x, q)
    # Left of zero the terms mirror those to its right, which spares a sum of |q| of them.
    is_left = q < 0
    fraction = q - jnp.floor(q)
    starts = jnp.stack([jnp.where(is_left, fraction, q), 1 - fraction, 1 - q])
    right, nearest, farthest = _hurwitz_series(x, starts)
    total = right + jnp.where(is_left, (1 - 2 * (x % 2)) * (nearest - farthest), 0)
    total = jnp.where(is_left & (x != jnp.floor(x)), jnp.nan, total)
    is_pole = (x == 1) | ((q <= 0) & (q == jnp.floor(q)))
    return jnp.where(x < 1, jnp.nan, jnp.where(is_pole, jnp.inf, total))


def _hurwitz_series(x: Array, q: Array) -> Array:
    """The sum of (q + k) ** -x over k from 0, for positive q."""
    head = lax.fori_loop(0, _ZETA_TERMS, lambda k, total: total + (q + k) ** -x, jnp.zeros_like(q))
    q = q + _ZETA_TERMS
    tail, factor, first = q / (x - 1) + 0.5, x / q, q**-x
    for k, coefficient in enumerate(_EULER_MACLAURIN):
        tail += coefficient * factor
        factor *= (x + 2 * k + 1) * (x + 2 * k + 2) / (q * q)
    return head + jnp.where(first == 0, 0, first * tail)


@rule(aten.polygamma, is_wide=True)
def polygamma(order: int, x: Array) -> Array:
    if order == 0:
        return digamma(x)
    scale = lax.exp(np.float64(math.lgamma(order + 1)))
    return (-1) ** (order + 1) * scale * zeta(order + 1, x)


def _incomplete_gamma(a: Array, x: Array, is_upper: bool) -> Array:
    a, x = jnp.broadcast_arrays(a, x)
    is_full, is_empty = (a == 0) | (x == jnp.inf), (x == 0) | (a == jnp.inf)
    is_undefined = (a < 0) | (x < 0) | ((a == x) & is_full) | ((a == 0) & jnp.isnan(x))
    is_edge = is_full | is_empty | is_undefined
    function = lax.igammac if is_upper else lax.igamma
    inside = function(jnp.where(is_edge, 1, a), jnp.where(is_edge, 1, x))
    return jnp.where(is_undefined, jnp.nan, jnp.where(is_edge, is_full ^ is_upper, inside))


@elementwise(aten.igamma, axes=apart_on_ones)
@in_double
def igamma(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, is_upper=False)


@elementwise(aten.igammac, axes=apart_on_ones)
@in_double
def igammac(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, is_upper=True)
