"""Finding values among others: sorted search, membership and histograms."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results, refuse_if
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import Array, ArrayType, Number, cast, result_type, widen
from torch_weft.compiler.rules.elementwise import divide
from torch_weft.compiler.rules.ops.reductions import aminmax
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.internals.lazy_jax import jnp, lax

_MAX_PAIRWISE = 64  # with no more candidates than this, comparing all pairs beats sorting
Range = Sequence[float] | None


def _bisect(boundaries: Array, values: Array, right: bool) -> Array:
    """The CPU's own steps, so that NaN and unsorted boundaries give its answer too."""
    length = boundaries.shape[-1]
    low = jnp.zeros(values.shape, np.int32 if length < 1 << 30 else np.int64)
    if not length or not values.size:
        return low

    def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        middle = (low + high) >> 1
        if boundaries.ndim == 1:
            pivot = jnp.take(boundaries, middle, mode="clip")
        else:
            pivot = jnp.take_along_axis(boundaries, middle, -1, mode="clip")
        is_above = ~(pivot > values if right else pivot >= values) & (low < high)
        return jnp.where(is_above, middle + 1, low), jnp.where(is_above, high, middle)

    return lax.fori_loop(0, length.bit_length(), halve, (low, low + length))[0]


def _promoted(x: Array | Number, y: Array | Number) -> tuple[Array, Array]:
    dtype = result_type(x, y)
    return cast(x, dtype), cast(y, dtype)


@rule(aten.searchsorted, varying=("self",), can_fail=True)
def searchsorted(
    boundaries: Array,
    values: Array | Number,
    *,
    right: bool,
    side: str | None,
    sorter: Array | None,
    **_: object,
) -> Array:
    if sorter is not None and sorter.size:
        is_valid = (sorter >= 0) & (sorter < sorter.shape[-1])
        require(is_valid, RuntimeError, "torch.searchsorted(): sorter index out of range")
        boundaries = jnp.take_along_axis(boundaries, sorter, -1, mode="clip")
    return _bisect(*_promoted(boundaries, values), right or side == "right")


def _bucketize_axes(node: PaddedCall) -> Results:
    refuse_if(node["boundaries"].varying())
    return node.run()


@rule(aten.bucketize, varying=("self",), axes=_bucketize_axes)
def bucketize(values: Array | Number, boundaries: Array, *, out_int32: bool, right: bool) -> Array:
    return _bisect(*_promoted(boundaries, values), right)


@rule(aten.isin, varying=("element", "test_element"))
def isin(
    values: Array | Number, candidates: Array | Number, *, assume_unique: bool, invert: bool
) -> Array:
    values, candidates = _promoted(values, candidates)
    candidates = candidates.ravel()
    if min(candidates.size, values.size) <= _MAX_PAIRWISE:
        return (values[..., None] == candidates).any(-1) ^ invert
    candidates = jnp.sort(candidates)
    nearest = jnp.take(candidates, jnp.searchsorted(candidates, values), mode="clip")
    return (nearest == values) ^ invert


def _tally(bins: Array, is_counted: Array, size: int, weights: Array | None = None) -> Array:
    amounts = jnp.ones(bins.shape, np.int64) if weights is None else widen(weights).ravel()
    return (
        jnp.zeros(size, amounts.dtype)
        .at[jnp.where(is_counted, bins, size)]
        .add(amounts, mode="drop")
    )


@rule(aten.histc, can_fail=True)
def histc(x: Array, bins: int, low: Number, high: Number) -> Array:
    x = x.ravel()  # not widened: the CPU finds the bin in the dtype of `x`
    if low == high and x.size:
        low, high = aminmax(x)
    low, high = cast(low, x.dtype), cast(high, x.dtype)
    require(
        jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "torch.histc: range is not finite"
    )
    low, high = low - (low == high), high + (low == high)
    found = cast(divide((x - low) * bins, high - low), np.int64)
    return _tally(jnp.minimum(found, bins - 1), (x >= low) & (x <= high), bins)


