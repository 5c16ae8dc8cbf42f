"""CSR and CSC tensors: PyTorch's own container, computed on by way of COO."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_weft.device import sparse
from torch_weft.internals.sparse_names import borrowed_kernel, from_parts, parts
from torch_weft.internals.torch_names import OpOverload
from torch_weft.types import Kernel

aten = torch.ops.aten
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
# As for COO, the CPU's kernels for these only call other operators.
_PORTABLE = """
    _nnz ccol_indices clone col_indices copy crow_indices dense_dim empty empty_like fill resize
    resize_as_sparse row_indices sparse_dim values zero
"""
_ON_VALUES = (aten.mul.Scalar, aten.mul_.Scalar, aten.sum.default)


def install(library: torch.library.Library) -> None:
    own = {op: _for_matrices(op, function) for op, function in _own_kernels().items()}
    own |= {op: borrowed_kernel(op, "SparseCsrCPU") for op in _ON_VALUES}
    # These never fall back: on a copy, the CPU's gradient would crash.
    own[aten._sparse_mm_reduce_impl.default] = _reduced_product
    own[aten._sparse_mm_reduce_impl_backward.default] = _reduced_product_backward
    sparse.register_layout(library, "SparseCsr", own, _PORTABLE)
    for op in (aten._to_sparse_csr.default, aten._to_sparse_csc.default):
        for key in ("PrivateUse1", "SparsePrivateUse1"):
            library.impl(op, own[op], key, allow_override=True)  # COO has the fallback so far


def _for_matrices(op: OpOverload, function: Kernel) -> Kernel:
    """Blocks, batches and dense dimensions go to the counted fallback."""

    def kernel(*args: object, **kwargs: object) -> object:
        others = [x for x in args if isinstance(x, Tensor) and x.layout != torch.strided]
        is_plain = all(x.ndim == x.sparse_dim() == 2 and x.layout not in _BLOCKED for x in others)
        return function(*args, **kwargs) if is_plain else NotImplemented

    return sparse.or_fallback(op, kernel)


def _as_coo(x: Tensor) -> Tensor:
    """With the values in the same order, and shared. Other layouts stay as they are."""
    if x.layout not in (torch.sparse_csr, torch.sparse_csc):
        return x
    is_csr, values = x.layout == torch.sparse_csr, x.values()
    ends, inner = _indices(x)
    indices = aten._convert_indices_from_csr_to_coo(ends, inner, transpose=not is_csr)
    return from_parts(indices, values, x.shape, is_csr)


def _indices(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.layout == torch.sparse_csr:
        return x.crow_indices(), x.col_indices()
    return x.ccol_indices(), x.row_indices()


def _assembled(
    ends: Tensor, inner: Tensor, values: Tensor, like: Tensor, layout: torch.layout
) -> Tensor:
    return torch.sparse_compressed_tensor(
        ends, inner, values, like.shape, layout=layout, device=like.device, check_invariants=False
    )


def _with_values(pattern: Tensor, values: Tensor) -> Tensor:
    ends, inner = _indices(pattern)
    return _assembled(ends.clone(), inner.clone(), values, pattern, pattern.layout)


def _compress(layout: torch.layout, x: Tensor, dense_dim: int | None = None) -> sparse.Attempt:
    if x.ndim != 2 or dense_dim:
        return NotImplemented
    coo = x.to_sparse() if x.layout == torch.strided else _as_coo(x)
    coo = (coo if layout == torch.sparse_csr else coo.t()).coalesce()
    (outer, inner), values = parts(coo)
    ends = aten._convert_indices_from_coo_to_csr(outer, len(coo))
    kind = torch.int64 if x.layout in (torch.strided, torch.sparse_coo) else _indices(x)[0].dtype
    return _assembled(ends.to(kind), inner.to(kind, copy=True), values.clone(), x, layout)


def _to_sparse(
    x: Tensor,
    *,
    layout: torch.layout | None = None,
    blocksize: object = None,
    dense_dim: int | None = None,
) -> sparse.Attempt:
    if blocksize or dense_dim or layout in (*_BLOCKED, torch.strided):
        return NotImplemented
    return _as_coo(x).clone() if layout in (None, torch.sparse_coo) else _compress(layout, x)


def _sparse_mask(x: Tensor, mask: Tensor) -> sparse.Attempt:
    if x.layout != torch.strided:
        return NotImplemented
    return _with_values(mask, parts(x.sparse_mask(_as_coo(mask)))[1])


def _sampled_addmm(
    x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> sparse.Attempt:
    """The gradient of a sparse factor: only the stored positions are computed."""
    fits = a.ndim == b.ndim == 2 and a.shape[1] == len(b) and x.shape == (len(a), b.shape[1])
    if not (fits and x.layout == torch.sparse_csr and x.dtype == a.dtype == b.dtype):
        return NotImplemented
    (rows, columns), values = parts(_as_coo(x))
    products = alpha * (a.index_select(0, rows) * b.t().index_select(0, columns)).sum(1)
    return _with_values(x, products + beta * values if beta != 0 else products)


def _reduced_product(x: Tensor, other: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """With it, for an extreme, the first entry that reaches it; or `nnz` in an empty row."""
    is_plain = x.layout == torch.sparse_csr and x.ndim == x.sparse_dim() == other.ndim == 2
    if not (is_plain and x.shape[1] == len(other) and x.dtype == other.dtype):
        raise RuntimeError(
            "torch.sparse.mm with `reduce` takes a CSR matrix and a dense one that fits it, "
            f"got {x.layout} {x.dtype} {list(x.shape)} and {other.dtype} {list(other.shape)}"
        )
    if reduce not in ("sum", "mean", "amax", "amin", "max", "min"):
        raise RuntimeError(f"torch.sparse.mm reduces by sum, mean, amax or amin, got {reduce}")
    (rows, columns), values = parts(_as_coo(x))
    terms = values[:, None] * other.index_select(0, columns)
    places, result = rows[:, None].expand_as(terms), other.new_zeros(len(x), other.shape[1])
    result = result.scatter_reduce(0, places, terms, reduce, include_self=False)
    if reduce in ("sum", "mean"):
        return result, rows.new_empty(0)
    is_extreme = (terms == result.index_select(0, rows)) | terms.isnan()
    entries = torch.arange(len(rows), device=x.device)[:, None].where(is_extreme, len(rows))
    return result, rows.new_full(result.shape, len(rows)).scatter_reduce(0, places, entries, "amin")


def _reduced_product_backward(
    x: Tensor, grad: Tensor, other: Tensor, reduce: str, chosen: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    (rows, columns), values = parts(_as_coo(x))
    if reduce == "mean":
        grad = grad / x.crow_indices().diff().clamp(min=1)[:, None]
    grad = grad.index_select(0, rows)
    if reduce not in ("sum", "mean"):
        entries = torch.arange(len(rows), device=x.device)[:, None]
        grad = grad.where(chosen.index_select(0, rows) == entries, 0)
    return (
        _with_values(x, (grad * other.index_select(0, columns)).sum(1)) if wanted[0] else None,
        torch.zeros_like(other).index_add(0, columns, grad * values[:, None])
        if wanted[1]
        else None,
    )


def _as_for_coo(function: Callable[..., sparse.Attempt]) -> Kernel:
    """For an operator that gives a dense tensor."""
    return lambda *tensors, **options: function(*map(_as_coo, tensors), **options)


def _add(x: Tensor, y: Tensor, *, alpha: complex = 1) -> sparse.Attempt:
    if y.layout == torch.strided or x.layout not in (torch.strided, y.layout):
        return NotImplemented
    total = sparse.add(_as_coo(x), _as_coo(y), alpha=alpha)
    return _compress(x.layout, total) if total.is_sparse else total


def _mul(x: Tensor, y: Tensor | complex) -> sparse.Attempt:
    if x.layout == torch.strided or (isinstance(y, Tensor) and y.ndim):
        return NotImplemented
    return _with_values(x, x.values() * y)


def _addmv(x: Tensor, a: Tensor, b: Tensor, *, out: Tensor, **factors: complex) -> sparse.Attempt:
    if b.ndim != 1 or x.ndim > 1:
        return NotImplemented
    column = sparse.addmm(x.reshape(-1, 1), _as_coo(a), b[:, None], **factors)
    return out.resize_(len(a)).copy_(column[:, 0])


def _to_dense(x: Tensor, dtype: torch.dtype | None = None, masked_grad: object = None) -> Tensor:
    return _as_coo(x).to_dense(dtype)


def _own_kernels() -> dict[OpOverload, Kernel]:
    return {
        aten._to_dense.default: _to_dense,
        aten._to_sparse.default: _to_sparse,
        aten._to_sparse_csr.default: functools.partial(_compress, torch.sparse_csr),
        aten._to_sparse_csc.default: functools.partial(_compress, torch.sparse_csc),
        aten.add.Tensor: _add,
        aten.addmm.default: _as_for_coo(sparse.addmm),
        aten.addmv.out: _addmv,
        aten.mm.default: _as_for_coo(sparse.mm),
        aten.mul.Tensor: _mul,
        aten.sparse_mask.default: _sparse_mask,
        aten.sparse_sampled_addmm.default: _sampled_addmm,
    }
