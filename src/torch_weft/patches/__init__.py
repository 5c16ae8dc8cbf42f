"""Changes to PyTorch and other libraries. Each is declared in `registry`, and made through it."""

import torch

from torch_weft.device import autocast
from torch_weft.patches import (
    accelerator,
    autograd,
    checkpoint,
    collector,
    data_parallel,
    default_dtype,
    dlpack,
    flex_attention,
    foreign_kernels,
    grad_scaler,
    higher_order,
    internal,
    jagged_attention,
    jax_backend,
    libraries,
    modules,
    optimizer_steps,
    pinning,
    precision,
    profiler,
    raw_pointers,
    registry,
    saving,
    shutdown,
    storage,
)


def install(aten: torch.library.Library) -> None:
    autocast.install(aten)
    autograd.install()
    default_dtype.install()
    checkpoint.install()
    collector.install()
    for module in (
        accelerator,
        data_parallel,
        dlpack,
        flex_attention,
        foreign_kernels,
        grad_scaler,
        higher_order,
        internal,
        jagged_attention,
        jax_backend,
        libraries,
        modules,
        optimizer_steps,
        pinning,
        precision,
        profiler,
        raw_pointers,
        saving,
        shutdown,
        storage,
    ):
        registry.apply(module.__name__)
