"""Joins this process to the others through `jax.distributed`, and leaves at exit."""

import atexit
import contextlib
import gc
import importlib.util
import math
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from torch_weft.internals.distributed_names import (
    COORDINATOR_SCRIPT,
    bind_cpu_collectives,
    coordinator,
    jax_backends,
)
from torch_weft.internals.lazy_jax import jax
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.patches import registry
from torch_weft.platforms import PLATFORMS
from torch_weft.runtime import backend, launches
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.options import options
from torch_weft.scheduling.scheduler import scheduler
from torch_weft.scheduling.session import session

_HEARTBEAT_SECONDS = (10, 100)  # a busy host must not be taken for a dead one
_ON_JOINING = 'init_process_group("weft")'
_ANY_PORT = 1  # a route depends on the host alone
_timeout = timedelta(minutes=30)


def size() -> int:
    return backend.backend().device.client.devices()[-1].process_index + 1


@registry.each_time(
    "os.environ: `XLA_FLAGS`",
    "Until the call returns it has the group's timeout, which XLA reads from nowhere else.",
    when=_ON_JOINING,
)
@contextlib.contextmanager
def joining(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Iterator[None]:
    """Join, unless that has happened. The first collective must be compiled inside the block."""
    global _timeout
    _timeout = timeout
    # XLA reads this limit from the environment, once, when it first compiles.
    flags = os.environ.get("XLA_FLAGS")
    limit = f"--xla_cpu_collective_timeout_seconds={math.ceil(timeout.total_seconds())}"
    os.environ["XLA_FLAGS"] = f"{limit} {flags or ''}"
    try:
        with session.lock:
            if not jax.distributed.is_initialized():
                _release_device()
                _connect(store, rank, world_size)
            if (backend.backend().rank, size()) != (rank, world_size):
                raise RuntimeError(
                    f"this process is rank {backend.backend().rank} of {size()} for as long as it "
                    f"lives, and cannot become rank {rank} of {world_size}"
                )
        yield
    finally:
        del os.environ["XLA_FLAGS"]
        if flags is not None:
            os.environ["XLA_FLAGS"] = flags


@registry.each_time(
    "jax: its backends",
    "They are started anew, because a client that runs cannot join other processes.",
    when=_ON_JOINING,
)
def _release_device() -> None:
    """A PJRT client cannot join once it runs. So its values move to PyTorch, and it starts anew."""
    if running := backend.started():
        if running.mesh:
            raise RuntimeError("a process that shards over a mesh cannot join a process group")
        session.synchronize()
        scheduler.stop()
        with plain_kernels(), jax.enable_x64(True):
            for buffer in gc.get_objects():
                if issubclass(type(buffer), Buffer) and buffer.array is not None:
                    buffer.tensor, buffer.array = buffer.as_tensor().clone(), None
        backend.stop()
    jax_backends.clear_backends()


@registry.each_time(
    "jax.config: `jax_enable_preemption_service`, `jax_enable_recoverability`",
    "JAX would take torchrun's SIGTERM for preemption, and abort the process when a peer dies.",
    when=_ON_JOINING,
)
def _connect(store: dist.Store, rank: int, world_size: int) -> None:
    key = f"coordinator/{attempt()}"
    if rank == 0:
        store.set(key, _free_address(_master_host(store)))
    address = store.get(key).decode()
    seconds = math.ceil(_timeout.total_seconds())
    heartbeat = sorted((seconds, *_HEARTBEAT_SECONDS))[1]
    # JAX would take SIGTERM, with which torchrun stops its workers, for a notice of preemption.
    jax.config.update("jax_enable_preemption_service", False)
    # Gloo raises when a peer is gone. NCCL waits forever, so there JAX must end the survivors.
    jax.config.update("jax_enable_recoverability", on_cpu := _will_run_on_cpu())
    listening_address = address
    if rank == 0 and on_cpu:
        _start_coordinator(address, world_size, heartbeat, seconds)
        listening_address = _free_address(_master_host(store))  # for JAX's own, which nobody calls
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=world_size,
        process_id=rank,
        local_device_ids=[_own_device(rank)],
        cluster_detection_method="deactivate",
        initialization_timeout=seconds,
        heartbeat_timeout_seconds=heartbeat,
        shutdown_timeout_seconds=seconds,
        coordinator_bind_address=listening_address,
    )
    bind_cpu_collectives(_address_facing(address), os.environ.get("GLOO_SOCKET_IFNAME"))


def attempt() -> str:
    """A store outlives torchrun's restarts, so its keys must tell them apart."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def own_address(store: dist.Store) -> str:
    """Where the other ranks can reach this one."""
    return _address_facing(f"{_master_host(store)}:{_ANY_PORT}")


def _own_device(rank: int) -> int:
    """A launcher may show each rank only its own GPU, which is then the first."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = int(os.environ.get("LOCAL_RANK", rank))
    return index % len(visible.split(",")) if visible else index


def _start_coordinator(address: str, world_size: int, *seconds: int) -> None:
    """JAX aborts every process whose coordinator goes away, so that must not die with rank 0."""
    command = [sys.executable, "-P", COORDINATOR_SCRIPT, address, *map(str, (world_size, *seconds))]
    quiet = subprocess.DEVNULL  # or whoever reads this rank's output would wait for it too
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    atexit.register(_stop_coordinator, process, world_size)


def _will_run_on_cpu() -> bool:
    if options.platform != "auto":
        return PLATFORMS[options.platform].is_host
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def _master_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return os.environ.get("MASTER_ADDR") or getattr(store, "host", "127.0.0.1")


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    family, *_, address = min(socket.getaddrinfo(host, port), key=lambda found: found[0])
    return family, address


def _free_address(host: str) -> str:
    family, address = _resolve(host, 0)
    with socket.socket(family) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            raise dist.DistNetworkError(
                f"rank 0 cannot listen on {host}: MASTER_ADDR must be an address of its host"
            ) from error
        ip, port = listener.getsockname()[:2]
    return f"[{ip}]:{port}" if family == socket.AF_INET6 else f"{ip}:{port}"


def _address_facing(coordinator_address: str) -> str:
    """This host's address on the route to the coordinator. No packet is sent."""
    host, _, port = coordinator_address.rpartition(":")
    family, address = _resolve(host.strip("[]"), int(port))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def meet(ranks: tuple[int, ...]) -> None:
    """Wait until all of `ranks` have called this, which each does once."""
    coordinator().key_value_set(f"weft/{ranks}/{backend.backend().rank}", "here")
    for rank in ranks:
        try:
            milliseconds = math.ceil(1000 * _timeout.total_seconds())
            coordinator().blocking_key_value_get(f"weft/{ranks}/{rank}", milliseconds)
        except jax.errors.JaxRuntimeError as error:
            raise dist.DistBackendError(
                f"rank {rank} did not join the group of ranks {list(ranks)} within {_timeout}"
            ) from error


def _stop_coordinator(process: subprocess.Popen[bytes], world_size: int) -> None:
    """Once the others have left. If this rank has crashed, the coordinator ends by itself."""
    has_crashed = hasattr(sys, "last_value")  # the others may be waiting for this rank
    if not has_crashed and not backend.in_bad_fork() and coordinator() is not None:
        launches.settle()
        coordinator().get_live_nodes(list(range(world_size)))  # waits for all who are alive
        jax.distributed.shutdown()
        process.kill()
        process.wait()
