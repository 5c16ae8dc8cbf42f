"""What a program finds in `torch.cuda` under `--cuda`."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from torch_weft.device import module
from torch_weft.dispatch.tensors import DEVICE, is_weft
from torch_weft.patches.aliases import translated

# Programs compare it with 8 to learn whether bfloat16 works.
_CAPABILITY = (8, 0)
_TAKE_ONLY_A_DEVICE = """
    device get_device_name max_memory_allocated max_memory_reserved mem_get_info memory_allocated
    memory_reserved memory_stats reset_accumulated_memory_stats reset_peak_memory_stats set_device
    synchronize
"""
_OLDER_NAMES = {
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
    "StreamContext": "stream",
}
_WITHOUT_MEANING = {
    "CUDAGraph graph graph_pool_handle make_graphed_callables": (
        "weft has no CUDA graphs. Give the step to torch.compile, which replays it as one program"
    ),
    "set_per_process_memory_fraction": "set XLA_CLIENT_MEM_FRACTION instead",
    """CUDAPluggableAllocator ExternalStream MemPool caching_allocator_alloc
    change_current_allocator clock_rate cudart current_blas_handle memory_snapshot memory_usage
    power_draw temperature use_mem_pool utilization""": "it needs CUDA itself",
}


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int


def _properties(device: object = None) -> DeviceProperties:
    name, _, memory = module.get_device_properties()
    return DeviceProperties(name, memory, *_CAPABILITY, torch.get_num_threads())


def _memory_summary(device: object = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {count}" for name, count in module.memory_stats().items())


def _device_count() -> int:
    """Under torchrun, programs expect one for each process of the host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _on_any_index(function: Callable[[Any], object]) -> Callable[..., object]:
    return functools.wraps(function)(lambda device=None: function(translated(device)))


def _refusal(name: str, advice: str) -> type:
    """A class, so that annotations, `isinstance` and subclasses work until it is used."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"torch.cuda.{name} does not work under `weft --cuda`: {advice}")

    return type(name, (), {"__new__": refuse})


class TensorType(type):
    """As `torch.cuda.FloatTensor`."""

    on_cpu: Any
    is_cuda = True

    def __call__(cls, *args: object, **kwargs: object) -> torch.Tensor:
        kwargs.pop("device", None)
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(DEVICE, cls.on_cpu.dtype)
        return cls.on_cpu(*args, **kwargs).to(DEVICE)

    def __instancecheck__(cls, value: object) -> bool:
        is_ours = isinstance(value, torch.Tensor) and is_weft(value)
        return is_ours and value.dtype == cls.on_cpu.dtype  # type: ignore[attr-defined]


TENSOR_TYPES = {
    name: TensorType(name, (), {"on_cpu": kind, "dtype": kind.dtype, "__module__": "torch.cuda"})
    for name, kind in vars(torch).items()
    if type(kind) is type(torch.FloatTensor)
}


def members() -> dict[str, object]:
    # `torch.cuda.amp` needs no stand-in, since it passes "cuda" on to what translates it.
    found = {name: getattr(module, name) for name in module.__all__ if name != "amp"}
    found |= {name: _on_any_index(found[name]) for name in _TAKE_ONLY_A_DEVICE.split()}
    found |= {old: found[new] for old, new in _OLDER_NAMES.items()}
    for names, advice in _WITHOUT_MEANING.items():
        found |= {name: _refusal(name, advice) for name in names.split()}
    return {
        **found,
        **TENSOR_TYPES,
        "device_count": _device_count,
        "device_of": contextlib.nullcontext,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_device_properties": _properties,
        "ipc_collect": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "memory_summary": _memory_summary,
    }


# Marks for NVIDIA's profiler, which do nothing while that is not attached.
NVTX = {
    **dict.fromkeys(("mark", "range_push", "range_pop", "range_start", "range_end"), lambda *_: 0),
    "range": contextlib.contextmanager(lambda *args, **kwargs: (yield)),
}
