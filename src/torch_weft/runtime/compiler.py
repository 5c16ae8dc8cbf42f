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

from torch_weft.compiler.rules.context import Target
from torch_weft.graph.nodes import Graph, Scalar
from torch_weft.graph.printer import format_graph
from torch_weft.internals.cache_names import clear_traces
from torch_weft.runtime import disk_cache, events
from torch_weft.runtime.allocator import release_freed_memory
from torch_weft.runtime.backend import backend
from torch_weft.runtime.lower import (
    CheckSite,
    ScalarInputs,
    as_function,
    jax_settings,
    physical_type,
)
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.placement import Placement, on_one_device
from torch_weft.runtime.ranks import across_ranks
from torch_weft.runtime.sharding import PartitionedExecutable, over_mesh

_SLOW_COMPILE_SECONDS = 3.0
_LARGE_GRAPH_NODES = 100
_MAX_TRACED_NODES = 256
# By default XLA skips the rounding between bfloat16 operators; PyTorch rounds at every step.
_COMMON_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
_PLATFORM_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # YNNPACK's reductions and products beat XLA's own; its convolutions are far slower.
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        ),
        "xla_cpu_enable_fast_min_max": False,  # the fast ones drop NaN
        # This pass would remove optimization barriers before fusion has seen them.
        "xla_disable_hlo_passes": "cse_barrier_expander",
    },
}
_traced_nodes = 0


@dataclass(frozen=True)
class Program:
    graph: Graph
    scalar_inputs: ScalarInputs
    executable: Any
    checks: list[CheckSite]

    @functools.cached_property
    def donated_inputs(self) -> list[int]:
        return _donated_inputs(self.graph)

    @functools.cached_property
    def launch_bytes(self) -> int:
        """What a launch allocates: scratch memory, and the results that replace no input."""
        usage = self.executable.memory_analysis()
        if usage is None:
            return 0
        return usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes


def _donated_inputs(graph: Graph) -> list[int]:
    donated = set(graph.donated)
    return [index for index, slot in enumerate(graph.input_slots()) if slot in donated]


def current_target() -> Target:
    running = backend()
    if running.platform == "cpu":
        return Target("cpu", torch.get_default_dtype(), placement=running.placement)
    return Target(
        running.platform,
        torch.get_default_dtype(),
        fast_matmul=torch.backends.cuda.matmul.fp32_precision == "tf32",
        fast_convolution=torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        placement=running.placement,
    )


def compiler_options() -> dict[str, Any]:
    running = backend()
    chosen = _COMMON_OPTIONS | _PLATFORM_OPTIONS.get(running.platform, {})
    if running.platform == "cuda" and running.rank is not None:
        # Otherwise each rank tunes a share of the kernels, and waits for the others to compile.
        chosen["xla_gpu_shard_autotuning"] = False
    return chosen


def _place(graph: Graph, shardings: Sequence[Any] | None = None) -> Placement:
    return across_ranks(graph) or over_mesh(graph, shardings) or on_one_device(graph)


def lower_graph(
    graph: Graph,
    scalars: Sequence[Sequence[Scalar]],
    scalar_inputs: ScalarInputs,
    checks: list[CheckSite],
    shardings: Sequence[Any] | None = None,
) -> jax.stages.Lowered:
    """`shardings` has, per input, its sharding over a mesh or None."""
    placement = _place(graph, shardings)
    layouts = [graph.layout(slot) for slot in graph.input_slots()]
    with jax_settings():
        function = jax.jit(
            placement.adapt(as_function(graph, scalars, scalar_inputs, current_target(), checks)),
            donate_argnums=_donated_inputs(graph),
            out_shardings=placement.outputs,
            keep_unused=True,  # an input that is only overwritten must still be donated
        )
        inputs = map(physical_type, layouts, placement.inputs)
        return function.lower(*inputs, *scalar_inputs.pack(scalars))


def compile_graph(
    graph: Graph, scalars: Sequence[Sequence[Scalar]], scalar_inputs: ScalarInputs
) -> tuple[Program, bool]:
    """The program, and whether it had to be compiled."""
    checks: list[CheckSite] = []
    build = functools.partial(_build, graph, scalars, scalar_inputs, checks)
    if not backend().mesh:
        executable, was_compiled = build(None)
        return Program(graph, scalar_inputs, executable, checks), was_compiled

    def build_variant(shardings: Sequence[Any], is_first: bool) -> Any:
        executable, was_compiled = build(shardings)
        if was_compiled and not is_first:
            events.note("compile", "the same graph runs on inputs that are sharded differently")
        return executable

    partitioned = PartitionedExecutable(len(graph.input_slots()), build_variant)
    return Program(graph, scalar_inputs, partitioned, checks), True


def _build(
    graph: Graph,
    scalars: Sequence[Sequence[Scalar]],
    scalar_inputs: ScalarInputs,
    checks: list[CheckSite],
    shardings: Sequence[Any] | None,
) -> tuple[Any, bool]:
    placement = _place(graph, shardings)
    constants: list[list[Any]] = [list(node_scalars) for node_scalars in scalars]
    for slot, index in (*scalar_inputs.floats, *scalar_inputs.ints):
        constants[slot][index] = graph.calls[slot].scalar_types[index]
    facts = (current_target(), compiler_options(), placement.devices, shardings)
    description = f"{format_graph(graph, constants)}\n{facts}"
    if stored := disk_cache.load(description, placement.devices):
        counters.disk_hits += 1
        executable, checks[:] = stored
        return placement.launcher(executable), False

    start = time.perf_counter()
    is_large = len(graph.calls) > _LARGE_GRAPH_NODES
    if is_large:
        release_freed_memory()
    with _announced_if_slow(len(graph.calls)), jax_settings():
        lowered = lower_graph(graph, scalars, scalar_inputs, checks, shardings)
        executable = lowered.compile(compiler_options())
    _bound_traces(len(graph.calls))
    if is_large:
        release_freed_memory()
    counters.compiles += 1
    counters.compile_seconds += time.perf_counter() - start
    disk_cache.store(description, executable, checks)
    return placement.launcher(executable), True


def _bound_traces(new_nodes: int) -> None:
    """JAX keeps the trace of each of its own functions, for every shape, without limit."""
    global _traced_nodes
    _traced_nodes += new_nodes
    if _traced_nodes > _MAX_TRACED_NODES:
        clear_traces()
        _traced_nodes = 0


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
