"""Sorting, and selection by rank. NaN is greater than every number, and ties keep their order."""

import math
from collections.abc import Callable

import numpy as np
import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results
from torch_weft.compiler.rules.context import overridable
from torch_weft.compiler.rules.dtypes import Array, ArrayType, cast, is_float, widen
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jnp, lax
from torch_weft.sizes.builder import Result
from torch_weft.sizes.values import Extreme, Padded, dense

Indexed = tuple[Array, Array]
Types = list[ArrayType]


def ordering_keys(x: Array) -> Array:
    """Signed integers of 32 or 64 bits that are ordered as `x` is. XLA compares those fastest."""
    if not is_float(x.dtype):
        if x.dtype == np.uint64:
            return cast(x ^ np.uint64(1 << 63), np.int64)
        return cast(x, np.promote_types(x.dtype, np.int32))
    x = widen(x)
    bits = lax.bitcast_convert_type(x, np.int32 if x.dtype == np.float32 else np.int64)
    largest = np.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(x), largest, jnp.where(bits < 0, -(bits & largest), bits))


def _sorting_order(x: Array, descending: bool = False) -> Array:
    """Along the last dimension."""
    keys = ~ordering_keys(x) if descending else ordering_keys(x)
    is_short = x.shape[-1] < 1 << 31
    index = lax.broadcasted_iota(np.int32 if is_short else np.int64, x.shape, x.ndim - 1)
    return stable_order(keys, index)


@overridable
def stable_order(keys: Array, index: Array) -> Array:
    return lax.sort((keys, index), is_stable=True)[1]


def _select(x: Array, dim: int, out: Types, choose: Callable[[Array], Array]) -> Indexed:
    """The elements and indices that `choose` picks along the last dimension of its argument."""
    if not x.size or not x.ndim:
        return jnp.resize(x, out[0].shape), jnp.zeros(out[0].shape, np.int64)
    rows = jnp.moveaxis(x, dim, -1)
    index = choose(rows)
    values, index = (
        jnp.moveaxis(a, -1, dim).reshape(out[0].shape) for a in (_at(rows, index), index)
    )
    return values, index


def _at(rows: Array, index: Array) -> Array:
    return jnp.take_along_axis(rows, index, -1, mode="promise_in_bounds")


def _sort_axes(node: PaddedCall) -> Results:
    """The padding sorts last, and ties keep their order. That serves for the first few too."""
    x, dim, is_descending = node.x, node["dim"], node.get("descending", node.get("largest"))
    if not x.varying([dim]):
        return node.run()
    last = math.nan if x.dtype.is_floating_point else Extreme.HIGHEST
    x = x.packed([dim]).filled(Extreme.LOWEST if is_descending else last, [dim])
    layouts = [dense(x.layout.shape, range(x.ndim), dtype) for dtype in (x.dtype, torch.int64)]
    options = {"stable": True, "dim": dim, "descending": is_descending}
    made = node.builder.add(*node.builder.call(aten.sort.stable, [x.result()], options, layouts))
    results = (Padded.of(node.builder, Result(made, number), x.axes) for number in (0, 1))
    return [result.resized(dim, node.shapes[0][dim]) for result in results]


@rule(aten.sort.default, aten.sort.stable, axes=_sort_axes)
def sort(
    x: Array, dim: int, descending: bool, stable: bool | None = None, *, out: Types
) -> Indexed:
    return _select(x, dim, out, lambda rows: _sorting_order(rows, descending))


@rule(aten.topk, axes=_sort_axes)
def topk(x: Array, k: int, dim: int, largest: bool, is_sorted: bool, *, out: Types) -> Indexed:
    def choose(rows: Array) -> Array:
        rows = widen(rows)
        if rows.dtype != np.float32:  # XLA has a fast kernel for no other
            return _sorting_order(rows, descending=largest)[..., :k]
        # That kernel puts a NaN first or last according to its sign bit.
        nan = np.copysign(np.float32("nan"), np.float32(1 if largest else -1))
        return lax.top_k(jnp.where(jnp.isnan(rows), nan, rows if largest else -rows), k)[1]

    return _select(x, dim, out, choose)


@rule(aten.kthvalue)
def kthvalue(x: Array, k: int, dim: int, keepdim: bool, *, out: Types) -> Indexed:
    return _select(x, dim, out, lambda rows: _sorting_order(rows)[..., k - 1 : k])


def _median_index(rows: Array) -> Array:
    is_nan, middle = jnp.isnan(rows), (rows.shape[-1] - 1) // 2
    index = _sorting_order(rows)[..., middle : middle + 1]
    return jnp.where(is_nan.any(-1, keepdims=True), is_nan.argmax(-1, keepdims=True), index)


def _nanmedian_index(rows: Array) -> Array:
    numbers = (~jnp.isnan(rows)).sum(-1, keepdims=True)
    return _at(_sorting_order(rows), (jnp.where(numbers, numbers, rows.shape[-1]) - 1) // 2)


def _of_all(x: Array, choose: Callable[[Array], Array]) -> Array:
    if x.size:
        return _at(x.ravel(), choose(x.ravel()))[0]
    # The CPU converts a NaN, which gives the lowest value of a wide integer.
    is_wide_integer = x.dtype in (np.int32, np.int64)
    return jnp.asarray(np.iinfo(x.dtype).min if is_wide_integer else jnp.nan)


@rule(aten.median.default)
def median_of_all(x: Array) -> Array:
    return _of_all(x, _median_index)


@rule(aten.nanmedian.default)
def nanmedian_of_all(x: Array) -> Array:
    return _of_all(x, _nanmedian_index)


@rule(aten.median.dim)
def median(x: Array, dim: int, keepdim: bool, *, out: Types) -> Indexed:
    return _select(x, dim, out, _median_index)


@rule(aten.nanmedian.dim)
def nanmedian(x: Array, dim: int, keepdim: bool, *, out: Types) -> Indexed:
    return _select(x, dim, out, _nanmedian_index)


@rule(aten.mode)
def mode(x: Array, dim: int, keepdim: bool, *, out: Types) -> Indexed:
    """The smallest of the most frequent values, at its last occurrence."""

    def choose(rows: Array) -> Array:
        order, last = _sorting_order(rows), rows.ndim - 1
        ordered = _at(rows, order)
        position = lax.broadcasted_iota(np.int64, rows.shape, last)
        run_starts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, -1), position, 0), last)
        return _at(order, (position - run_starts).argmax(-1, keepdims=True))

    return _select(x, dim, out, choose)
