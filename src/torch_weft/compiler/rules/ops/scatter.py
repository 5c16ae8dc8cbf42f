"""Operators that write at the positions in an index tensor, or under a mask."""

import math
from collections.abc import Sequence

import numpy as np

from torch_weft.compiler.rules.axes import (
    PaddedCall,
    Results,
    for_reading,
    refuse_unequal,
    with_spare_slice,
)
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import (
    Array,
    Number,
    accumulation_dtype,
    cast,
    is_constant,
    widen,
)
from torch_weft.compiler.rules.indices import along, compact, ranks, reduce_at, require_in_bounds
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jnp, lax

_REDUCTIONS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


def _written(node: PaddedCall) -> Results:
    x, dim, index = node.x, node["dim"], node["index"]
    if not index.varying():
        return node.run(index=for_reading(node, x, dim, index))
    wider, index = with_spare_slice(x, dim, index)
    [result] = node.run(self=wider, index=index, shapes=[wider.dims])
    return [result.resized(dim, x.dims[dim])]


def _scatter_axes(node: PaddedCall) -> Results:
    refuse_unequal(node.x, node["index"], but=node["dim"])
    if source := node.operands.get("src"):
        refuse_unequal(source, node["index"])
    return _written(node)


@rule(aten.scatter_reduce.two, can_fail=True, axes=_scatter_axes)
def scatter_reduce(
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    target, index, source = jnp.atleast_1d(x, index, source)
    dim %= target.ndim
    require_in_bounds(index, dim, target.shape[dim], RuntimeError)
    where = tuple(
        index if d == dim else lax.broadcasted_iota(index.dtype, index.shape, d)
        for d in range(index.ndim)
    )
    source = lax.slice(source, [0] * index.ndim, index.shape)
    reduction = reduce and _REDUCTIONS.get(reduce, reduce)
    return reduce_at(target, where, source, reduction, include_self).reshape(x.shape)


@rule(aten.scatter.src, aten.scatter.reduce, can_fail=True, axes=_scatter_axes)
def scatter(x: Array, dim: int, index: Array, source: Array, *, reduce: str | None = None) -> Array:
    return scatter_reduce(x, dim, index, source, reduce)


@rule(
    aten.scatter.value,
    aten.scatter.value_reduce,
    can_fail=True,
    varying=("value",),
    axes=_scatter_axes,
)
def scatter_value(
    x: Array, dim: int, index: Array, value: Number, *, reduce: str | None = None
) -> Array:
    source = jnp.broadcast_to(cast(value, x.dtype), index.shape)
    return scatter_reduce(x, dim, index, source, reduce)


@rule(aten.scatter_add.default, can_fail=True, axes=_scatter_axes)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter_reduce(x, dim, index, source, "sum")


def _update_slices(
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduction: str | None = None,
    include_self: bool = True,
    kind: type[Exception] = IndexError,
    wraps: bool = False,
) -> Array:
    target, source = jnp.atleast_1d(x, source)
    dim %= target.ndim
    require_in_bounds(index, dim, target.shape[dim], kind, wraps)
    if reduction is None and not wraps and index.size == 1 and source.size and target.size:
        # As a cache is written. XLA does that in place only if it need not keep the old slice.
        start = cast(index.reshape(()), np.int64)
        updated = lax.dynamic_update_slice_in_dim(target, source, start, dim)
        return lax.optimization_barrier(updated).reshape(x.shape)
    where = along(dim, index.ravel())
    return reduce_at(target, where, source, reduction, include_self).reshape(x.shape)


@rule(aten.index_reduce.default, can_fail=True, axes=_written)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    return _update_slices(x, dim, index, source, reduce, include_self)


@rule(aten.index_add.default, can_fail=True, varying=("alpha",), axes=_written)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Number) -> Array:
    is_scaled = not is_constant(alpha) or alpha != 1
    if is_scaled:
        source = widen(source) * cast(alpha, accumulation_dtype(x.dtype))
    # The CPU hands these cases to `scatter_add`, which raises another type.
    is_outer = x.ndim > 1 and dim % x.ndim in (0, x.ndim - 1)
    kind = RuntimeError if is_outer and index.dtype == np.int64 and not is_scaled else IndexError
    return _update_slices(x, dim, index, source, "sum", kind=kind)


@rule(aten.index_copy.default, can_fail=True, axes=_written)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _update_slices(x, dim, index, source)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, can_fail=True, varying=("value",))
def index_fill(x: Array, dim: int, index: Array, value: Array | Number) -> Array:
    return _update_slices(x, dim, index, cast(value, x.dtype), wraps=True)


@rule(aten.put.default, can_fail=True)
def put(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    reduction = "sum" if accumulate else None
    flat = _update_slices(x.ravel(), 0, index, source.ravel(), reduction, wraps=True)
    return flat.reshape(x.shape)


@rule(aten.masked_scatter.default, can_fail=True)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    count = mask.sum()
    message = f"the mask selects {{}} elements, but the source has only {source.size}"
    require(count <= source.size, RuntimeError, message, count)
    if not x.size or not source.size:
        return x
    return jnp.where(mask, source.ravel().at[ranks(mask)].get(mode="clip").reshape(x.shape), x)


@rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Array, mask: Array, sizes: Sequence[int]) -> Array:
    grad, mask = jnp.broadcast_arrays(grad, mask)
    return compact(grad, mask, math.prod(sizes)).reshape(sizes)
