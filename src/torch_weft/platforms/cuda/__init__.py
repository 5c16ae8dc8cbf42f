"""NVIDIA's GPUs. With a CUDA build of PyTorch, its kernels and XLA share the device's memory."""

import jax
import jax.numpy as jnp
import torch

from torch_weft.compiler.correctness.rounded_products import rounded_products
from torch_weft.compiler.rules.dtypes import Array
from torch_weft.platforms.base import HOST, Platform, flat
from torch_weft.platforms.cuda.attention import cudnn_attention, cudnn_attention_gradients


class Cuda(Platform):
    name = extra = "cuda"
    primitive_passes = (rounded_products,)
    rules = (cudnn_attention, cudnn_attention_gradients)

    def xla_options(self, has_ranks: bool) -> dict[str, str | bool]:
        # Otherwise each rank tunes a share of the kernels, and waits for the others to compile.
        own = {"xla_gpu_shard_autotuning": False} if has_ranks else {}
        return {**super().xla_options(has_ranks), **own}

    def torch_device(self, device: jax.Device) -> torch.device:
        return torch.device("cuda", device.local_hardware_id) if torch.cuda.is_available() else HOST

    def to_array(
        self, physical: torch.Tensor, device: jax.Device, sharding: jax.sharding.Sharding
    ) -> Array:
        if not physical.is_cuda:
            return super().to_array(physical, device, sharding)
        # Copied, because XLA cannot donate memory that it does not own.
        return jnp.copy(jax.dlpack.from_dlpack(flat(physical).view(physical.shape)))

    def to_tensor(self, array: Array, dtype: torch.dtype) -> torch.Tensor:
        if torch.cuda.is_available():
            return torch.from_dlpack(array)
        return super().to_tensor(array, dtype)
