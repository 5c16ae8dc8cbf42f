"""Refuses the kernels that a program for CUDA brings along. They would read a fake address."""

import inspect
from typing import Any

import torch

from torch_weft.dispatch.tensors import is_weft
from torch_weft.internals.torch_names import pytree
from torch_weft.patches import aliases, registry
from torch_weft.patches.registry import Original

_ADVICE = "Use the program's path in plain PyTorch, or write the kernel for torch_weft.call_jax."


@registry.wrap(
    "triton.runtime.jit.KernelInterface.__getitem__",
    "A kernel would take a weft tensor's address for a GPU's memory. Now it raises.",
    when="import triton.runtime.jit",
    if_present=True,
)
def _launcher_of(original: Original, kernel: object, grid: object) -> Original:
    launch: Any = original(kernel, grid)

    def checked(*args: object, **kwargs: object) -> object:
        operands = pytree.tree_leaves((args, kwargs))
        if any(isinstance(x, torch.Tensor) and is_weft(x) for x in operands):
            raise NotImplementedError(f"A Triton kernel cannot run on weft tensors. {_ADVICE}")
        return launch(*args, **kwargs)

    return checked


def _build_unless_for_cuda(original: Original, /, *args: object, **kwargs: object) -> object:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    has_kernels = any(
        str(path).endswith(".cu") for path in pytree.tree_leaves(given.get("sources"))
    )
    is_for_cuda = has_kernels or given.get("cuda_sources") or given.get("with_cuda")
    if is_for_cuda and aliases.has("cuda"):
        raise NotImplementedError(
            f"The CUDA extension {given['name']!r} cannot run under `weft --cuda`. {_ADVICE}"
        )
    return original(*args, **kwargs)


for _name in ("load", "load_inline"):
    registry.wrap(
        f"torch.utils.cpp_extension.{_name}",
        "Under `--cuda` it refuses CUDA sources, whose kernels could reach no tensor.",
        when="import torch.utils.cpp_extension",
    )(_build_unless_for_cuda)
