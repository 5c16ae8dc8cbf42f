"""Runs an operator that has no rule on the CPU, through PyTorch, and counts it."""

from collections.abc import Callable

import torch

from torch_weft.compiler.rules.schemas import is_written, with_defaults
from torch_weft.diagnostics import events
from torch_weft.diagnostics.costs import Cause, charging
from torch_weft.diagnostics.metrics import counters
from torch_weft.dispatch.tensors import DEVICE, is_weft
from torch_weft.internals.torch_names import OpOverload, has_kernel, plain_kernels, pytree, schema
from torch_weft.runtime.options import options
from torch_weft.types import Args, Kwargs


class FallbackError(NotImplementedError):
    """An operator has no rule, and `strict` forbids running it on the CPU."""


def run_on_cpu(op: OpOverload, *args: object, **kwargs: object) -> object:
    if has_kernel(op, "CUDA") and op.namespace != "aten" and not has_kernel(op, "CPU"):
        raise NotImplementedError(f"{op} has a kernel only for CUDA, which cannot run on weft")
    if options.strict:
        raise FallbackError(f"{op} has no rule on weft, and strict=True forbids the CPU fallback")
    if any(r.alias_info is not None and not r.alias_info.is_write for r in schema(op).returns):
        raise NotImplementedError(f"{op} returns a view, which a copy on the CPU cannot be")
    counters.fallbacks[str(op)] += 1
    events.note("fallback", f"{op} has no rule, so it ran on the CPU")
    cause = Cause(
        f"{op} has no rule, so its tensors are copied to the CPU and back, and no program can "
        "include it.",
        "Write it with other operators, or do it once outside the loop. With strict=True, every "
        "such operator raises.",
    )
    with charging(cause):
        return compute_on_cpu(op, args, kwargs, torch.Tensor.cpu)


def compute_on_cpu(
    op: OpOverload, args: Args, kwargs: Kwargs, download: Callable[[torch.Tensor], torch.Tensor]
) -> object:
    copies: dict[int, torch.Tensor] = {}

    def to_cpu(value: object) -> object:
        if isinstance(value, torch.device) and value.type == DEVICE.type:
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or not is_weft(value):
            return value
        if id(value) not in copies:
            copies[id(value)] = download(value)
        return copies[id(value)]

    cpu_args, cpu_kwargs = pytree.tree_map(to_cpu, (args, kwargs))
    with plain_kernels():
        returned = op(*cpu_args, **cpu_kwargs)

    named = with_defaults(op, args, kwargs)
    written = pytree.tree_leaves([named[a.name] for a in schema(op).arguments if is_written(a)])
    updated: dict[int, torch.Tensor] = {}
    for tensor in written:
        if (copy := copies.get(id(tensor))) is not None:
            _resized_as(tensor, copy).copy_(copy)
            updated[id(copy)] = tensor

    def to_device(value: torch.Tensor) -> torch.Tensor:
        return updated[id(value)] if id(value) in updated else value.to(DEVICE)

    return pytree.tree_map_only(torch.Tensor, to_device, returned)


def _resized_as(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided:
        return tensor.resize_(other.shape)
    return tensor if tensor.is_sparse else tensor.resize_as_sparse_(other)
