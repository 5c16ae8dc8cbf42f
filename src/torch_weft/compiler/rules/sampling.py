"""Lowerings of the operators that read an image between its pixels."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from torch_weft.compiler.rules.dtypes import Array, ArrayType, cast, widen
from torch_weft.internals.lazy_jax import jax, jnp, lax

_Taps = list[tuple[Array, Array]]  # along one axis: pixels, and their weights


class _Bins(NamedTuple):
    """Of each region, along one axis."""

    starts: Array  # [regions, bins]
    sizes: Array  # [regions, 1], like `samples`
    samples: Array  # in each bin
    pixels: int

    @classmethod
    def between(cls, ends: Array, bins: int, pixels: int, ratio: int, aligned: bool) -> "_Bins":
        first, extent = ends[:, :1], ends[:, 1:] - ends[:, :1]
        sizes = (extent if aligned else jnp.maximum(extent, 1)) / bins
        samples = jnp.full_like(sizes, ratio) if ratio > 0 else jnp.ceil(sizes)
        return cls(first + jnp.arange(bins, dtype=ends.dtype) * sizes, sizes, samples, pixels)

    def taps(self, sample: Array) -> _Taps:
        """Up to a pixel beyond the image counts as its edge."""
        sample, samples = cast(sample, self.sizes.dtype), jnp.maximum(self.samples, 1)
        place = self.starts + (sample + 0.5) * self.sizes / samples
        counts = (sample < self.samples) & (place >= -1) & (place <= self.pixels)
        place = jnp.clip(place, 0, self.pixels - 1)
        low, share = cast(place, np.int32), jnp.where(counts, 1 / samples, 0)
        high, fraction = jnp.minimum(low + 1, self.pixels - 1), place - jnp.floor(place)
        return [(low, share * (1 - fraction)), (high, share * fraction)]


def _over_samples(
    add: Callable[[Array, Array, Array], Array],
    total: Array,
    rois: Array,
    scale: float,
    bins: tuple[int, int],
    image: tuple[int, int],
    *sampling: Any,
) -> Array:
    """Calls `add(total, pixels, weights)` for each corner of each sample of all bins at once.

    The pixels are numbered through the batch. How many samples there are may depend on the data.
    """
    if not (len(rois) and total.size):
        return total
    corners = widen(rois[:, 1:]) * scale - 0.5 * sampling[1]
    rows = _Bins.between(corners[:, 1::2], bins[0], image[0], *sampling)
    columns = _Bins.between(corners[:, 0::2], bins[1], image[1], *sampling)
    first_row = cast(rois[:, :1], np.int32) * image[0]
    down, across = (cast(jnp.maximum(axis.samples.max(), 0), np.int32) for axis in (rows, columns))

    def add_sample(sample: Array, total: Array) -> Array:
        taps = rows.taps(sample // across), columns.taps(sample % across)
        for (y, y_weight), (x, x_weight) in itertools.product(*taps):
            pixels = (first_row + y)[:, :, None] * image[1] + x[:, None]
            total = add(total, pixels, (y_weight[:, :, None] * x_weight[:, None])[..., None])
        return total

    return lax.fori_loop(np.int32(0), down * across, add_sample, total)


def roi_align(
    images: Array, rois: Array, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Array:
    count, channels, *image = images.shape
    table = widen(images).transpose(0, 2, 3, 1).reshape(count * math.prod(image), channels)
    pooled = _over_samples(
        lambda total, pixels, weights: total + weights * table[pixels],
        jnp.zeros((len(rois), height, width, channels), table.dtype),
        *(rois, scale, (height, width), (image[0], image[1]), ratio, aligned),
    )
    return cast(pooled.transpose(0, 3, 1, 2), images.dtype)


def roi_align_backward(
    grad: Array, rois: Array, scale: float, *sizes: Any, out: ArrayType
) -> Array:
    height, width, count, channels, *image, ratio, aligned = sizes
    by_bin = widen(grad).transpose(0, 2, 3, 1)
    table = _over_samples(
        lambda total, pixels, weights: total.at[pixels].add(weights * by_bin),
        jnp.zeros((count * math.prod(image), channels), by_bin.dtype),
        *(rois, scale, (height, width), (image[0], image[1]), ratio, aligned),
    )
    return cast(table.reshape(count, *image, channels).transpose(0, 3, 1, 2), out.dtype)


def _neighbours(places: Array, pixels: int) -> Iterator[tuple[Array, Array]]:
    """Beyond the image there are zeros."""
    low = jnp.floor(places)
    for pixel, weight in ((low, 1 - (places - low)), (low + 1, places - low)):
        is_inside = (pixel >= 0) & (pixel < pixels)
        yield cast(jnp.where(is_inside, pixel, 0), np.int32), jnp.where(is_inside, weight, 0)


def deform_conv2d(
    images: Array, weight: Array, offset: Array, mask: Array, bias: Array, *settings: Any
) -> Array:
    *geometry, groups, offset_groups, use_mask = settings
    (count, channels, *image), size, kernel = images.shape, offset.shape[2:], weight.shape[2:]
    shifts = widen(offset).reshape(count, offset_groups, *kernel, 2, *size)
    grid = np.indices((*kernel, *size), shifts.dtype)
    taps = []
    for axis in (0, 1):
        stride, padding, dilation = geometry[axis::2]
        places = grid[2 + axis] * stride - padding + grid[axis] * dilation
        taps.append(_neighbours(places + shifts[:, :, :, :, axis], image[axis]))

    table = widen(images).reshape(count, offset_groups, channels // offset_groups, math.prod(image))
    gather = jax.vmap(jax.vmap(lambda planes, pixels: planes[:, pixels]))
    patches: Any = sum(
        gather(table, y * image[1] + x) * (y_weight * x_weight)[:, :, None]
        for (y, y_weight), (x, x_weight) in itertools.product(*taps)
    )
    if use_mask:
        patches *= widen(mask).reshape(count, offset_groups, 1, *kernel, *size)
    filters = widen(weight).reshape(groups, len(weight) // groups, -1)
    patches = patches.reshape(count, groups, filters.shape[2], *size)
    result = jnp.einsum("gok,ngkhw->ngohw", filters, patches, precision=lax.Precision.HIGHEST)
    return cast(result.reshape(count, len(weight), *size) + bias[:, None, None], images.dtype)


def deform_conv2d_backward(grad: Array, *arguments: Any) -> tuple[Array, ...]:
    tensors, settings = arguments[:5], arguments[5:]
    return jax.vjp(lambda *tensors: deform_conv2d(*tensors, *settings), *tensors)[1](grad)
