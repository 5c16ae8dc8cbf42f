"""Operators that move elements without computing on them."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results, apart, batched, refuse_if, to_sizes
from torch_weft.compiler.rules.dtypes import (
    Array,
    ArrayType,
    Number,
    accumulation_dtype,
    cast,
    is_constant,
)
from torch_weft.compiler.rules.indices import along, reduce_at
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jnp, lax
from torch_weft.sizes.values import blank, true_positions


def _cat_axes(node: PaddedCall) -> Results:
    """The parts are joined with their padding, and then the gaps are closed."""
    [shape], dim = node.shapes, node["dim"] % len(node.shapes[0])
    if isinstance(shape[dim], int) and not any(
        x.varying([dim]) for x in node["tensors"] if x.ndim > dim
    ):
        return node.run()
    parts = [x for x in node["tensors"] if x.ndim == len(shape) and x.layout.shape[dim]]
    held = [x.layout.shape[dim] for x in parts]
    whole = [x.resized(dim, size) for x, size in zip(parts, held, strict=True)]
    [joined] = node.run(tensors=whole, shapes=[[*shape[:dim], sum(held), *shape[dim + 1 :]]])
    node.builder.suggest_bound(shape[dim], sum(held))
    if not any(x.varying([dim]) for x in parts[:-1]):
        return [joined.resized(dim, shape[dim])]
    places = true_positions(node.builder, (shape[dim],))
    for x, end in zip(parts[:-1], itertools.accumulate(held), strict=False):
        gap = x.count([dim]) - x.layout.shape[dim]  # never positive
        places = (places >= gap + end).select(places - gap, places) if x.varying([dim]) else places
    return [joined.taken(dim, places)]


@rule(aten.cat, axes=_cat_axes)
def cat(tensors: Sequence[Array], dim: int, *, out: ArrayType) -> Array:
    # PyTorch lets an empty vector stand among tensors of any rank.
    parts = [cast(x, out.dtype) for x in tensors if x.ndim == out.ndim and x.size]
    return jnp.concatenate(parts, dim) if parts else jnp.zeros(out.shape, out.dtype)


@rule(aten.stack, axes=apart)
def stack(tensors: Sequence[Array], dim: int, *, out: ArrayType) -> Array:
    return jnp.stack([cast(x, out.dtype) for x in tensors], dim)


def _roll_axes(node: PaddedCall) -> Results:
    refuse_if(node.x.varying(node["dims"] or None))
    return node.run()


@rule(aten.roll, axes=_roll_axes)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    if not dims:
        return roll(x.ravel(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.size and x.ndim and (shift := shift % x.shape[dim]):
            # Padding fuses into what reads the result; on the CPU, a concatenation is stored.
            has_wrapped = lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim) < shift
            x = jnp.where(
                has_wrapped, _shifted(x, shift - x.shape[dim], dim), _shifted(x, shift, dim)
            )
    return x


def _shifted(x: Array, shift: int, dim: int) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[dim] = (shift, -shift, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _flip_axes(node: PaddedCall) -> Results:
    x, dims = node.x, node["dims"]
    if not x.varying(dims):
        return node.run()
    for dim in dims:
        x = x.taken(
            dim % x.ndim, true_positions(node.builder, x.axes[dim]) * -1 + x.count([dim]) - 1
        )
    return [x]


@rule(aten.flip, axes=_flip_axes)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


def _pad_axes(node: PaddedCall) -> Results:
    x, widths, [shape] = node.x, list(node["pad"]), node.shapes
    dims = [x.ndim - 1 - index for index in range(len(widths) // 2)]
    for index, dim in enumerate(dims):
        low, high = widths[2 * index : 2 * index + 2]
        if x.varying([dim]) or not isinstance(high, int):
            refuse_if(not isinstance(low, int))
            held = x.layout.shape[dim]
            x = x.filled(node["value"], [dim]).resized(dim, held)
            if isinstance(high, int):
                node.builder.suggest_bound(shape[dim], low + held + high)
            widths[2 * index + 1] = node.builder.bound(shape[dim]) - held - low
    sizes = [node.builder.bound(size) if dim in dims else size for dim, size in enumerate(shape)]
    return [to_sizes(node.run(self=x, pad=widths, shapes=[sizes])[0], shape, dims)]


@rule(aten.constant_pad_nd, varying=("value",), axes=_pad_axes)
def constant_pad(x: Array, pad: Sequence[int], value: Number) -> Array:
    widths = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths[::-1])


def _triangle_axes(node: PaddedCall) -> Results:
    node.pack(node.x, [-2, -1])
    return node.run()


@rule(aten.tril, axes=_triangle_axes)
def tril(x: Array, diagonal: int) -> Array:
    return jnp.tril(x, diagonal)


@rule(aten.triu, axes=_triangle_axes)
def triu(x: Array, diagonal: int) -> Array:
    return jnp.triu(x, diagonal)


@rule(aten.trace.default)
def trace(x: Array, *, out: ArrayType) -> Array:
    return cast(jnp.diagonal(x), accumulation_dtype(out.dtype)).sum()


def _repeat_axes(node: PaddedCall) -> Results:
    x, axes = node.x, [axis for count in node["repeats"] for axis in ((count,), (1,))]
    return [x.spread(range(len(axes) + 1 - 2 * x.ndim, len(axes), 2), axes)]


@rule(aten.repeat.default, axes=_repeat_axes)
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


@rule(aten.pixel_shuffle.default, axes=batched(3))
def pixel_shuffle(x: Array, factor: int, *, out: ArrayType) -> Array:
    if not x.size:
        return x
    blocks = x.reshape(-1, factor, factor, *x.shape[-2:])
    return blocks.transpose(0, 3, 1, 4, 2).reshape(out.shape)


@rule(aten.pixel_unshuffle.default, axes=batched(3))
def pixel_unshuffle(x: Array, factor: int, *, out: ArrayType) -> Array:
    if not x.size:
        return x
    blocks = x.reshape(-1, out.shape[-2], factor, out.shape[-1], factor)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(out.shape)


@rule(aten.channel_shuffle.default)
def channel_shuffle(x: Array, groups: int) -> Array:
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    return grouped.swapaxes(1, 2).reshape(x.shape)


def _slice_backward_axes(node: PaddedCall) -> Results:
    grad, sizes = node.x, node["input_sizes"]
    dim, is_whole_slice = node["dim"] % len(sizes), grad.ndim == len(sizes)
    if isinstance(sizes[dim], int) and not (is_whole_slice and grad.varying([dim])):
        return node.run(input_sizes=node.bounds(sizes))
    refuse_if(not grad.layout.numel)
    if not is_whole_slice:
        grad = grad.spread([d for d in range(len(sizes)) if d != dim], [(1,)] * len(sizes))
    start = blank(node.builder, [], torch.int64)
    start = start.then(aten.fill.Scalar, start, node.get("start", node.get("index")))
    start = (
        (start < 0).select(start + grad.number(sizes[dim]), start).elementwise(aten.relu.default)
    )
    placed, gaps = grad.placed(dim, (sizes[dim],), start.to(torch.int32), node.get("step", 1))
    return [placed.masked(gaps, 0)]


@rule(aten.select_backward.default, varying=("index",), axes=_slice_backward_axes)
def select_backward(grad: Array, sizes: Sequence[int], dim: int, index: Number) -> Array:
    return slice_backward(jnp.expand_dims(grad, dim), sizes, dim, index, None, 1)


@rule(aten.slice_backward.default, varying=("start", "end"), axes=_slice_backward_axes)
def slice_backward(
    grad: Array, sizes: Sequence[int], dim: int, start: Number, end: Number, step: int
) -> Array:
    """The shape of `grad` already says where the slice ends."""
    if not grad.size:
        return jnp.zeros(sizes, grad.dtype)
    dim %= len(sizes)

    def padded(low: int, high: int) -> Array:
        gaps = step - 1 if grad.shape[dim] > 1 else 0
        widths = [(low, high, gaps) if d == dim else (0, 0, 0) for d in range(grad.ndim)]
        return lax.pad(grad, jnp.zeros((), grad.dtype), widths)

    start = start + sizes[dim] * (start < 0)
    if is_constant(start):
        start = max(start, 0)
        return padded(start, sizes[dim] - start - (grad.shape[dim] - 1) * step - 1)
    start = jnp.maximum(cast(start, np.int64), 0)
    return lax.dynamic_update_slice_in_dim(jnp.zeros(sizes, grad.dtype), padded(0, 0), start, dim)


@rule(aten.unfold_backward.default)
def unfold_backward(grad: Array, sizes: Sequence[int], dim: int, size: int, step: int) -> Array:
    if not sizes:
        return grad.sum()
    dim %= len(sizes)
    positions = step * jnp.arange(grad.shape[dim])[:, None] + jnp.arange(size)
    windows = jnp.moveaxis(grad, -1, dim + 1)
    return reduce_at(jnp.zeros(sizes, grad.dtype), along(dim, positions), windows, "sum")
