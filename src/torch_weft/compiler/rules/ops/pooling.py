"""Max and average pooling: sliding, adaptive and fractional, one axis at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_weft.compiler.rules.axes import (
    PaddedCall,
    Results,
    batched,
    rank_of,
    refuse_if,
    swept_shape,
    to_sizes,
)
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import Array, ArrayType, cast, is_float, widen
from torch_weft.compiler.rules.table import F, aten, composite, rule
from torch_weft.compiler.rules.windows import (
    MAX_UNROLLED,
    OUTSIDE,
    Taps,
    along,
    apply_taps,
    is_inside,
    per_axis,
    pick,
    pull_back_taps,
    sliding,
)
from torch_weft.internals.lazy_jax import jax, jnp, lax
from torch_weft.sizes.positions import PADDED_POSITIONS, TRUE_POSITIONS
from torch_weft.sizes.values import Extreme, Filler

Ints = Sequence[int]
Candidate = tuple[Array, Array]  # a value, and its index in the flattened plane

_NO_INDEX = np.int32(np.iinfo(np.int32).max)


def _in_2d_and_3d(name: str, **properties: object) -> Callable[[F], F]:
    """Register a rule that takes the number of pooled axes first. `{}` in `name` is that number."""

    def register(lower: F) -> F:
        for rank in (2, 3):
            op = getattr(aten, name.format(rank)).default
            rule(op, **properties)(functools.partial(lower, rank))
        return lower

    return register


def _sliding_tables(
    counts: Ints, kernel: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,)
) -> list[np.ndarray]:
    geometry = (per_axis(v, len(counts)) for v in (kernel, stride or kernel, padding, dilation))
    return [sliding(*axis) for axis in zip(counts, *geometry, strict=True)]


def _adaptive_tables(sizes: Ints, counts: Ints) -> list[np.ndarray]:
    tables = []
    for size, count in zip(sizes, counts, strict=True):
        outputs = np.arange(count)[:, None]
        starts, ends = outputs * size // max(count, 1), -(-(outputs + 1) * size // max(count, 1))
        positions = starts + np.arange((ends - starts).max(initial=1))
        tables.append(np.where(positions < ends, positions, OUTSIDE))
    return tables


def _greater(a: Candidate, b: Candidate) -> Candidate:
    """As on the CPU: the first of equal values, but the last NaN."""
    (a_value, a_index), (b_value, b_index) = a, b
    is_later_nan = (b_value != b_value) & ((a_value == a_value) | (b_index > a_index))
    b_wins = (b_value > a_value) | ((b_value == a_value) & (b_index < a_index)) | is_later_nan
    return lax.max(a_value, b_value), lax.select(b_wins, b_index, a_index)


def _plane_indices(x: Array, rank: int) -> Array:
    plane = x.shape[-rank:]
    return jnp.broadcast_to(lax.iota(np.int32, math.prod(plane)).reshape(plane), x.shape)


def _maximum(x: Array, tables: list[np.ndarray]) -> Candidate:
    lowest = np.array(-np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min, x.dtype)

    def taps(best: Candidate, axis: int, positions: np.ndarray) -> Candidate:
        return pick(best[0], axis, positions, lowest), pick(best[1], axis, positions, _NO_INDEX)

    best = x, _plane_indices(x, len(tables))
    for axis, table in enumerate(tables, x.ndim - len(tables)):
        if table.shape[1] > MAX_UNROLLED:
            best = lax.reduce(taps(best, axis, table), (lowest, _NO_INDEX), _greater, (axis + 1,))
        else:
            best = functools.reduce(_greater, [taps(best, axis, column) for column in table.T])
    return best


def _into_planes(values: Array, indices: Array, shape: Ints, rank: int, how: str) -> Array:
    """Zeros of `shape`, with `values` added or set at `indices` of each flattened plane."""
    planes = math.prod(shape[:-rank])
    if not values.size:
        return jnp.zeros(shape, values.dtype)

    def fill(values: Array, indices: Array) -> Array:
        blank = jnp.zeros(math.prod(shape[-rank:]), values.dtype)
        return getattr(blank.at[indices], how)(values, mode="drop", wrap_negative_indices=False)

    flat = values.reshape(planes, -1), cast(indices, np.int32).reshape(planes, -1)
    return jax.vmap(fill)(*flat).reshape(shape)


def _maximum_backward(grad: Array, x: Array, indices: Array, tables: list[np.ndarray]) -> Array:
    rank = len(tables)
    windows = [Taps(t).transposed(n) for t, n in zip(tables, x.shape[-rank:], strict=True)]
    if any(taps.positions.shape[1] > 1 for taps in windows):
        return _into_planes(widen(grad), indices, x.shape, rank, "add")
    # Each input is in one window at most, so it only has to ask whether it won there.
    has_won = apply_taps(cast(indices, np.int32), windows) == _plane_indices(x, rank)
    return jnp.where(has_won, apply_taps(grad, windows), 0)


def _sliding_axes(forward: str, filler: Filler, node: PaddedCall) -> Results:
    """Of an operator or its gradient. A maximum's index counts the true plane's elements."""
    rank = rank_of(node)
    x, grad, plane = node["self"], node.get("grad_output"), range(-rank, 0)
    if not x.varying(plane):
        return node.run(indices=node["indices"].filled(0)) if node.get("indices") else node.run()
    # An average's divisor may depend on where the true edge is.
    is_cut_off = node["ceil_mode"] or (any(node["padding"]) and not node.get("count_include_pad"))
    refuse_if(is_cut_off and filler == 0)
    node.pack(x, plane)
    names = "kernel_size", "stride", "padding", *["dilation", "ceil_mode"] * (filler != 0)
    swept = swept_shape(getattr(aten, forward.format(rank)).default, x, *map(node.get, names))
    axis = tuple(x.dims[-rank:])
    if grad is None:
        shapes = [[*x.dims[:-rank], *swept[-rank:]]] * len(node.shapes)
        results = node.run(self=x.filled(filler, plane), shapes=shapes)
        values, *indices = (to_sizes(result, node.shapes[0], plane) for result in results)
        return values, *(index.renumbered(TRUE_POSITIONS, axis) for index in indices)
    changes = {"grad_output": grad}
    if indices := node.get("indices"):
        changes["indices"] = indices.renumbered(PADDED_POSITIONS, axis)
    return node.run({name: to_sizes(y.filled(0), swept, plane) for name, y in changes.items()})


_maximum_axes = functools.partial(_sliding_axes, "max_pool{}d_with_indices", Extreme.LOWEST)
_average_axes = functools.partial(_sliding_axes, "avg_pool{}d", 0)


@_in_2d_and_3d("max_pool{}d_with_indices", axes=_maximum_axes)
def max_pool(rank: int, x: Array, *geometry: Ints, out: Sequence[ArrayType]) -> Candidate:
    return _maximum(x, _sliding_tables(out[0].shape[-rank:], *geometry[:4]))


def max_pool_channels_last(x: Array, counts: Ints, *geometry: Ints) -> Array:
    """The values alone."""
    tables = _sliding_tables(counts, *geometry)
    return jax.vmap(lambda plane: _maximum(plane, tables)[0], -1, -1)(x)


@_in_2d_and_3d("max_pool{}d_with_indices_backward", axes=_maximum_axes)
def max_pool_backward(rank: int, grad: Array, x: Array, *rest: Any) -> Array:
    *geometry, _ceil_mode, indices = rest
    return _maximum_backward(grad, x, indices, _sliding_tables(grad.shape[-rank:], *geometry))


@_in_2d_and_3d("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, x: Array, output_size: Ints) -> Candidate:
    return _maximum(x, _adaptive_tables(x.shape[-rank:], output_size))


@_in_2d_and_3d("adaptive_max_pool{}d_backward")
def adaptive_max_pool_backward(rank: int, grad: Array, x: Array, indices: Array) -> Array:
    tables = _adaptive_tables(x.shape[-rank:], grad.shape[-rank:])
    return _maximum_backward(grad, x, indices, tables)


@_in_2d_and_3d("fractional_max_pool{}d", probe=False)  # a sample of 1 reads out of bounds
def fractional_max_pool(
    rank: int, x: Array, kernel: Ints, output_size: Ints, samples: Array
) -> Candidate:
    outer = x.shape[:-rank]
    samples = samples[: math.prod(outer[:-1])].reshape(*outer, rank)
    samples = samples[..., ::-1] if rank == 2 else samples  # ATen's order: (w, h), but (t, h, w)
    best = x, _plane_indices(x, rank)
    for index, (width, count) in enumerate(zip(kernel, output_size, strict=True)):
        axis = len(outer) + index
        starts = _fractional_starts(samples[..., index, None], x.shape[axis] - width, count)
        starts = starts.reshape(*outer, *[1] * index, count, *[1] * (rank - 1 - index))
        take = functools.partial(jnp.take_along_axis, axis=axis, mode="clip")
        taps = [(take(best[0], starts + tap), take(best[1], starts + tap)) for tap in range(width)]
        best = functools.reduce(_greater, taps)
    return best


def _fractional_starts(sample: Array, last: int, count: int) -> Array:
    """Where each window starts. The CPU rounds every step to the samples' dtype."""
    info = jnp.finfo(sample.dtype)

    def rounded(value: Array) -> Array:
        return lax.reduce_precision(value, info.nexp, info.nmant)

    step = (np.array(last, sample.dtype) / np.array(max(count - 1, 1), sample.dtype)).item()
    outputs, sample = np.arange(count), widen(sample)
    shifted = rounded(outputs.astype(sample.dtype) + sample)
    starts = cast(rounded(shifted * step), np.int32) - cast(rounded(sample * step), np.int32)
    return jnp.where(outputs == count - 1, last, starts)


