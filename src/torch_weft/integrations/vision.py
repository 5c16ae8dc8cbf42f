"""Gives torchvision's detection operators kernels for the device, if and when it loads."""

import functools
from collections.abc import Iterator

import torch

from torch_weft.compiler.rules import sampling
from torch_weft.compiler.rules.dtypes import widen_tensor
from torch_weft.compiler.rules.table import rule, rule_for
from torch_weft.device.detection import nms
from torch_weft.dispatch.recorder import recording_kernel
from torch_weft.internals.ecosystem_names import without_autocast
from torch_weft.internals.torch_names import OpOverload, pytree
from torch_weft.patches import registry
from torch_weft.types import Kernel

_LOWERINGS: dict[str, Kernel] = {
    "roi_align": sampling.roi_align,
    "_roi_align_backward": sampling.roi_align_backward,
    "deform_conv2d": sampling.deform_conv2d,
    "_deform_conv2d_backward": sampling.deform_conv2d_backward,
}
_library = torch.library.Library("torchvision", "IMPL")


def _in_float32(op: OpOverload, *args: object) -> torch.Tensor:
    """As autocast does on CUDA."""
    with without_autocast():
        result = op(*pytree.tree_map_only(torch.Tensor, widen_tensor, args))
        return result.to(args[0].dtype) if result.is_floating_point() else result  # type: ignore[attr-defined]


def _present(kernels: dict[str, Kernel]) -> Iterator[tuple[OpOverload, Kernel]]:
    """A torchvision that was built without its C++, or cannot load it, has no operators."""
    for name, kernel in kernels.items():
        if packet := getattr(torch.ops.torchvision, name, None):
            yield packet.default, kernel


@registry.change(
    "torchvision: kernels of `nms`, `roi_align` and `deform_conv2d` for the device",
    "They would run on the CPU.",
    when="import torchvision",
)
def _add_kernels() -> None:
    for op, lower in _present(_LOWERINGS):
        rule(op, probe=False)(lower)  # on made-up regions, the CPU's kernel would read anywhere
        _library.impl(op, recording_kernel(op, rule_for(op)), "PrivateUse1")
    for op, kernel in _present({"nms": nms}):
        _library.impl(op, kernel, "PrivateUse1")
    for op, kernel in _present(dict.fromkeys(("nms", "roi_align", "deform_conv2d"), _in_float32)):
        _library.impl(op, functools.partial(kernel, op), "AutocastPrivateUse1")
