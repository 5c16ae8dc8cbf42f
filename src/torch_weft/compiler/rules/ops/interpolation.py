"""Every mode of `interpolate`. The taps are worked out while tracing, in the CPU's precision."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from torch_weft.compiler.rules.axes import batched
from torch_weft.compiler.rules.dtypes import Array, DType, cast, widen
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.compiler.rules.windows import OUTSIDE, Taps, apply_taps, pull_back_taps
from torch_weft.internals.lazy_jax import jnp
from torch_weft.internals.torch_names import OpOverload

Points = TypeVar("Points", np.ndarray, Array)


class Axis(NamedTuple):
    size: int
    new_size: int
    factor: float | None  # the user's `scale_factor`
    align_corners: bool
    real: type[np.floating]  # the NumPy type to compute in

    @property
    def step(self) -> np.floating:
        """The distance between two outputs, in inputs."""
        if self.align_corners:
            return (
                self.real(self.size - 1) / (self.new_size - 1)
                if self.new_size > 1
                else self.real(0)
            )
        return self.real(1 / self.factor) if self.factor else self.real(self.size) / self.new_size

    @property
    def outputs(self) -> np.ndarray:
        return np.arange(self.new_size, dtype=self.real)[:, None]

    @property
    def sources(self) -> np.ndarray:
        if self.align_corners:
            return self.step * self.outputs
        # One rounding, as with the CPU's fused multiply-add.
        return (np.float64(self.step) * (self.outputs + 0.5) - 0.5).astype(self.real)

    def split(self, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The input at or before each source, and the way from it to the next."""
        before = np.minimum(np.floor(sources), self.size - 1)
        return before.astype(np.int64), np.clip(sources - before, 0, 1)

    def clamped(self, positions: np.ndarray) -> np.ndarray:
        return np.clip(positions.astype(np.int64), 0, self.size - 1)


Mode = Callable[[Axis], Taps]


def _identity(axis: Axis) -> Taps:
    return Taps(np.arange(axis.size)[:, None])


def _nearest(axis: Axis) -> Taps:
    axis = axis._replace(real=np.float32)
    return Taps(axis.clamped(axis.outputs * axis.step))


def _nearest_for_gradients(axis: Axis) -> Taps:
    is_whole = axis.new_size in (axis.size, 2 * axis.size)
    return _nearest(axis._replace(factor=None) if is_whole else axis)


def _without_ignored_factors(
    op: OpOverload, x: torch.Tensor, sizes: Sequence[int], *factors: float | None
) -> torch.Tensor | NotImplementedType:
    """At once or twice the size, one of the CPU's two kernels ignores a fractional factor."""
    kept = tuple(
        None if new in (old, 2 * old) and factor not in (1, 2) else factor
        for old, new, factor in zip(x.shape[2:], sizes, factors, strict=False)
    )
    if kept == factors or x.ndim != len(factors) + 2:
        return NotImplemented
    channels_last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    is_wide_pixel = x.shape[1] > 3 and x.is_contiguous(memory_format=channels_last)
    is_small_image = x.ndim == 4 and sum(sizes) <= 128
    return op(x, sizes, *kept) if is_wide_pixel or is_small_image else NotImplemented


for _op in (aten.upsample_nearest2d.default, aten.upsample_nearest3d.default):
    composite(_op)(functools.partial(_without_ignored_factors, _op))


def _nearest_exact(axis: Axis) -> Taps:
    axis = axis._replace(real=np.float32)
    return Taps(axis.clamped((axis.outputs + 0.5) * axis.step))


def _linear(axis: Axis) -> Taps:
    if axis.size == axis.new_size:
        return _identity(axis)
    before, way = axis.split(np.maximum(axis.sources, 0))
    return Taps(axis.clamped(before + np.arange(2)), np.hstack([1 - way, way]))


def cubic_weights(way: Points, a: float = -0.75) -> list[Points]:
    """Keys' kernel at the four inputs around a point that is `way` past the second."""
    return [_far(way + 1, a), _near(way, a), _near(1 - way, a), _far(2 - way, a)]


