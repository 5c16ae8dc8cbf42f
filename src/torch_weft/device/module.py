"""`torch.weft`: the device module, as `torch.cuda` is for CUDA."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from torch_weft.device import rng
from torch_weft.device.tensors import DEVICE
from torch_weft.device.transfers import check_device
from torch_weft.runtime.backend import in_bad_fork, started
from torch_weft.runtime.engine import engine


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return started() is not None


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if isinstance(device, int):
        device = torch.device(DEVICE.type, device) if device >= 0 else None
    check_device(device and torch.device(device))


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    set_device(device)
    yield


def synchronize(device: Any = None) -> None:
    """Launch all pending work, and wait for the device."""
    engine.synchronize()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    rng.manual_seed(seed)


def seed() -> None:
    rng.manual_seed(secrets.randbits(64))


manual_seed_all = manual_seed
seed_all = seed


def initial_seed() -> int:
    return rng.default_stream.seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return rng.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    rng.set_state(new_state)


_is_in_bad_fork = in_bad_fork
