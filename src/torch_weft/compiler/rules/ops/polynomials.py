"""Orthogonal polynomials. The degree is a tensor too; it is truncated, and negative gives 0."""

import functools
from collections.abc import Callable

import numpy as np

from torch_weft.compiler.rules.axes import apart_on_ones
from torch_weft.compiler.rules.dtypes import Array, cast
from torch_weft.compiler.rules.elementwise import divide, elementwise
from torch_weft.compiler.rules.table import aten
from torch_weft.internals.lazy_jax import ArrayLike, jnp, lax

# (k, the polynomial of degree k, that of degree k - 1) -> that of degree k + 1
Recurrence = Callable[[Array, Array, Array], Array]
State = tuple[Array | int, Array, Array]  # the arguments of a `Recurrence`
_MAX_HERMITE_DEGREE = {np.dtype(np.float32): 128, np.dtype(np.float64): 512}  # NaN beyond
_MAX_CHEBYSHEV_STEPS = 8  # inside (-1, 1), higher degrees have a closed form


def _recur(degree: Array, linear: Array, following: Recurrence) -> Array:
    degree, linear = jnp.broadcast_arrays(degree, linear)

    def is_unfinished(state: State) -> Array:
        k, current, _ = state
        return (cast(k, degree.dtype) < degree) & ~jnp.isnan(current)

    def step(state: State) -> State:
        k, current, previous = state
        value = following(cast(k, linear.dtype), current, previous)
        return k + 1, jnp.where(is_unfinished(state), value, current), current

    start: State = (1, linear, jnp.ones_like(linear))
    _, value, _ = lax.while_loop(lambda state: is_unfinished(state).any(), step, start)
    return jnp.where(degree >= 1, value, degree == 0)


def _finite(degree: Array) -> Array:
    """The CPU converts a degree that no int64 holds to a negative one."""
    return jnp.where(jnp.abs(degree) < 2.0**63, jnp.trunc(degree), -1)


def _chebyshev(kind: str, is_shifted: bool, x: Array, degree: Array) -> Array:
    x, n = 2 * x - 1 if is_shifted else x, _finite(degree)
    angle = lax.acos(x)
    forms: dict[str, tuple[Array, Array, ArrayLike, ArrayLike]] = {
        "t": (x, lax.cos(n * angle), 1, 1),
        "u": (2 * x, lax.sin((n + 1) * angle) / lax.sin(angle), n + 1, n + 1),
        "v": (2 * x - 1, lax.cos((n + 0.5) * angle) / lax.cos(angle / 2), 1, 2 * n + 1),
        "w": (2 * x + 1, lax.sin((n + 0.5) * angle) / lax.sin(angle / 2), 2 * n + 1, 1),
    }
    linear, inside, at_one, at_minus_one = forms[kind]
    at_ends = jnp.where(x > 0, at_one, (1 - 2 * (n % 2)) * at_minus_one)
    is_closed = (jnp.abs(x) <= 1) & (n > _MAX_CHEBYSHEV_STEPS)
    stepped = _recur(jnp.where(is_closed, 0, n), linear, lambda k, p, q: 2 * x * p - q)
    return jnp.where(is_closed, jnp.where(jnp.abs(x) == 1, at_ends, inside), stepped)


for _kind in "tuvw":
    for _prefix in ("", "shifted_"):
        _op = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        elementwise(_op, axes=apart_on_ones)(functools.partial(_chebyshev, _kind, bool(_prefix)))


def _hermite(x: Array, degree: Array, scale: int) -> Array:
    is_too_high = _finite(degree) > _MAX_HERMITE_DEGREE[x.dtype]
    degree = jnp.where(is_too_high, 0, _finite(degree))
    value = _recur(degree, scale * x, lambda k, p, q: scale * x * p - scale * k * q)
    return jnp.where(is_too_high, jnp.nan, value)


elementwise(aten.special_hermite_polynomial_h, axes=apart_on_ones)(
    functools.partial(_hermite, scale=2)
)
elementwise(aten.special_hermite_polynomial_he, axes=apart_on_ones)(
    functools.partial(_hermite, scale=1)
)


@elementwise(aten.special_laguerre_polynomial_l, axes=apart_on_ones)
def laguerre(x: Array, degree: Array) -> Array:
    return _recur(
        _finite(degree), 1 - x, lambda k, p, q: divide((2 * k + (1 - x)) * p - k * q, k + 1)
    )


@elementwise(aten.special_legendre_polynomial_p, axes=apart_on_ones)
def legendre(x: Array, degree: Array) -> Array:
    return _recur(_finite(degree), x, lambda k, p, q: divide((2 * k + 1) * x * p - k * q, k + 1))
