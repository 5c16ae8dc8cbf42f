"""Chooses a kernel for every operator: a rule, a composite, a decomposition, or none."""

from typing import Any

import torch

from torch_weft.compiler.rules import schemas
from torch_weft.compiler.rules.table import COMPOSITES, RULES
from torch_weft.dispatch import cuda_dtypes, memory, transfers
from torch_weft.dispatch.composites import (
    composite_kernel,
    in_place_kernel,
    out_kernel,
    with_defaults,
)
from torch_weft.dispatch.recorder import recording_kernel
from torch_weft.dispatch.tensors import resolved
from torch_weft.internals.ecosystem_names import without_autocast
from torch_weft.internals.torch_names import (
    DECOMPOSITIONS,
    OpOverload,
    has_kernel,
    is_dispatched,
    schema,
)
from torch_weft.types import Kernel

aten = torch.ops.aten


def build_kernels() -> dict[OpOverload, Kernel]:
    """Every operator that is not here keeps PyTorch's generic kernel, or falls back."""
    primary = {op: _own_kernel(op, op) for op in {**RULES, **COMPOSITES}}
    for op, decomposition in DECOMPOSITIONS.items():
        if op not in primary and _needs_decomposition(op):
            primary[op] = composite_kernel(op, decomposition)

    kernels: dict[OpOverload, Kernel] = {}
    for op, kernel in primary.items():
        if not schemas.is_functional(op):
            continue
        for form in schemas.in_place_forms(op):
            kernels[form] = _own_kernel(form, op) if op in RULES else in_place_kernel(form, kernel)
        for form in schemas.out_forms(op):
            kernels[form] = out_kernel(form, op, kernel)
    # Autograd differentiates through an implicit composite, so it must stay as it is.
    kernels = {
        op: k for op, k in kernels.items() if not has_kernel(op, "CompositeImplicitAutograd")
    }
    kernels |= primary | memory.KERNELS
    kernels |= cuda_dtypes.extended(kernels)

    copy_, to_copy = kernels.pop(aten.copy_.default), kernels.pop(aten._to_copy.default)
    kernels = {op: _resolving(op, k) if _sees_lazy_bits(op) else k for op, k in kernels.items()}
    return kernels | {
        aten.copy_.default: transfers.copying_kernel(copy_),
        aten._to_copy.default: transfers.converting_kernel(to_copy),
        aten._local_scalar_dense.default: transfers.item,
    }


def _own_kernel(op: OpOverload, registered_as: OpOverload) -> Kernel:
    rule, function = RULES.get(registered_as), COMPOSITES.get(registered_as)
    if rule is None:
        assert function is not None
        return composite_kernel(op, with_defaults(op, function))
    record = recording_kernel(op, rule)
    if function is None:
        return record
    first_try = with_defaults(op, function)

    def kernel(*args: Any, **kwargs: object) -> object:
        with without_autocast():
            result = first_try(*args, **kwargs)
        if result is NotImplemented:
            return record(*args, **kwargs)
        return result if op is registered_as else args[0].copy_(result)

    return kernel


def _needs_decomposition(op: object) -> bool:
    """True where PyTorch has kernels per device; its generic ones already call other operators."""
    if not (isinstance(op, OpOverload) and op.namespace == "aten" and is_dispatched(op)):
        return False
    return (
        schemas.is_functional(op)
        and not schema(op).is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not has_kernel(op, "CompositeImplicitAutograd")
        # A generic kernel may only allocate, and leave the work to the `out=` form.
        and any(map(_is_per_device, (op, *schemas.out_forms(op))))
    )


def _is_per_device(op: OpOverload) -> bool:
    return has_kernel(op, "CPU") and not has_kernel(op, "CompositeExplicitAutograd")


def _sees_lazy_bits(op: OpOverload) -> bool:
    """PyTorch resolves the conjugate and negative bits before all operators but these."""
    is_exempt = has_kernel(op, "Conjugate") or has_kernel(op, "Negative")
    return is_exempt and op not in memory.KERNELS


def _resolving(op: OpOverload, kernel: Kernel) -> Kernel:
    def resolve_first(first: torch.Tensor, *args: object, **kwargs: object) -> object:
        plain = resolved(first)
        result = kernel(plain, *map(resolved, args), **kwargs)
        return first.copy_(result) if plain is not first and schemas.returns_self(op) else result

    return resolve_first
