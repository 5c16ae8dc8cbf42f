"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results, apart, batched
from torch_weft.compiler.rules.context import overridable, target
from torch_weft.compiler.rules.dtypes import (
    Array,
    ArrayType,
    DType,
    Number,
    accumulation_dtype,
    cast,
    is_constant,
    widen,
)
from torch_weft.compiler.rules.ops.arithmetic import scaled
from torch_weft.compiler.rules.table import ALL, aten, rule
from torch_weft.internals.lazy_jax import jax, jnp, lax


def precision(allow_fast: bool) -> lax.Precision:
    return lax.Precision.DEFAULT if allow_fast else lax.Precision.HIGHEST


@overridable
def as_factor(x: Array) -> Array:
    """`x` in the dtype in which products and convolutions take it."""
    return x


def contract(a: Array, b: Array, dimensions: lax.DotDimensionNumbers) -> Array:
    """`lax.dot_general`, accumulated and returned in float32 at least."""
    a, b = as_factor(a), as_factor(b)
    dtype = accumulation_dtype(a.dtype)
    return lax.dot_general(a, b, dimensions, precision(target().fast_matmul), dtype)


def _product_axes(node: PaddedCall) -> Results:
    """The factors are the last two tensors."""
    *_, (first, left), (second, right) = node.operands.items()
    depth = max(right.ndim - 2, 0)
    return node.run({first: left.filled(0, [-1]), second: right.filled(0, [depth])})


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, axes=_product_axes)
def product(a: Array, b: Array) -> Array:
    batch = tuple(range(a.ndim - 2))
    return contract(a, b, (((a.ndim - 1,), (len(batch),)), (batch, batch)))


@overridable
def biased_product(a: Array, b: Array, bias: Array) -> Array:
    return _weighted_sum(bias, product(a, b), 1, 1)


@rule(aten.mm.dtype, aten.bmm.dtype, axes=_product_axes)
def product_as(a: Array, b: Array, out_dtype: DType) -> Array:
    return product(a, b)


@rule(aten.vdot)
def vdot(a: Array, b: Array) -> Array:
    return product(a.conj(), b)


@rule(aten._int_mm)
def int_mm(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (((1,), (0,)), ((), ())), preferred_element_type=np.int32)


# The CPU's kernel crashes on rows that are not aligned, as a miniature's are.
@rule(aten._weight_int8pack_mm, probe=False, axes=batched(1))
def weight_int8pack_mm(x: Array, weight: Array, scales: Array) -> Array:
    return product(x, cast(weight, x.dtype).T) * widen(scales)


def _weighted_sum(x: Array, update: Array, beta: Number, alpha: Number) -> Array:
    x, update = cast(x, update.dtype), scaled(update, alpha)
    # With beta = 0, x is ignored even where it is NaN.
    if is_constant(beta):
        return update + scaled(x, beta) if beta else update
    return jnp.where(beta == 0, update, update + scaled(x, beta))


@rule(aten.baddbmm.default, aten.addmv, varying=(ALL,), axes=_product_axes)
def add_product(x: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    return _weighted_sum(x, product(a, b), beta, alpha)


@rule(aten.addmm.default, varying=(ALL,), axes=_product_axes)
def linear(x: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    if all(is_constant(factor) and factor == 1 for factor in (beta, alpha)):
        return biased_product(a, b, x)
    return add_product(x, a, b, beta, alpha)


def _infer_add_product_as(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype, **_: object
) -> torch.Tensor:
    """PyTorch's meta kernel takes `out_dtype` for `beta`."""
    result = (aten.mm.dtype if a.ndim == 2 else aten.bmm.dtype)(a, b, out_dtype)
    return result.copy_(x.expand_as(result))


@rule(aten.addmm.dtype, aten.baddbmm.dtype, varying=(ALL,), infer=_infer_add_product_as)
def add_product_as(
    x: Array, a: Array, b: Array, out_dtype: DType, beta: Number, alpha: Number
) -> Array:
    return add_product(x, a, b, beta, alpha)


@rule(aten._addmm_activation, varying=(ALL,), axes=_product_axes)
def addmm_activation(
    x: Array, a: Array, b: Array, beta: Number, alpha: Number, use_gelu: bool
) -> Array:
    result = add_product(x, a, b, beta, alpha)
    return jax.nn.gelu(result, approximate=False) if use_gelu else jnp.maximum(result, 0)


@rule(aten.addbmm, varying=(ALL,))
def addbmm(x: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    return _weighted_sum(x, contract(a, b, (((0, 2), (0, 1)), ((), ()))), beta, alpha)


@rule(aten.addr, varying=(ALL,))
def addr(x: Array, a: Array, b: Array, beta: Number, alpha: Number, *, out: ArrayType) -> Array:
    a, b = (widen(cast(vector, out.dtype)) for vector in (a, b))
    return _weighted_sum(x, a[:, None] * b, beta, alpha)


@rule(aten.linalg_cross, axes=apart)
def cross(a: Array, b: Array, dim: int) -> Array:
    return jnp.cross(widen(a), widen(b), axis=dim)


@rule(aten._trilinear)
def trilinear(
    a: Array,
    b: Array,
    c: Array,
    a_lacks: Sequence[int],
    b_lacks: Sequence[int],
    c_lacks: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int,
    *,
    out: ArrayType,
) -> Array:
    """The product of three tensors that each lack some dimensions, summed over some."""
    ndim = a.ndim + len(a_lacks)

    def all_but(dims: Sequence[int]) -> list[int]:
        return sorted(set(range(ndim)) - {dim % ndim for dim in dims})

    labels = [all_but(dims) for dims in (a_lacks, b_lacks, c_lacks)]
    kept = [dim for dim in all_but(summed) if any(dim in own for own in labels)]
    operands = [part for pair in zip(map(widen, (a, b, c)), labels, strict=True) for part in pair]
    result = jnp.einsum(*operands, kept, precision=precision(target().fast_matmul))
    return result.reshape(out.shape)
