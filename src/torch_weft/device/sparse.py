"""Sparse COO tensors: PyTorch's own container, holding dense weft indices and values."""

import functools
import math
from types import NotImplementedType
from typing import Any, TypeAlias

import torch

from torch_weft.compiler.rules import schemas
from torch_weft.dispatch.fallback import run_on_cpu
from torch_weft.internals.sparse_names import borrowed_kernel, from_parts, operators_for, parts
from torch_weft.internals.torch_names import OpOverload
from torch_weft.types import Kernel

aten = torch.ops.aten
Tensor = torch.Tensor
# NotImplemented sends the call to the fallback.
Attempt: TypeAlias = Tensor | NotImplementedType

# The CPU's kernels for these only call other operators: they are the ones that CUDA uses too.
# Any other may follow a data pointer, and ours lead nowhere.
_PORTABLE = """
    _coalesced _dimI _dimV _indices _nnz _sparse_broadcast_to _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _to_dense _to_sparse _values any cat clone copy
    copy_sparse_to_sparse dense_dim empty empty_like indices is_coalesced mv narrow_copy native_norm
    norm permute pow resize_as_sparse sparse_dim sparse_resize sparse_resize_and_clear sum unsqueeze
    values view_as_complex view_as_real zero zeros
"""
_KEEPING_ZERO = """
    abs asin asinh atan atanh ceil conj_physical deg2rad erf erfinv expm1 floor frac isinf isnan
    isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin sinh sqrt tan
    tanh threshold_backward trunc
"""


def install(library: torch.library.Library) -> None:
    own = {op: or_fallback(op, function) for op, function in _own_kernels().items()}
    register_layout(library, "Sparse", own, _PORTABLE)
    for op in (aten._to_sparse.default, aten._to_sparse.sparse_dim):
        library.impl(op, borrowed_kernel(op, "CPU"), "PrivateUse1")


def register_layout(
    library: torch.library.Library, key: str, own: dict[OpOverload, Kernel], portable: str
) -> None:
    """Every operator that the CPU has for the layout gets a kernel, or the counted fallback."""
    borrowed = {*portable.split(), *_KEEPING_ZERO.split()}
    for op in operators_for(f"{key}CPU"):
        if op in own:
            kernel = own[op]
        elif op.overloadpacket.__name__.removesuffix("_") in borrowed:
            kernel = borrowed_kernel(op, f"{key}CPU")
        else:
            kernel = functools.partial(run_on_cpu, op)
        library.impl(op, kernel, f"{key}PrivateUse1")


def coalesce(x: Tensor) -> Tensor:
    """Reads the number of distinct positions."""
    indices, values = parts(x)
    if len(values) < 2:
        return from_parts(indices.clone(), values.clone(), x.shape, True)
    flat = indices.new_zeros(len(values))
    for size, index in zip(x.shape, indices, strict=False):
        flat = index.add(flat, alpha=size)
    distinct, places = flat.unique(return_inverse=True)
    indices = indices.new_empty(len(indices), len(distinct)).index_copy_(1, places, indices)
    values = values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, places, values)
    return from_parts(indices, values, x.shape, True)


def add(x: Tensor, y: Tensor, *, alpha: complex = 1) -> Tensor:
    if not _is_sparse(y):
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    dtype = torch.result_type(x, y)
    if not x.is_sparse:
        return add_(x.to(dtype, copy=True), y, alpha=alpha)
    _check_same_shape("add", x, y)
    if x.sparse_dim() != y.sparse_dim():
        raise RuntimeError(
            f"add: expected 'self' and 'other' to have same density, but 'self' has "
            f"{x.sparse_dim()} sparse dimensions while 'other' has {y.sparse_dim()}"
        )
    (x_indices, x_values), (y_indices, y_values) = parts(x), parts(y)
    values = torch.cat([x_values.to(dtype), _scaled(y_values.to(dtype), alpha)])
    total = from_parts(torch.cat([x_indices, y_indices], 1), values, x.shape, False)
    # A running sum, such as a momentum buffer, must not grow without bound.
    is_overfull = len(values) > math.prod(x.shape[: x.sparse_dim()])
    return coalesce(total) if is_overfull or (x.is_coalesced() and y.is_coalesced()) else total


def add_(x: Tensor, y: Tensor, *, alpha: complex = 1) -> Tensor:
    """Into a dense tensor, it touches only the stored positions."""
    if x.is_sparse:
        return _store(add(x, y, alpha=alpha), x)
    _check_same_shape("add", x, y)
    _check_cast(y, x)
    indices, values = parts(y)
    values = _scaled(values.to(x.dtype), alpha)
    if not len(indices):
        return x.add_(values.sum(0, dtype=x.dtype))
    return x.index_put_(tuple(indices), values, accumulate=True)


