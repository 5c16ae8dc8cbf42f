"""TRANSITIONAL"""

from torch_weft.compiler import pipeline
from torch_weft.compiler.arguments import ScalarInputs
from torch_weft.compiler.emit import emit, status_of
from torch_weft.compiler.pipeline import jax_settings

__all__ = ["ScalarInputs", "jax_settings", "status_of"]


def evaluate(graph, values, scalars, _, target):  # type: ignore
    function = pipeline.optimized(graph, scalars, target)
    outputs, checks = emit(function, [values.get(s) for s in graph.input_slots()], {}, target)
    values.update(zip(graph.outputs, outputs, strict=True))
    return checks
