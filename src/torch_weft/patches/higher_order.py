"""Opens PyTorch's control flow, and its checker of custom operators, to the device."""

import sys

import torch

from torch_weft.dispatch.tensors import is_weft
from torch_weft.internals.ecosystem_names import let_autocast_pass_higher_order_operators
from torch_weft.internals.torch_names import OpOverload, has_kernel, pytree
from torch_weft.patches import registry
from torch_weft.types import Args, Kernel, Kwargs

_SCAN = "torch._higher_order_ops.associative_scan"


def _is_on_device(nest: object) -> bool:
    leaves = pytree.tree_leaves(nest)
    return any(isinstance(x, torch.Tensor) and is_weft(x) for x in leaves)


@registry.change(
    "torch.ops.higher_order: AutocastPrivateUse1",
    "`cond`, `while_loop` and `scan` would raise under autocast, which passes them by on CUDA.",
)
def _pass_autocast() -> None:
    let_autocast_pass_higher_order_operators()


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
