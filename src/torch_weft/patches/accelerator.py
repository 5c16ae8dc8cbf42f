"""Makes `torch.accelerator`, `torch.Generator`, `torch.Stream` and `torch.Event` work here.

Their C++ asks the device for an allocator, generators and events, which a Python device cannot
supply. A process has one accelerator, so `torch.accelerator` always means this device.
"""

from collections.abc import Callable
from typing import Any, Unpack

import torch

from torch_weft.compiler.rules.dtypes import numpy_dtype
from torch_weft.device import memory_stats, module, streams
from torch_weft.dispatch import rng
from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE
from torch_weft.dispatch.transfers import check_device
from torch_weft.internals.ecosystem_names import intercept_calls
from torch_weft.patches import registry
from torch_weft.platforms.host_memory import release_freed_memory


def _nothing_to_do(*_: object) -> None:
    """No memory is pinned, and no accumulated figures are kept."""


def _capability(index: int) -> dict[str, set[torch.dtype]]:
    def is_supported(dtype: torch.dtype) -> bool:
        try:
            numpy_dtype(dtype)
        except TypeError:
            return False
        return True

    dtypes = (value for value in vars(torch).values() if type(value) is torch.dtype)
    return {"supported_dtypes": set(filter(is_supported, dtypes))}


def _answer(name: str, function: object, reason: str, **only: Unpack[registry.Conditions]) -> None:
    """`torch.accelerator` looks its C++ functions up on every call, so they can be replaced."""
    registry.replace(f"torch._C._accelerator_{name}", reason, **only)(lambda _: function)


_NO_ALLOCATOR = "It asks the device's allocator, which a Python device cannot supply."

_answer("synchronizeDevice", module.synchronize, "It would not launch or wait for pending work.")
_answer(
    "setDeviceIndex", module.set_device, "It would accept the index of a device that is absent."
)
_answer("getDeviceCapability", _capability, "A Python device cannot tell C++ its dtypes.")
_answer("getStream", streams.current_stream, "C++'s stream cannot wait for the device's work.")
_answer("isAllocatorInitialized", module.is_available, _NO_ALLOCATOR)
_answer("getDeviceStats", memory_stats.nested_stats, _NO_ALLOCATOR)
_answer("resetPeakStats", memory_stats.reset_peaks, _NO_ALLOCATOR)
_answer("getMemoryInfo", memory_stats.free_and_total, _NO_ALLOCATOR)
_answer("resetAccumulatedStats", _nothing_to_do, _NO_ALLOCATOR)
_answer("emptyCache", release_freed_memory, _NO_ALLOCATOR)
_answer("emptyHostCache", _nothing_to_do, "It segfaults with no pinned allocator.", since="2.12")


def _divert(builtin: type, construct: Callable[..., object], default_device: str) -> None:
    """Have `builtin(device)` call `construct` for this device.

    The class stays the same object, because TorchScript and Dynamo compare it by identity.
    """

    def call(cls: type, *args: Any, **kwargs: Any) -> object:
        # With more positional arguments, or with an id, a stream is being rebuilt from its parts.
        if cls is builtin and len(args) <= 1 and "stream_id" not in kwargs:
            device = args[0] if args else kwargs.get("device")
            device = torch.device(default_device if device is None else device)
            if device.type == DEVICE.type:
                check_device(device)
                return construct(**{key: kwargs[key] for key in kwargs.keys() - {"device"}})
        return type.__call__(cls, *args, **kwargs)

    intercept_calls(builtin, call)


@registry.change("torch.Generator: its metaclass", "C++ cannot make a Python device's generator.")
def _divert_generators() -> None:
    _divert(torch.Generator, rng.Generator, "cpu")


@registry.change("torch.Stream: its metaclass", "C++'s stream cannot wait for the device's work.")
def _divert_streams() -> None:
    _divert(torch.Stream, streams.Stream, DEVICE_TYPE)


@registry.change("torch.Event: its metaclass", "C++ cannot record a Python device's events.")
def _divert_events() -> None:
    _divert(torch.Event, streams.Event, DEVICE_TYPE)
