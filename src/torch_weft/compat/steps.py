"""torch_xla's devices, steps, loaders, saving and random state."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

import torch

from torch_weft import api
from torch_weft.capture.export_format import Destination, replacing
from torch_weft.compat import collectives, processes, sharding
from torch_weft.dispatch import rng
from torch_weft.dispatch.tensors import DEVICE
from torch_weft.distributed.functional import Groups
from torch_weft.internals.torch_names import pytree
from torch_weft.runtime.backend import backend
from torch_weft.types import Kwargs

_closures = threading.local()


def device(index: int | None = None) -> torch.device:
    if index not in (None, 0):
        raise IndexError(f"a process has one device, so there is none with index {index}")
    return DEVICE


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return device(n)


def device_type(device: object = None) -> str:
    return backend().platform.name.upper()


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    api.sync(wait)
    for closure, args in vars(_closures).pop("waiting", ()):
        closure(*args)


def add_step_closure(
    closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False
) -> None:
    """Call `closure(*args)` at the end of the step, in this thread."""
    vars(_closures).setdefault("waiting", []).append((closure, args))


def wait_device_ops(devices: Sequence[object] = ()) -> None:
    api.synchronize()


@contextlib.contextmanager
def step() -> Iterator[None]:
    sync()
    try:
        yield
    finally:
        sync()


def compile(
    f: Callable[..., object] | None = None, *diagnostics: object, **named_diagnostics: object
) -> Any:
    """A step around `f` or a block. As in torch_xla, the Python in it runs on every call."""
    return step() if f is None else step()(f)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Kwargs | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> object:
    collectives.reduce_gradients(optimizer, groups)
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        sync()
    return loss


def save(
    data: object, file_or_path: Destination, master_only: bool = True, global_master: bool = False
) -> None:
    """`torch.save` of tensors that are moved to the CPU first."""
    if not master_only or processes.is_master_ordinal(local=not global_master):
        with replacing(file_or_path) as output:
            torch.save(api.to_host(data), output)


def master_print(
    *args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if processes.is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def get_rng_state(device: object = None) -> int:
    """One integer: the seed in its low 64 bits, and the count of numbers drawn above them."""
    return rng.default_generator.initial_seed() | rng.default_generator.get_offset() << 64


def set_rng_state(seed: int, device: object = None) -> None:
    offset, seed = divmod(int(seed), 1 << 64)
    rng.default_generator.manual_seed(seed).set_offset(max(offset, 0))


def autocast(
    device: object,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    cache_enabled: bool = True,
) -> torch.autocast:
    return torch.autocast(DEVICE.type, dtype or torch.bfloat16, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, use_zero_grad: bool = False, **kwargs: Any) -> None:
        super().__init__(DEVICE.type, *args, **kwargs)


class MpDeviceLoader:
    """Moves each batch to the device, and ends a step after every `batches_per_execution`."""

    def __init__(
        self,
        loader: Iterable[object],
        device: torch.device | str,
        batches_per_execution: int = 1,
        input_sharding: sharding.BatchSharding = None,
        **prefetch_settings: object,
    ) -> None:
        self._loader: Any = loader
        self._device, self._period, self._sharding = device, batches_per_execution, input_sharding

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for count, batch in enumerate(self._loader):
            if count % self._period == 0:
                sync()
            moved = pytree.tree_map_only(torch.Tensor, lambda x: x.to(self._device), batch)
            yield sharding.shard_batch(moved, self._sharding)
        sync()


class ParallelLoader:
    def __init__(
        self, loader: Iterable[object], devices: Sequence[object], **settings: Any
    ) -> None:
        self._loader, self._settings = loader, settings

    def per_device_loader(self, device: torch.device | str) -> MpDeviceLoader:
        return MpDeviceLoader(self._loader, device, **self._settings)
