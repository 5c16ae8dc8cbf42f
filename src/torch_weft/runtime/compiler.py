"""TRANSITIONAL"""

from torch_weft.compiler import pipeline
from torch_weft.runtime.backend import current_target as current_target
from torch_weft.runtime.inspection import Inspector
from torch_weft.runtime.placement import place
from torch_weft.runtime.program import Program

__all__ = ["Program", "current_target"]


def compiler_options():  # type: ignore
    return dict(current_target().xla_options)


def lower_graph(graph, scalars, _a, _b, shardings):  # type: ignore
    return pipeline.lower(graph, scalars, current_target(), place(graph, shardings), Inspector())[0]


def compile_graph(graph, _a, _b):  # type: ignore
    from torch_weft.runtime.programs import programs

    return (programs.program_of_node(graph.calls[1]),)
