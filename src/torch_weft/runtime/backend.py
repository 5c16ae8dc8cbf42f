"""The PJRT device. It starts at first use, so that importing the package claims no hardware."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import torch

from torch_weft.runtime.options import options

_EXTRAS = {"cuda": "pip install 'torch-weft[cuda]'", "tpu": "pip install 'torch-weft[tpu]'"}


@dataclass(frozen=True)
class Backend:
    platform: str  # "cpu", "cuda" or "tpu"
    device: Any
    torch_device: torch.device  # where a buffer lives while it is a PyTorch tensor

    @property
    def shares_memory(self) -> bool:
        """Whether PyTorch's own kernels can run on this device's memory."""
        return self.torch_device.type == self.platform


_backend: Backend | None = None
_in_bad_fork = False


def backend() -> Backend:
    global _backend
    if _backend is None:
        refuse_bad_fork()
        _backend = _start(options.platform)
    return _backend


def started() -> Backend | None:
    return _backend


def uses_torch_kernels() -> bool:
    return options.interpreter == "auto" and backend().shares_memory


def find_device(platform: str) -> Any:
    # JAX would take three quarters of a GPU's memory at once.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return jax.local_devices(backend=None if platform == "auto" else platform)[0]
    except RuntimeError as error:
        advice = f" Install it with: {_EXTRAS[platform]}." if platform in _EXTRAS else ""
        raise RuntimeError(
            f"the {platform!r} platform is not available.{advice} JAX said: {error}"
        ) from error


def _start(platform: str) -> Backend:
    device = find_device(platform)
    platform = "cuda" if device.platform == "gpu" else device.platform
    if platform == "cuda" and torch.cuda.is_available():
        return Backend(platform, device, torch.device("cuda", device.local_hardware_id))
    return Backend(platform, device, torch.device("cpu"))


def in_bad_fork() -> bool:
    return _in_bad_fork


def refuse_bad_fork() -> None:
    if _in_bad_fork:
        raise RuntimeError(
            "the weft device cannot be used in a forked child: XLA's threads do not survive fork. "
            "Use the 'spawn' start method, or keep the child's tensors on the CPU."
        )


def _after_fork() -> None:
    global _backend, _in_bad_fork
    _in_bad_fork = _in_bad_fork or _backend is not None
    _backend = None


os.register_at_fork(after_in_child=_after_fork)
