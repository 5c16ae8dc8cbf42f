"""Converts constant doubles now, for a device that has none.

Beside 64-bit integers, JAX writes each Python float as a double that the program then converts.
"""

import dataclasses

import numpy as np

from torch_weft.compiler.passes import correctness
from torch_weft.compiler.primitives import Step, Trace
from torch_weft.compiler.rules.dtypes import is_float


@correctness
def converted_constants(trace: Trace) -> Trace:
    def is_wanted(step: Step) -> bool:
        if step.name != "convert_element_type" or step.operands[0] not in trace.constants:
            return False
        return step.operands[0].dtype == np.float64 and is_float(step.results[0].dtype)

    with np.errstate(over="ignore"):
        converted = {
            step.results[0]: np.asarray(trace.constants[step.operands[0]], step.results[0].dtype)
            for step in filter(is_wanted, trace.steps)
        }
    if not converted:
        return trace
    steps = tuple(step for step in trace.steps if not is_wanted(step))
    return dataclasses.replace(trace, constants={**trace.constants, **converted}, steps=steps)