def mul(x: Any, y: Any) -> Attempt:
    x, y = (x, y) if _is_sparse(x) else (y, x)
    if _is_sparse(y) or not (_is_scalar(y) or y.shape == x.shape):
        return NotImplemented
    indices, values = parts(x)
    factor = y if _is_scalar(y) else _values_at(y, indices)
    return from_parts(indices.clone(), values * factor, x.shape, x.is_coalesced())


def div(x: Tensor, y: Any) -> Attempt:
    if not _is_sparse(x) or _is_sparse(y) or not _is_scalar(y):
        return NotImplemented
    indices, values = parts(x)
    return from_parts(indices.clone(), values / y, x.shape, x.is_coalesced())


def sparse_mask(x: Tensor, mask: Tensor) -> Attempt:
    if x.is_sparse or not mask.is_sparse:
        return NotImplemented
    _check_same_shape("sparse_mask", x, mask)
    indices, _ = parts(mask)
    return from_parts(indices.clone(), _values_at(x, indices), x.shape, mask.is_coalesced())


def mm(a: Tensor, b: Tensor) -> Attempt:
    if a.is_sparse == b.is_sparse:
        return NotImplemented
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise RuntimeError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected both matrices to have one dtype, got {a.dtype} and {b.dtype}")
    if b.is_sparse:
        return mm(b.t(), a.t()).t().contiguous()
    if a.dense_dim():
        raise RuntimeError("addmm: scalar values expected, but the matrix has dense dimensions")
    (rows, columns), values = parts(a)
    products = values.unsqueeze(1) * b.index_select(0, columns)
    return b.new_zeros(a.shape[0], b.shape[1]).index_add_(0, rows, products)


def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Attempt:
    if x.is_sparse or (product := mm(a, b)) is NotImplemented:
        return NotImplemented
    x, product = x.expand_as(product), _scaled(product, alpha)
    return product.add_(x, alpha=beta) if beta != 0 else product


def _own_kernels() -> dict[OpOverload, Kernel]:
    functional: dict[OpOverload, Kernel] = {
        aten._coalesce.default: coalesce,
        aten.add.Tensor: add,
        aten.sub.Tensor: _subtracting(add),
        aten.mul.Tensor: mul,
        aten.div.Tensor: div,
        aten.sparse_mask.default: sparse_mask,
        aten.mm.default: mm,
        aten.addmm.default: addmm,
    }
    kernels = dict(functional)
    for op, function in functional.items():
        forms = (*schemas.in_place_forms(op), *schemas.out_forms(op))
        kernels |= dict.fromkeys(forms, _storing(function))
    return kernels | {
        aten.add_.Tensor: add_,
        aten.sub_.Tensor: _subtracting(add_),
    }


def _subtracting(adding: Kernel) -> Kernel:
    return lambda x, y, alpha=1: adding(x, y, alpha=-alpha)


def _storing(function: Kernel) -> Kernel:
    """The in-place and `out=` forms of `function`."""

    def kernel(*args: Tensor, out: Tensor | None = None, **kwargs: object) -> object:
        result, destination = function(*args, **kwargs), args[0] if out is None else out
        if result is NotImplemented:
            return result
        if out is None:
            _check_same_shape("an in-place operator", destination, result)
        return _store(result, destination)

    return kernel


def or_fallback(op: OpOverload, function: Kernel) -> Kernel:
    def kernel(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        return run_on_cpu(op, *args, **kwargs) if result is NotImplemented else result

    return kernel


def _store(result: Tensor, destination: Tensor) -> Tensor:
    _check_cast(result, destination)
    if not destination.is_sparse:
        return destination.resize_(result.shape).copy_(result.to_dense())
    destination.sparse_resize_and_clear_(result.shape, result.sparse_dim(), result.dense_dim())
    return destination.copy_(result)


def _values_at(dense: Tensor, indices: Tensor) -> Tensor:
    if len(indices):
        return dense[tuple(indices)]
    return dense.expand(indices.shape[1], *dense.shape).clone()


def _scaled(values: Tensor, factor: complex) -> Tensor:
    if isinstance(factor, float) and not (values.is_floating_point() or values.is_complex()):
        raise RuntimeError("For integral input tensors, alpha must not be a floating point number.")
    return values if factor == 1 else values * factor


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse


def _is_scalar(value: object) -> bool:
    return not isinstance(value, Tensor) or not value.ndim


def _check_same_shape(name: str, x: Tensor, y: Tensor) -> None:
    if x.shape != y.shape:
        raise RuntimeError(
            f"{name}: sparse tensors do not broadcast, and the shapes {list(x.shape)} and "
            f"{list(y.shape)} differ"
        )


def _check_cast(source: Tensor, destination: Tensor) -> None:
    if not torch.can_cast(source.dtype, destination.dtype):
        raise RuntimeError(f"Can't convert result type {source.dtype} to {destination.dtype}")
