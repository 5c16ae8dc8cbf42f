"""Makes "weft" a PyTorch device. Runs once, when the package is imported."""

import warnings

import torch

from torch_weft import patches
from torch_weft.device import compressed, module, nested, sparse
from torch_weft.dispatch import declarations, host_draws, recurrent
from torch_weft.dispatch.attention import scaled_dot_product_attention
from torch_weft.dispatch.fallback import run_on_cpu
from torch_weft.dispatch.kernels import build_kernels
from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.internals import naming_versions
from torch_weft.internals.torch_names import register_python_backend
from torch_weft.patches import determinism, registry, signals
from torch_weft.patches.autograd import Guard, start_engine_without_threads
from torch_weft.runtime.front import front

# A registration lasts as long as its object.
_registered: list[torch.library.Library] = []


@registry.change(
    "torch: the `PrivateUse1` device",
    'It becomes "weft", with `torch.weft` as its module and methods such as `Tensor.weft()`.',
)
def _claim_device() -> None:
    start_engine_without_threads()
    register_python_backend(DEVICE_TYPE, module, device_guard=Guard())


registry.override(
    "scaled_dot_product_attention",
    registry.DEVICE_KEYS,
    "PyTorch would take it apart, and store the scores for the backward pass.",
)(scaled_dot_product_attention)


@registry.change(
    "torch.ops.aten.lstm, gru, rnn_tanh, rnn_relu: AutogradPrivateUse1, PrivateUse1",
    "PyTorch would take a layer apart step by step, where the CPU has one kernel for it.",
)
def _keep_recurrent_layers_whole() -> None:
    for op in recurrent.OPERATORS:
        registry.set_kernel(op, registry.DEVICE_KEYS, recurrent.kernel_of(op))


@naming_versions()
def register() -> None:
    for name in (signals.__name__, determinism.__name__, __name__):
        registry.apply(name)
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    libraries = {"aten": aten, DEVICE_TYPE: torch.library.Library(DEVICE_TYPE, "IMPL")}
    _registered.extend((*libraries.values(), everything))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, kernel in (kernels := build_kernels()).items():
            libraries[op.namespace].impl(op, kernel, "PrivateUse1")
        if front:
            declarations.install(kernels)
        registry.apply(scaled_dot_product_attention.__module__)
        everything.fallback(run_on_cpu, "PrivateUse1")
        sparse.install(aten)
        compressed.install(aten)
        nested.install(aten)
        patches.install(aten)
    host_draws.follow_option()