@_in_2d_and_3d("fractional_max_pool{}d_backward")
def fractional_max_pool_backward(
    rank: int, grad: Array, x: Array, kernel: Ints, output_size: Ints, indices: Array
) -> Array:
    return _into_planes(widen(grad), indices, x.shape, rank, "add")


@_in_2d_and_3d("max_unpool{}d", can_fail=True)
def max_unpool(
    rank: int, x: Array, indices: Array, output_size: Ints, *_: object, out: ArrayType
) -> Array:
    size = "x".join(map(str, output_size))
    message = f"Found an invalid max index: {{}} (output volumes are of size {size})"
    require(is_inside(indices, math.prod(output_size)), RuntimeError, message, indices)
    return _into_planes(x, indices, out.shape, rank, "set")


def _window_sizes(tables: list[np.ndarray], sizes: Ints, padding: Ints) -> list[np.ndarray]:
    """Per axis, how many taps of each window lie in the input or its `padding`."""
    margins = per_axis(padding, len(tables))
    return [
        is_inside(table + margin, size + 2 * margin).sum(1)
        for table, size, margin in zip(tables, sizes, margins, strict=True)
    ]


def _divided(x: Array, factors: Sequence[np.ndarray]) -> Array:
    """`x` over the product of one vector of factors for each of its last axes."""
    divisor = jnp.ones((), x.dtype)
    for axis, vector in enumerate(factors, x.ndim - len(factors)):
        vector = vector[:1] if (vector == vector[:1]).all() else vector
        divisor = divisor * along(np.where(vector, vector, 1).astype(x.dtype), axis, x.ndim)
    return lax.div(x, jnp.broadcast_to(divisor, x.shape))


