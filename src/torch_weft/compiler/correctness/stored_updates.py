"""Computes a slice's new contents before it is overwritten.

XLA's CPU backend fuses the update into the write. If a reshape hides that both are in one buffer,
the kernel reads what it has just written.
"""

import dataclasses

from torch_weft.compiler.passes import XlaFault, workaround
from torch_weft.compiler.primitives import Trace, barrier, like


@workaround(XlaFault("openxla/xla#49176", first=(0, 10), fixed=(0, 12, 2)))
def stored_updates(trace: Trace) -> Trace:
    computed = {result for step in trace.steps for result in step.results}
    steps = []
    for step in trace.steps:
        if step.name == "dynamic_update_slice" and step.operands[1] in computed:
            memory, update, *starts = step.operands
            steps.append(barrier(update, stored := like(update)))
            step = dataclasses.replace(step, operands=(memory, stored, *starts))
        steps.append(step)
    return trace.with_steps(steps)
