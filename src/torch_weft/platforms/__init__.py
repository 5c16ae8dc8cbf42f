"""All that differs between the CPU, CUDA and the TPU."""

from torch_weft.platforms.base import Platform
from torch_weft.platforms.cpu import Cpu
from torch_weft.platforms.cuda import Cuda
from torch_weft.platforms.tpu import Tpu

CPU, CUDA, TPU = Cpu(), Cuda(), Tpu()
PLATFORMS: dict[str, Platform] = {platform.name: platform for platform in (CPU, CUDA, TPU)}


def platform_of(jax_name: str) -> Platform:
    """JAX calls CUDA's devices "gpu"."""
    return CUDA if jax_name == "gpu" else PLATFORMS[jax_name]


def tuning_names() -> list[str]:
    """What `disabled_passes` may name."""
    return sorted({name for platform in PLATFORMS.values() for name in platform.tuning_names()})