def _sliding_average(
    sizes: Ints,
    counts: Ints,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> tuple[list[Taps], list[np.ndarray]]:
    tables = _sliding_tables(counts, kernel, stride, padding)
    factors = _window_sizes(tables, sizes, padding if count_include_pad else [0])
    return list(map(Taps, tables)), [np.array([divisor_override])] if divisor_override else factors


def _adaptive_average(sizes: Ints, counts: Ints) -> tuple[list[Taps], list[np.ndarray]]:
    tables = _adaptive_tables(sizes, counts)
    return list(map(Taps, tables)), _window_sizes(tables, sizes, [0])


@_in_2d_and_3d("avg_pool{}d", axes=_average_axes)
def avg_pool(rank: int, x: Array, *options: Any, out: ArrayType) -> Array:
    maps, factors = _sliding_average(x.shape[-rank:], out.shape[-rank:], *options)
    return _divided(apply_taps(widen(x), maps), factors)


@_in_2d_and_3d("avg_pool{}d_backward", axes=_average_axes)
def avg_pool_backward(rank: int, grad: Array, x: Array, *options: Any) -> Array:
    maps, factors = _sliding_average(x.shape[-rank:], grad.shape[-rank:], *options)
    return pull_back_taps(_divided(widen(grad), factors), maps, x.shape)


@_in_2d_and_3d("_adaptive_avg_pool{}d", axes=batched())
def adaptive_avg_pool(rank: int, x: Array, output_size: Ints) -> Array:
    maps, factors = _adaptive_average(x.shape[-rank:], output_size)
    return _divided(apply_taps(widen(x), maps), factors)


@_in_2d_and_3d("_adaptive_avg_pool{}d_backward", axes=batched())
def adaptive_avg_pool_backward(rank: int, grad: Array, x: Array) -> Array:
    maps, factors = _adaptive_average(x.shape[-rank:], grad.shape[-rank:])
    return pull_back_taps(_divided(widen(grad), factors), maps, x.shape)


# These `out=` forms have no functional operator of the same name that reaches a device.
@composite(aten.adaptive_avg_pool2d.out, aten.adaptive_avg_pool3d.out)
def adaptive_avg_pool_out(x: torch.Tensor, output_size: Ints, out: torch.Tensor) -> torch.Tensor:
    pool = aten._adaptive_avg_pool2d if len(output_size) == 2 else aten._adaptive_avg_pool3d
    result = pool(x, output_size)
    return out.resize_(result.shape).copy_(result)


@composite(aten.adaptive_avg_pool3d_backward.grad_input)
def adaptive_avg_pool3d_backward_out(
    grad: torch.Tensor, x: torch.Tensor, grad_input: torch.Tensor
) -> torch.Tensor:
    return grad_input.resize_(x.shape).copy_(aten._adaptive_avg_pool3d_backward(grad, x))
