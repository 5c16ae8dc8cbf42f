"""`x[indices]` and `x[indices] = values`, with integer tensors and boolean masks."""

from collections.abc import Callable, Sequence
from types import NotImplementedType

import numpy as np
import torch

from torch_weft.compiler.rules.axes import (
    PaddedCall,
    Results,
    for_reading,
    refuse_if,
    with_spare_slice,
)
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import Array, ArrayType, cast
from torch_weft.compiler.rules.indices import (
    Where,
    along,
    ranks,
    read_at,
    reduce_at,
    require_in_bounds,
)
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.internals.lazy_jax import jnp

Tensor = torch.Tensor
_MASK_DTYPES = (torch.bool, torch.uint8)
_PUTS = (aten.index_put.default, aten._index_put_impl.default)


@composite(aten.index.Tensor)
def index_with_masks(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | NotImplementedType:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    return aten.index.Tensor(x, _without_masks(x, indices, torch.nonzero))


def _index_axes(node: PaddedCall) -> Results:
    indices = enumerate(node["indices"])
    return node.run(
        indices=[i and for_reading(node, node.x, dim, i, wraps=True) for dim, i in indices]
    )


@rule(aten.index.Tensor, can_fail=True, axes=_index_axes)
def index(x: Array, indices: Sequence[Array | None], *, out: ArrayType) -> Array:
    return read_at(x, _checked(x, indices), out)


@composite(*_PUTS)
def index_put_with_masks(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *_: bool
) -> Tensor | NotImplementedType:
    """The rule takes a lone mask. Among other indices, a mask's count must be read."""
    if not any(map(_is_mask, indices)) or _lone_mask(indices) is not None:
        return NotImplemented
    return aten.index_put(x, _without_masks(x, indices, torch.nonzero), values, accumulate)


def _infer_index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: bool
) -> Tensor:
    """The meta kernel checks nothing, and the CPU's needs a mask that fits `values`."""
    dim = _lone_mask(indices)
    single = _without_masks(x, indices, lambda mask: mask.new_empty(1, mask.ndim, dtype=torch.long))
    if len(single) > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {len(single)})")
    for tensor in single:
        if tensor is not None and tensor.dtype not in (torch.int64, torch.int32):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    shapes = [tensor.shape for tensor in single if tensor is not None]
    try:
        torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise IndexError(
            "shape mismatch: indexing tensors could not be broadcast together with shapes "
            + ", ".join(str(list(shape)) for shape in shapes)
        ) from None
    shape = list(aten.index.Tensor(x, single).shape if shapes else x.shape)
    if dim is not None and values.ndim >= len(shape) - dim:
        shape[dim] = values.shape[dim - len(shape)]  # the rule compares it with the mask's count
    if dim is None or accumulate or values.numel() != 1:  # else it is a `masked_fill`
        _check_values(x, values, shape)
    return torch.empty_like(x)


def _check_values(x: Tensor, values: Tensor, shape: list[int]) -> None:
    pairs = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.ndim > len(shape) or any(have not in (1, wanted) for have, wanted in pairs):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {shape}"
        )
    if values.dtype != x.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the "
            f"destination and {values.dtype} for the source."
        )


def _put_axes(node: PaddedCall) -> Results:
    x, indices = node.x, list(node["indices"])
    (dim, first), *others = [(dim, index) for dim, index in enumerate(indices) if index]
    if first.dtype in _MASK_DTYPES:
        refuse_if(node["values"].layout.numel != 1)
        return node.run()
    for other, index in others:
        indices[other] = for_reading(node, x, other, index, wraps=True)
        first = first.to(torch.int64) + index * 0  # so that it has all of their padding
    wider, indices[dim] = with_spare_slice(x, dim, first, wraps=True)
    [result] = node.run(self=wider, indices=indices, shapes=[wider.dims])
    return [result.resized(dim, x.dims[dim])]


@rule(*_PUTS, can_fail=True, infer=_infer_index_put, probe=False, axes=_put_axes)
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: bool
) -> Array:
    for dim, mask in enumerate(indices):
        if mask is not None and mask.dtype in (np.bool_, np.uint8):
            return _put_under_mask(x, dim, mask != 0, values, accumulate)
    return reduce_at(x, _checked(x, indices), values, "sum" if accumulate else None)


def _put_under_mask(x: Array, dim: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """A select, so that the host need not know how many elements the mask has."""
    after = x.shape[dim + mask.ndim :]
    flat = x.reshape(*x.shape[:dim], mask.size, *after)
    values = cast(values, x.dtype).reshape(() if values.size == 1 else values.shape)
    values = jnp.expand_dims(values, range(flat.ndim - values.ndim))
    if (rows := values.shape[dim]) != 1:
        message = f"shape mismatch: {rows} values cannot be broadcast to a mask that selects {{}}"
        count = mask.sum()
        require(count == rows, RuntimeError, message, count)
        if not values.size or not x.size:
            return x
        values = values.at[along(dim, ranks(mask))].get(mode="clip")
    selected = mask.reshape(mask.size, *[1] * len(after))
    return jnp.where(selected, flat + values if accumulate else values, flat).reshape(x.shape)


def _checked(x: Array, indices: Sequence[Array | None]) -> Where:
    shape = jnp.broadcast_shapes(*(index.shape for index in indices if index is not None))
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    selects_any = all(shape) and all(size or dim in given for dim, size in enumerate(x.shape))
    if selects_any:
        for dim, index in given.items():
            require_in_bounds(index, dim, x.shape[dim], wraps=True)
    return tuple(slice(None) if i is None else jnp.broadcast_to(i, shape) for i in indices)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in _MASK_DTYPES


def _lone_mask(indices: Sequence[Tensor | None]) -> int | None:
    """The first dimension under the mask, if a mask is the only index."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    is_lone = len(given) == 1 and _is_mask(given[0][1]) and given[0][1].ndim > 0
    return given[0][0] if is_lone else None


def _without_masks(
    x: Tensor, indices: Sequence[Tensor | None], nonzero: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    """Each mask becomes one integer index for every dimension that it covers."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            expanded.append(index)
        elif index.shape == x.shape[len(expanded) : len(expanded) + index.ndim]:
            expanded += nonzero(index).unbind(1)
        else:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {len(expanded)}"
            )
    return expanded
