"""Compiles a graph with XLA, or finds it on disk."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch

from torch_weft.graph.nodes import Graph, Scalar
from torch_weft.graph.printer import format_graph
from torch_weft.lowerings.context import Target
from torch_weft.runtime import disk_cache
from torch_weft.runtime.backend import backend
from torch_weft.runtime.lower import (
    CheckSite,
    ScalarInputs,
    as_function,
    jax_settings,
    physical_type,
)
from torch_weft.runtime.metrics import counters

_SLOW_COMPILE_SECONDS = 3.0
# By default XLA skips the rounding between bfloat16 operators; PyTorch rounds at every step.
_COMMON_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
_PLATFORM_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # YNNPACK's reductions beat XLA's own, but its convolutions are 2 to 5 times slower.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
        "xla_cpu_enable_fast_min_max": False,  # the fast ones drop NaN
    },
}


@dataclass(frozen=True)
class Program:
    graph: Graph
    scalar_inputs: ScalarInputs
    executable: Any
    checks: list[CheckSite]

    @functools.cached_property
    def donated_inputs(self) -> list[int]:
        return _donated_inputs(self.graph)


def _donated_inputs(graph: Graph) -> list[int]:
    donated = set(graph.donated)
    return [index for index, slot in enumerate(graph.input_slots()) if slot in donated]


def current_target() -> Target:
    platform = backend().platform
    if platform == "cpu":
        return Target(platform, torch.get_default_dtype())
    return Target(
        platform,
        torch.get_default_dtype(),
        fast_matmul=torch.backends.cuda.matmul.fp32_precision == "tf32",
        fast_convolution=torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    )


def compiler_options() -> dict[str, Any]:
    return _COMMON_OPTIONS | _PLATFORM_OPTIONS.get(backend().platform, {})


def lower_graph(
    graph: Graph,
    scalars: Sequence[Sequence[Scalar]],
    scalar_inputs: ScalarInputs,
    checks: list[CheckSite],
) -> jax.stages.Lowered:
    slots = graph.input_slots()
    sharding = jax.sharding.SingleDeviceSharding(backend().device)
    with jax_settings():
        function = jax.jit(
            as_function(graph, scalars, scalar_inputs, current_target(), checks),
            donate_argnums=_donated_inputs(graph),
            out_shardings=sharding,
            keep_unused=True,  # an input that is only overwritten must still be donated
        )
        inputs = [physical_type(graph.layout(slot), sharding) for slot in slots]
        return function.lower(*inputs, *scalar_inputs.pack(scalars))


def compile_graph(
    graph: Graph, scalars: Sequence[Sequence[Scalar]], scalar_inputs: ScalarInputs
) -> tuple[Program, bool]:
    """The program, and whether it had to be compiled."""
    constants: list[list[Any]] = [list(node_scalars) for node_scalars in scalars]
    for slot, index in (*scalar_inputs.floats, *scalar_inputs.ints):
        constants[slot][index] = graph.calls[slot].scalar_types[index]
    description = f"{format_graph(graph, constants)}\n{current_target()}\n{compiler_options()}"
    if stored := disk_cache.load(description):
        counters.disk_hits += 1
        return Program(graph, scalar_inputs, *stored), False

    start = time.perf_counter()
    checks: list[CheckSite] = []
    with _announced_if_slow(len(graph.calls)), jax_settings():
        executable = lower_graph(graph, scalars, scalar_inputs, checks).compile(compiler_options())
    counters.compiles += 1
    counters.compile_seconds += time.perf_counter() - start
    disk_cache.store(description, executable, checks)
    return Program(graph, scalar_inputs, executable, checks), True


@contextlib.contextmanager
def _announced_if_slow(node_count: int) -> Iterator[None]:
    message = f"weft: compiling a graph of {node_count} nodes; later runs reuse the program"
    timer = threading.Timer(_SLOW_COMPILE_SECONDS, print, [message], {"file": sys.stderr})
    if sys.stderr is not None and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
