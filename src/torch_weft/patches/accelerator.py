"""Makes `torch.accelerator`, `torch.Generator`, `torch.Stream` and `torch.Event` work here.

Their C++ asks the device for an allocator, generators and events, which a Python device cannot
supply. A process has one accelerator, so `torch.accelerator` always means this device.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_weft.compiler.rules.dtypes import numpy_dtype
from torch_weft.device import memory_stats, module, streams
from torch_weft.dispatch import rng
from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE
from torch_weft.dispatch.transfers import check_device
from torch_weft.internals.ecosystem_names import accelerator_functions, set_metaclass
from torch_weft.runtime.allocator import release_freed_memory


def _nothing_to_do(*_: Any) -> None:
    """No memory is pinned, and no accumulated figures are kept."""


def _capability(index: int) -> dict[str, Any]:
    def is_supported(dtype: torch.dtype) -> bool:
        try:
            numpy_dtype(dtype)
        except TypeError:
            return False
        return True

    dtypes = (value for value in vars(torch).values() if type(value) is torch.dtype)
    return {"supported_dtypes": set(filter(is_supported, dtypes))}


_REPLACEMENTS = {
    "synchronizeDevice": module.synchronize,
    "setDeviceIndex": module.set_device,
    "getDeviceCapability": _capability,
    "getStream": streams.current_stream,
    "isAllocatorInitialized": module.is_available,
    "getDeviceStats": memory_stats.nested_stats,
    "resetPeakStats": memory_stats.reset_peaks,
    "getMemoryInfo": memory_stats.free_and_total,
    "resetAccumulatedStats": _nothing_to_do,
    "emptyCache": release_freed_memory,
    "emptyHostCache": _nothing_to_do,  # the original segfaults
}


def _divert(builtin: type, construct: Callable[..., Any], default_device: str) -> None:
    """Have `builtin(device)` call `construct` for this device.

    The class stays the same object, because TorchScript and Dynamo compare it by identity.
    """

    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        # With more positional arguments, or with an id, a stream is being rebuilt from its parts.
        if cls is builtin and len(args) <= 1 and "stream_id" not in kwargs:
            device = args[0] if args else kwargs.get("device")
            device = torch.device(default_device if device is None else device)
            if device.type == DEVICE.type:
                check_device(device)
                return construct(**{key: kwargs[key] for key in kwargs.keys() - {"device"}})
        return type.__call__(cls, *args, **kwargs)

    # A class from C with no `__module__` of its own would show its metaclass's, to pickle too.
    members = {"__call__": call, "__module__": builtin.__module__}
    set_metaclass(builtin, type(f"{builtin.__name__}Meta", (type(builtin),), members))


def install() -> None:
    for name, function in _REPLACEMENTS.items():
        setattr(accelerator_functions, f"_accelerator_{name}", function)
    _divert(torch.Generator, rng.Generator, "cpu")
    _divert(torch.Stream, streams.Stream, DEVICE_TYPE)
    _divert(torch.Event, streams.Event, DEVICE_TYPE)
