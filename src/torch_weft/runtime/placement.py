"""Where a program runs. `ranks.py` and `sharding.py` have the placements on several devices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_weft.graph.nodes import Graph
from torch_weft.runtime.backend import backend

Function = Callable[..., Any]


def _unchanged(function: Function) -> Function:
    return function


class Placement(NamedTuple):
    devices: Sequence[Any]
    inputs: Sequence[Any]  # a sharding per input
    outputs: Any  # as `jax.jit` takes them
    adapt: Callable[[Function], Function] = _unchanged  # the graph's function -> the one to compile
    launcher: Callable[[Any], Function] = _unchanged  # the executable -> what takes buffers' arrays


def on_one_device(graph: Graph) -> Placement:
    device, sharding = backend().device, backend().sharding
    return Placement([device], [sharding] * len(graph.input_slots()), sharding)
