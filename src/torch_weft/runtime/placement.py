"""Chooses where a program runs: across ranks, over a mesh, or on the process's one device."""

from torch_weft.compiler.arguments import Placement
from torch_weft.graph.nodes import Graph
from torch_weft.runtime.backend import backend
from torch_weft.runtime.ranks import across_ranks
from torch_weft.runtime.sharding import Shardings, over_mesh


def place(graph: Graph, shardings: Shardings | None = None) -> Placement:
    """`shardings` has, per input, its sharding over a mesh or None."""
    return across_ranks(graph) or over_mesh(graph, shardings) or _on_one_device(graph)


def _on_one_device(graph: Graph) -> Placement:
    device, sharding = backend().device, backend().sharding
    return Placement([device], [sharding] * len(graph.input_slots()), sharding)
