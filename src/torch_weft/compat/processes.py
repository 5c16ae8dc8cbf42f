"""torch_xla's processes and ordinals: a process per device, joined in a "weft" process group."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from torch_weft import api, spmd
from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.patches import registry
from torch_weft.runtime.options import options
from torch_weft.types import Kwargs

ON_INSTALL = "torch_weft.compat.install()"


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def global_ordinal() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def local_ordinal() -> int:
    return int(os.environ.get("LOCAL_RANK", global_ordinal()))


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def is_master_ordinal(local: bool = True) -> bool:
    return (local_ordinal() if local else global_ordinal()) == 0


def join(always: bool = False) -> None:
    """Join the other processes, if that is still to do. With `always`, one alone is a group too."""
    if dist.is_initialized():
        return
    if world_size() > 1:
        dist.init_process_group(DEVICE_TYPE)
    elif always:
        dist.init_process_group(DEVICE_TYPE, store=dist.HashStore(), rank=0, world_size=1)


@registry.wrap(
    "torch.distributed.init_process_group",
    'The backend "xla" must give a "weft" group, or keep the one that `launch` made.',
    when=ON_INSTALL,
)
def _init_process_group(
    original: registry.Original, /, backend: object = None, *args: object, **kwargs: object
) -> None:
    if backend == "xla":
        join(always=True)
    else:
        original(backend, *args, **kwargs)


def launch(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, nprocs=1 if debug_single_process else None, start_method=start_method)


def spawn(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn(ordinal, *args)` in a process per device, or in this one if torchrun started it."""
    if nprocs is not None and nprocs < 1:
        raise ValueError(f"nprocs must be None or at least 1, not {nprocs}")
    if not join:
        raise NotImplementedError("spawn() always waits for its processes: leave out join=False")
    count = 1 if "RANK" in os.environ else nprocs or spmd.device_count()
    if count == 1:
        _run(fn, args)
        return
    settings = dataclasses.asdict(options) | {"virtual_devices": 1}
    with tempfile.TemporaryDirectory() as directory:
        # XLA's threads do not survive a fork, so `start_method` cannot be honoured.
        shared = (count, f"{directory}/store", settings, fn, args)
        torch.multiprocessing.spawn(_start_rank, shared, count, daemon=daemon)


def _start_rank(
    rank: int,
    count: int,
    store: str,
    settings: Kwargs,
    fn: Callable[..., object],
    args: Sequence[object],
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    api.configure(**settings)
    dist.init_process_group(DEVICE_TYPE, f"file://{store}", rank=rank, world_size=count)
    _run(fn, args)
    api.synchronize()


def _run(fn: Callable[..., object], args: Sequence[object]) -> None:
    join()
    fn(global_ordinal(), *args)
