"""Makes "xla" mean "weft" wherever PyTorch takes a device.

PyTorch knows "xla" as a type of its own, which needs a guard in C++. So the name is replaced
before PyTorch sees it.
"""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_weft.compat import processes
from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE
from torch_weft.internals.interop_names import parse_to

_XLA = re.compile(r"xla(:\d+)?")
_TAKE_POSITIONAL_DEVICE = (torch.Tensor.to, parse_to, torch.device)
_this_thread = threading.local()


def translated(device: Any) -> Any:
    """Every index means this process's one device."""
    if isinstance(device, str) and _XLA.fullmatch(device):
        return DEVICE_TYPE if device == "xla" else str(DEVICE)
    return DEVICE if isinstance(device, torch.device) and device.type == "xla" else device


class _Translation(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": translated(kwargs["device"])}
        if func in _TAKE_POSITIONAL_DEVICE:
            if func is torch.device and args[:1] == ("xla",) and (len(args) > 1 or kwargs):
                return DEVICE
            args = [translated(arg) for arg in args]
        return func(*args, **kwargs or {})


def translate_in_this_thread() -> None:
    if not hasattr(_this_thread, "mode"):
        _this_thread.mode = _Translation().__enter__()


def patch_functions() -> None:
    """For the functions that take a device's name and do not go through a mode."""
    _translate_argument(torch.autocast, "__init__", 1, "device_type")
    _translate_argument(torch.amp.GradScaler, "__init__", 1, "device")
    _translate_argument(torch, "set_default_device", 0, "device")
    torch.serialization.register_package(5, lambda storage: None, _restore_on_xla)

    original = torch.distributed.init_process_group

    @functools.wraps(original)
    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> None:
        if backend == "xla":
            processes.join(always=True)
        else:
            original(backend, *args, **kwargs)

    torch.distributed.init_process_group = init_process_group


def _translate_argument(owner: Any, attribute: str, position: int, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, attribute)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        positional = [translated(arg) if i == position else arg for i, arg in enumerate(args)]
        keywords = {key: translated(arg) if key == name else arg for key, arg in kwargs.items()}
        return original(*positional, **keywords)

    setattr(owner, attribute, function)


def _restore_on_xla(storage: Any, location: str) -> Any:
    if _XLA.fullmatch(location):
        return torch.serialization.default_restore_location(storage, str(DEVICE))
    return None