def _infer_counts(
    points: torch.Tensor,
    edges: Sequence[torch.Tensor],
    *,
    weight: torch.Tensor | None = None,
    **_: object,
) -> torch.Tensor:
    def small(tensor: torch.Tensor, vector: bool = False) -> torch.Tensor:
        shape = [
            min(n, 2) if vector or i < points.ndim - 1 else n for i, n in enumerate(tensor.shape)
        ]
        return torch.ones(shape, dtype=tensor.dtype, device="cpu")

    if weight is not None and weight.numel() != math.prod(points.shape[:-1]):
        raise RuntimeError("torch.histogramdd: there must be one weight for each point")
    aten._histogramdd_from_bin_tensors(small(points), [small(e, vector=True) for e in edges])
    return points.new_empty([len(e) - 1 for e in edges])


@rule(aten._histogramdd_from_bin_tensors, infer=_infer_counts)
def count_in_bins(
    points: Array, edges: Sequence[Array], *, weight: Array | None, density: bool, out: ArrayType
) -> Array:
    points = points.reshape(math.prod(points.shape[:-1]), len(edges))
    bins, is_inside = jnp.zeros(len(points), np.int64), jnp.ones(len(points), bool)
    for x, sides in zip(points.T, edges, strict=True):
        bins = bins * (len(sides) - 1) + _bisect(sides[1:-1], x, right=True)
        is_inside &= (x >= sides[0]) & (x <= sides[-1])
    counts = widen(cast(_tally(bins, is_inside, out.size, weight), out.dtype)).reshape(out.shape)
    if not density:
        return counts
    return counts / counts.sum() / math.prod(jnp.ix_(*map(jnp.diff, edges)))


@composite(aten._histogramdd_bin_edges)
def bin_edges(
    points: torch.Tensor, bins: Sequence[int], *, range: Range, **_: object
) -> list[torch.Tensor]:
    if points.ndim < 2 or len(bins) != points.shape[-1] or min(bins, default=1) < 1:
        raise RuntimeError(
            f"torch.histogramdd: points of shape {list(points.shape)} do not go with bins {bins}"
        )
    if range is not None and len(range) != 2 * len(bins):
        raise RuntimeError(f"torch.histogramdd: range should have {2 * len(bins)} elements")
    if range is None and points.numel():
        range = torch.stack(points.flatten(0, -2).aminmax(dim=0), 1).flatten().tolist()
    ends = range or [0.0, 1.0] * len(bins)
    return [
        _even_edges(points, low, high, count)
        for low, high, count in zip(ends[::2], ends[1::2], bins, strict=True)
    ]


def _even_edges(like: torch.Tensor, low: float, high: float, bins: int) -> torch.Tensor:
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RuntimeError(
            f"torch.histogramdd: the range [{low}, {high}] is not finite and ordered"
        )
    margin = 0.5 * (low == high)
    return torch.linspace(
        low - margin, high + margin, bins + 1, dtype=like.dtype, device=like.device
    )


@composite(aten._histogramdd_from_bin_cts)
def count_in_even_bins(
    points: torch.Tensor, bins: Sequence[int], *, range: Range, **options: object
) -> torch.Tensor:
    return aten._histogramdd_from_bin_tensors(
        points, bin_edges(points, bins, range=range), **options
    )


@composite(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def histogram(
    x: torch.Tensor,
    bins: torch.Tensor | int,
    *,
    weight: torch.Tensor | None,
    density: bool,
    range: Range = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    points, weight = x.reshape(-1, 1), None if weight is None else weight.flatten()
    edges = bins if isinstance(bins, torch.Tensor) else bin_edges(points, [bins], range=range)[0]
    return aten._histogramdd_from_bin_tensors(
        points, [edges], weight=weight, density=density
    ), edges


@composite(aten._convert_indices_from_coo_to_csr.default, probe=False)
def row_ends(rows: torch.Tensor, size: int, *, out_int32: bool) -> torch.Tensor:
    numbers = torch.arange(size + 1, device=rows.device)
    return torch.searchsorted(rows.long().reshape(-1), numbers, out_int32=out_int32)


@composite(aten._convert_indices_from_csr_to_coo.default, probe=False)
def rows_and_columns(
    ends: torch.Tensor, columns: torch.Tensor, *, out_int32: bool, transpose: bool
) -> torch.Tensor:
    if ends.ndim != 1 or columns.ndim != 1:
        return NotImplemented
    places = torch.arange(len(columns), device=ends.device)
    rows = torch.searchsorted(ends[1:].long(), places, right=True)
    indices = torch.stack((columns, rows) if transpose else (rows, columns))
    return indices.to(torch.int32 if out_int32 else torch.int64)
