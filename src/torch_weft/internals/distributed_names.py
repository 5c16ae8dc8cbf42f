"""The private names of PyTorch and JAX that many processes need."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import torch
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory

# A process group in Python must return a `Work` that C++ can chain DDP's callbacks to.
work_from_future = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]
COORDINATOR_SCRIPT = str(Path(__file__).with_name("coordinator_service.py"))
# jax 0.10 pairs collectives on the CPU by their order. jax 0.12 goes by the ids of the launch and
# the instruction, so only programs that are the same on every rank are sure to find each other.
GLOO_PAIRS_BY_ID = jax.__version_info__ >= (0, 11)  # 0.11 is untried, so it takes the safe way


def coordinator() -> Any:
    """The client of `jax.distributed`'s service, which has a key-value store and a roll call."""
    return distributed.global_state.client


def bind_cpu_collectives(address: str, interface: str | None) -> None:
    """JAX has no setting for where Gloo listens: it takes whatever the host's name resolves to."""

    def make_client() -> object:
        where = {"interface": interface} if interface else {"hostname": address}
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(coordinator(), **where))

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def local_launcher(
    executable: Any,
) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
    """Runs a program of many processes on this one's arrays.

    The public way wraps each input in a global array and unwraps each output, in Python.
    """
    execute = executable.runtime_executable().execute_sharded
    if GLOO_PAIRS_BY_ID:
        execute = functools.partial(execute, launch_id=1)
    return lambda arrays: [x for (x,) in execute(arrays).disassemble_into_single_device_arrays()]
