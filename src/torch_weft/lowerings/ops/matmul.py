"""Matrix products."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.context import target
from torch_weft.lowerings.dtypes import Array, Number, accumulation_dtype, is_constant, widen
from torch_weft.lowerings.ops.arithmetic import scaled
from torch_weft.lowerings.table import ALL, aten, rule


def precision(allow_fast: bool) -> lax.Precision:
    return lax.Precision.DEFAULT if allow_fast else lax.Precision.HIGHEST


def contract(a: Array, b: Array, dimensions: Any) -> Array:
    """`lax.dot_general`, accumulated and returned in float32 at least."""
    if target().platform == "cpu":  # its fast kernels are for float32
        a, b = widen(a), widen(b)
    dtype = accumulation_dtype(a.dtype)
    return lax.dot_general(a, b, dimensions, precision(target().fast_matmul), dtype)


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def product(a: Array, b: Array) -> Array:
    batch = tuple(range(a.ndim - 2))
    return contract(a, b, (((a.ndim - 1,), (len(batch),)), (batch, batch)))


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv, varying=(ALL,))
def add_product(x: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    result = scaled(product(a, b), alpha)
    # With beta = 0, x is ignored even where it is NaN.
    if is_constant(beta):
        return result + scaled(widen(x), beta) if beta else result
    return result + jnp.where(beta == 0, 0, scaled(widen(x), beta))