def _near(distance: Points, a: float) -> Points:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Points, a: float) -> Points:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic(axis: Axis) -> Taps:
    before, way = axis.split(axis.sources)
    return Taps(axis.clamped(before + np.arange(-1, 3)), np.hstack(cubic_weights(way)))


def _antialiased(radius: int, kernel: Callable[[np.ndarray], np.ndarray]) -> Mode:
    """Stretch `kernel` over all the inputs that an output stands for."""

    def taps(axis: Axis) -> Taps:
        if axis.size == axis.new_size:
            return _identity(axis)
        stretch = max(axis.step, axis.real(1))
        centres, reach = axis.step * (axis.outputs + 0.5), radius * stretch
        first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
        end = np.minimum((centres + reach + 0.5).astype(np.int64), axis.size)
        positions = first + np.arange(max((end - first).max(), 1))
        distances = np.abs((positions.astype(axis.real) - centres + 0.5) / stretch)
        weights = np.where((positions < end) & (distances < radius), kernel(distances), 0)
        total = weights.sum(1, keepdims=True)
        return Taps(
            np.where(positions < end, positions, OUTSIDE), weights / np.where(total, total, 1)
        )

    return taps


def _maps(
    mode: Mode,
    sizes: Sequence[int],
    counts: Sequence[int],
    options: Sequence[float | None],
    dtype: DType,
) -> list[Taps]:
    """`options` are `align_corners`, if the mode has it, and one factor per axis."""
    rank = len(counts)
    align_corners = len(options) > rank and bool(options[0])
    real = np.float64 if dtype in (np.float64, np.uint8) else np.float32
    return [
        mode(Axis(size, count, factor, align_corners, real))
        for size, count, factor in zip(sizes[-rank:], counts, options[-rank:], strict=True)
    ]


def _resize(mode: Mode, x: Array, output_size: Sequence[int], *options: float | None) -> Array:
    maps = _maps(mode, x.shape, output_size, options, x.dtype)
    if x.dtype != np.uint8:
        return apply_taps(widen(x), maps)
    for axis, taps in reversed(list(enumerate(maps, 2))):
        x = taps.apply(x, axis) if taps.weights is None else _in_fixed_point(taps, x, axis)
    return x


def _in_fixed_point(taps: Taps, x: Array, axis: int) -> Array:
    """The CPU resizes bytes with 16-bit weights, and rounds after each axis."""
    is_same = taps.positions[:, :, None] == taps.positions[:, None, :]
    is_first = is_same.argmax(2) == np.arange(taps.positions.shape[1])
    weights = np.einsum("oij,oj->oi", is_same, np.asarray(taps.weights)) * is_first
    bits = next((b for b in range(22) if weights.max() * 2 ** (b + 1) + 0.5 >= 1 << 15), 22)
    weights = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    total = Taps(taps.positions, weights).apply(cast(x, np.int32), axis)
    return cast(jnp.clip((total + (1 << bits) // 2) >> bits, 0, 255), np.uint8)


def _resize_backward(
    mode: Mode,
    grad: Array,
    output_size: Sequence[int],
    input_size: Sequence[int],
    *options: float | None,
) -> Array:
    maps = _maps(mode, input_size, output_size, options, grad.dtype)
    return pull_back_taps(widen(grad), maps, input_size)


_MODES: dict[str, Mode] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": _antialiased(1, lambda d: 1 - d),
    "_upsample_bicubic2d_aa": _antialiased(
        2, lambda d: np.where(d < 1, _near(d, -0.5), _far(d, -0.5))
    ),
    "_upsample_lanczos2d_aa": _antialiased(3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}

for _name, _mode in _MODES.items():
    if hasattr(aten, _name):  # older PyTorch has no Lanczos
        rule(getattr(aten, _name).default, axes=batched())(functools.partial(_resize, _mode))
        _back = _nearest_for_gradients if _mode is _nearest else _mode
        rule(getattr(aten, f"{_name}_backward").default, axes=batched())(
            functools.partial(_resize_backward, _back)
        )
