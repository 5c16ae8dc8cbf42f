"""Opens PyTorch's control flow, and its checker of custom operators, to the device."""

import functools
import sys
from typing import Any

import torch

from torch_weft.dispatch import control_flow
from torch_weft.dispatch.bodies import is_plain
from torch_weft.dispatch.tensors import is_weft
from torch_weft.internals.ecosystem_names import (
    DispatchKey,
    dispatch_modes,
    let_autocast_pass_higher_order_operators,
)
from torch_weft.internals.torch_names import OpOverload, has_kernel, pytree
from torch_weft.patches import registry
from torch_weft.types import Args, Kernel, Kwargs

_SCAN = "torch._higher_order_ops.associative_scan"
_FLOWS = control_flow.cond, control_flow.while_loop, control_flow.scan
_FLOW_MODULES = {f"torch._higher_order_ops.{flow.__name__}" for flow in _FLOWS}
_NO_DYNAMO = (
    "Dynamo would find what their functions close over, which is slower and cannot be replayed."
)


def _is_on_device(nest: object) -> bool:
    leaves = pytree.tree_leaves(nest)
    return any(isinstance(x, torch.Tensor) and is_weft(x) for x in leaves)


@registry.change(
    "torch.ops.higher_order: AutocastPrivateUse1",
    "`cond`, `while_loop` and `scan` would raise under autocast, which passes them by on CUDA.",
)
def _pass_autocast() -> None:
    let_autocast_pass_higher_order_operators()


@registry.change(
    "torch.ops.higher_order.cond, while_loop, scan: AutogradPrivateUse1, PrivateUse1",
    "They would read their conditions on the host, and `scan` would be unrolled.",
)
def _add_control_flow() -> None:
    for kernel in _FLOWS:
        operator = getattr(torch.ops.higher_order, kernel.__name__)
        operator.py_impl(DispatchKey.PrivateUse1)(kernel)
        operator.py_impl(DispatchKey.AutogradPrivateUse1)(
            functools.partial(_unless_traced, operator, kernel)
        )


def _is_traced(args: object) -> bool:
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor) and is_weft(x)]
    return bool(dispatch_modes()) or not all(map(is_plain, tensors))


def _unless_traced(operator: Any, kernel: Kernel, *args: object, **kwargs: object) -> object:
    chosen = operator.py_kernels[DispatchKey.Autograd] if _is_traced(args) else kernel
    return chosen(*args, **kwargs)


def _is_flow(function: object) -> bool:
    return getattr(function, "__module__", None) in _FLOW_MODULES


def _needs_no_dynamo(args: Args) -> bool:
    return _is_on_device(args) and not _is_traced(args)


@registry.wrap("torch._higher_order_ops.utils._hop_compile_and_call", _NO_DYNAMO, if_present=True)
def _without_dynamo(
    original: registry.Original, function: Kernel, args: Args, kwargs: Kwargs | None = None
) -> object:
    if _is_flow(function) and _needs_no_dynamo(args):
        return function(*args, **kwargs or {})
    return original(function, args, kwargs)


@registry.wrap("torch.compile", f"Control flow calls it directly. {_NO_DYNAMO}", before="2.13")
def _compile_unless_on_device(original: Any, /, *args: Any, **options: object) -> object:
    if not (args and _is_flow(args[0])):
        return original(*args, **options)

    def flow(*operands: object) -> object:
        chosen = args[0] if _needs_no_dynamo(operands) else original(*args, **options)
        return chosen(*operands)

    return flow


@registry.wrap(f"{_SCAN}.associative_scan", "Its default mode has a fixed list of devices.")
def _scan_generically(
    original: registry.Original,
    combine_fn: Kernel,
    xs: object,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> object:
    is_generic = combine_mode == "pointwise" and _is_on_device(xs)
    return original(combine_fn, xs, dim, reverse, "generic" if is_generic else combine_mode)


@registry.replace(_SCAN, "Another name for the function of that module.")
def _share_scan(_: object) -> object:
    return sys.modules[_SCAN].associative_scan


@registry.wrap(
    "torch.testing._internal.optests.generate_tests.autograd_registration_check",
    "This part of `opcheck` has a fixed list of devices.",
    when="import torch.testing._internal.optests.generate_tests",
)
def _check_as_on_the_cpu(
    original: registry.Original, op: OpOverload, args: Args, kwargs: Kwargs
) -> object:
    if not _is_on_device((args, kwargs)):
        return original(op, args, kwargs)
    if has_kernel(op, "AutogradPrivateUse1"):
        return None
    return original(op, *pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs)))
