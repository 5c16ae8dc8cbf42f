"""`unique` in all its forms: sort, mark where each run starts, and read how many runs there are."""

import torch

from torch_weft.compiler.rules.table import aten, composite

Tensor = torch.Tensor
# The distinct values, the place of each element among them, and their counts.
Uniques = tuple[Tensor, Tensor, Tensor]


@composite(aten._unique2.default)
def unique(x: Tensor, is_sorted: bool, return_inverse: bool, return_counts: bool) -> Uniques:
    ordered, order = x.reshape(-1).sort(stable=True)
    values, inverse, counts = unique_consecutive(ordered, return_inverse, return_counts, None)
    return values, _unsorted(inverse, order).view(x.shape) if return_inverse else inverse, counts


@composite(aten._unique.default)
def unique_without_counts(x: Tensor, is_sorted: bool, return_inverse: bool) -> tuple[Tensor, ...]:
    return unique(x, is_sorted, return_inverse, False)[:2]


@composite(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> Uniques:
    if dim is not None and (dim, x.ndim) != (0, 1):
        return unique_slices_consecutive(x, dim)
    flat = x.reshape(-1)
    is_start = _starts_of_runs(flat)
    starts = is_start.nonzero().squeeze(1)
    return (
        flat.index_select(0, starts),
        (is_start.cumsum(0) - 1).view(x.shape) if return_inverse else starts.new_empty(0),
        _lengths(starts, len(flat)) if return_counts else starts.new_empty(0),
    )


@composite(aten.unique_dim.default)
def unique_slices(x: Tensor, dim: int, *flags: bool) -> Uniques:
    order = _lexical_ranks(_slices_as_rows(x, dim)).argsort(stable=True)
    values, inverse, counts = unique_slices_consecutive(x.index_select(dim, order), dim)
    return values, _unsorted(inverse, order), counts


@composite(aten.unique_dim_consecutive.default)
def unique_slices_consecutive(x: Tensor, dim: int, *flags: bool) -> Uniques:
    """Like the CPU's kernel, it returns all three results whatever the flags ask for."""
    is_start = _starts_of_runs(_slices_as_rows(x, dim)).any(1)
    starts = is_start.nonzero().squeeze(1)
    slices = x.movedim(dim, 0).index_select(0, starts).movedim(0, dim)  # in the CPU's strides
    return slices, is_start.cumsum(0) - 1, _lengths(starts, len(is_start))


def _slices_as_rows(x: Tensor, dim: int) -> Tensor:
    rows = x.size(dim)
    if x.shape.count(0) > (rows == 0):
        raise RuntimeError(
            "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied"
        )
    return x.movedim(dim, 0).reshape(rows, -1 if rows else 1)


def _starts_of_runs(x: Tensor) -> Tensor:
    """Along dimension 0. Every NaN is a run of its own."""
    return torch.cat([torch.ones_like(x[:1], dtype=torch.bool), x[1:] != x[:-1]])


def _lengths(starts: Tensor, total: int) -> Tensor:
    return torch.cat([starts[1:], torch.full_like(starts[:1], total)]) - starts


def _unsorted(values: Tensor, order: Tensor) -> Tensor:
    return values.scatter(0, order, values)


def _lexical_ranks(rows: Tensor) -> Tensor:
    """Each pass ranks all columns and merges them in pairs, so wide rows take few sorts."""
    while rows.shape[1] > 1:
        ordered, order = rows.sort(dim=0, stable=True)
        ranks = _unsorted(_starts_of_runs(ordered).cumsum(0), order)
        ranks = torch.constant_pad_nd(ranks, (0, ranks.shape[1] % 2))
        rows = ranks[:, 0::2] * (len(ranks) + 1) + ranks[:, 1::2]
    return rows.squeeze(1)
