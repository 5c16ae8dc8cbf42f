"""NVIDIA's GPUs. With a CUDA build of PyTorch, its kernels and XLA share the device's memory.

Each has its own stream and its own pool. Neither's allocator knows of the other's queued work, so
memory passes between them only where this file orders the two.
"""

from __future__ import annotations

import os

import torch

from torch_weft.compiler.correctness.rounded_products import rounded_products
from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.tuning.paired_products import paired_products
from torch_weft.internals.lazy_jax import jax
from torch_weft.platforms.base import HOST, Platform, flat
from torch_weft.platforms.cuda import cold_attention
from torch_weft.platforms.cuda.arithmetic import cublas_bias, exact_quotient
from torch_weft.platforms.cuda.attention import cudnn_attention, cudnn_attention_gradients

_ALIGNMENT = 256  # XLA's client refuses less
_WORTH_RETURNING = 32 << 20  # bytes of a copy


class Cuda(Platform):
    name = extra = "cuda"
    plugins = ("jax_cuda12_plugin", "jax_cuda13_plugin")
    passes = (paired_products,)
    primitive_passes = (rounded_products,)
    rules = (exact_quotient, cublas_bias, cudnn_attention, cudnn_attention_gradients)
    kernels_raise = False
    _kernels: torch.library.Library | None = None

    def xla_options(self, has_ranks: bool) -> dict[str, str | bool]:
        own: dict[str, str | bool] = {
            "xla_disable_hlo_passes": "remove-no-op-reduce-precision",  # it deletes `opaque`
            "xla_gpu_triton_gemm_any": False,  # a plain product goes to cuBLAS, with its bias
        }
        if has_ranks:  # or each tunes a share of the kernels, and waits for the others to compile
            own["xla_gpu_shard_autotuning"] = False
        return super().xla_options(has_ranks) | own

    def prepare_process(self, keeps_freed_memory: bool) -> None:
        """Even with a pool that grows, XLA would keep to three quarters of the memory."""
        grows = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false") in ("false", "False", "0")
        if grows and not os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):  # JAX refuses both
            os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "1.0")

    def capability(self, device: jax.Device) -> tuple[int, ...]:
        return tuple(map(int, device.compute_capability.split(".")))

    def torch_device(self, device: jax.Device) -> torch.device:
        if not torch.cuda.is_available():
            return HOST
        if self._kernels is None:
            self._kernels = torch.library.Library("aten", "IMPL")
            for name, kernel in cold_attention.KERNELS.items():
                self._kernels.impl(name, kernel, "CUDA")
        # Past the metaclass, by which the launcher makes this name mean weft.
        return type.__call__(torch.device, self.name, device.local_hardware_id)

    def before_launch(self, torch_device: torch.device, needs_room: bool) -> None:
        """The launch may reuse memory that PyTorch's queued kernels have yet to read."""
        if torch_device != HOST:
            torch.cuda.current_stream(torch_device).synchronize()
            if needs_room:  # PyTorch keeps the cold steps' peak, which XLA's pool cannot use
                torch.cuda.empty_cache()

    def cached_bytes(self, torch_device: torch.device) -> int:
        return 0 if torch_device == HOST else torch.cuda.memory_reserved(torch_device)

    def to_array(
        self, physical: torch.Tensor, device: jax.Device, sharding: jax.sharding.Sharding
    ) -> Array:
        """Borrowed: the array holds the tensor, and a launch holds its inputs to its end."""
        if physical.is_cpu:
            return super().to_array(physical, device, sharding)
        aligned = physical.clone() if physical.data_ptr() % _ALIGNMENT else physical
        with torch.cuda.device(physical.device):  # DLPack refuses any but the thread's current one
            return jax.dlpack.from_dlpack(flat(aligned).view(physical.shape))

    def to_donatable_array(
        self, physical: torch.Tensor, device: jax.Device, sharding: jax.sharding.Sharding
    ) -> Array:
        borrowed = self.to_array(physical, device, sharding)
        if physical.is_cpu:
            return borrowed
        self.before_launch(physical.device, needs_room=physical.nbytes >= _WORTH_RETURNING)
        # PyTorch may reuse the source as soon as it is freed, so the copy must have ended.
        return jax.device_put(borrowed, sharding, may_alias=False).block_until_ready()

    def to_tensor(self, array: Array, dtype: torch.dtype) -> torch.Tensor:
        if torch.cuda.is_available():
            return torch.from_dlpack(array)
        return super().to_tensor(array, dtype)
