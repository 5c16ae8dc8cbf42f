"""Makes "weft" a PyTorch device. Runs once, when the package is imported."""

import warnings
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_weft import patches
from torch_weft.device import module, nested, sparse
from torch_weft.dispatch.attention import scaled_dot_product_attention
from torch_weft.dispatch.fallback import run_on_cpu
from torch_weft.dispatch.kernels import build_kernels
from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.internals import naming_versions
from torch_weft.internals.torch_names import register_python_backend
from torch_weft.patches import signals
from torch_weft.patches.autograd import Guard
from torch_weft.runtime.backend import started
from torch_weft.runtime.session import session

# A registration lasts as long as its object.
_registered: list[Any] = []


@naming_versions()
def register() -> None:
    guard = Guard()
    register_python_backend(DEVICE_TYPE, module, device_guard=guard)
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    libraries = {"aten": aten, DEVICE_TYPE: torch.library.Library(DEVICE_TYPE, "IMPL")}
    _registered.extend((guard, libraries, everything))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, kernel in build_kernels().items():
            libraries[op.namespace].impl(op, kernel, "PrivateUse1")
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            aten.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
        everything.fallback(run_on_cpu, "PrivateUse1")
        sparse.install(aten)
        nested.install(aten)
        patches.install(aten)

    signals.install()
    register_optimizer_step_post_hook(_after_optimizer_step)


def _after_optimizer_step(*_: Any) -> None:
    if started():
        session.end_step("the optimizer finished a step")
