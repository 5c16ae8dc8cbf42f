"""Makes "xla" mean "weft" wherever PyTorch takes a device.

PyTorch knows "xla" as a type of its own, which needs a guard in C++. So the name is replaced
before PyTorch sees it.
"""

import re
import threading
from collections.abc import Callable

import torch
from torch.serialization import STORAGE

from torch_weft.compat import processes
from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE
from torch_weft.internals.interop_names import parse_to
from torch_weft.patches import registry
from torch_weft.types import Args, Kwargs

ON_INSTALL = "torch_weft.compat.install()"
_XLA = re.compile(r"xla(:\d+)?")
_TAKE_POSITIONAL_DEVICE = (torch.Tensor.to, parse_to, torch.device)
_this_thread = threading.local()


def translated(device: object) -> object:
    """Every index means this process's one device."""
    if isinstance(device, str) and _XLA.fullmatch(device):
        return DEVICE_TYPE if device == "xla" else str(DEVICE)
    return DEVICE if isinstance(device, torch.device) and device.type == "xla" else device


class _Translation(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": translated(kwargs["device"])}
        if func in _TAKE_POSITIONAL_DEVICE:
            if func is torch.device and args[:1] == ("xla",) and (len(args) > 1 or kwargs):
                return DEVICE
            args = [translated(arg) for arg in args]
        return func(*args, **kwargs or {})


@registry.each_time(
    "torch.overrides: a function mode in the calling thread",
    'It replaces "xla" in every `device` argument before PyTorch sees it.',
    when=ON_INSTALL,
)
def translate_in_this_thread() -> None:
    if not hasattr(_this_thread, "mode"):
        _this_thread.mode = _Translation().__enter__()


def _translate_argument(target: str, position: int, name: str) -> None:
    @registry.wrap(target, "It takes a device's name, and goes through no mode.", when=ON_INSTALL)
    def translate(original: registry.Original, /, *args: object, **kwargs: object) -> object:
        positional = [translated(arg) if i == position else arg for i, arg in enumerate(args)]
        keywords = {key: translated(arg) if key == name else arg for key, arg in kwargs.items()}
        return original(*positional, **keywords)


_translate_argument("torch.autocast.__init__", 1, "device_type")
_translate_argument("torch.amp.GradScaler.__init__", 1, "device")
_translate_argument("torch.set_default_device", 0, "device")


@registry.wrap(
    "torch.distributed.init_process_group",
    'The backend "xla" must give a "weft" group, or keep the one that `launch` made.',
    when=ON_INSTALL,
)
def _init_process_group(
    original: registry.Original, /, backend: object = None, *args: object, **kwargs: object
) -> None:
    if backend == "xla":
        processes.join(always=True)
    else:
        original(backend, *args, **kwargs)


@registry.change(
    "torch.serialization: a deserializer",
    'Loading with the location "xla" must put tensors on this device.',
    when=ON_INSTALL,
)
def _load_xla_on_weft() -> None:
    torch.serialization.register_package(5, lambda storage: None, _restore_on_xla)


def _restore_on_xla(storage: STORAGE, location: str) -> STORAGE | None:
    if _XLA.fullmatch(location):
        return torch.serialization.default_restore_location(storage, str(DEVICE))
    return None
