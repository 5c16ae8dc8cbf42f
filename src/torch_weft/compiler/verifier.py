"""What must hold after every pass. `check_graphs=True` verifies it."""

from collections.abc import Iterator

from torch_weft.compiler.ir import Function, Value
from torch_weft.compiler.primitives import Trace
from torch_weft.compiler.printer import format_function, format_trace
from torch_weft.graph.checker import MalformedGraphError
from torch_weft.graph.layout import Layout


def verify(before: Function | Trace, after: Function | Trace, culprit: str) -> None:
    """`after` is well formed, and takes, returns and checks what `before` does."""
    if isinstance(before, Function) and isinstance(after, Function):
        problem, text = next(_function_problems(before, after), None), format_function(after)
    else:
        assert isinstance(before, Trace) and isinstance(after, Trace)
        problem, text = next(_trace_problems(before, after), None), format_trace(after)
    if problem:
        raise MalformedGraphError(f"after {culprit}, {problem} in:\n{text}")


def _type(layout: Layout | None) -> object:
    return layout and (layout.shape, layout.dtype)


def _types(values: tuple[Value | None, ...]) -> list[object]:
    return [_type(value.layout if value else None) for value in values]


def _function_problems(before: Function, after: Function) -> Iterator[str]:
    if (after.inputs, after.donated) != (before.inputs, before.donated):
        yield "the inputs have changed"
    defined = set(after.inputs)
    for node in after.nodes:
        if not defined.issuperset(node.operands):
            yield f"{node.op} reads a value before it is defined"
        if _types(node.operands) != list(map(_type, node.call.inputs)):
            yield f"{node.op} does not have operands of {list(node.call.inputs)}"
        if _types(node.results) != list(map(_type, node.call.outputs)):
            yield f"{node.op} does not have results of {list(node.call.outputs)}"
        if len(node.scalars) != len(node.call.scalar_types):
            yield f"{node.op} has the wrong number of scalars"
        if not defined.isdisjoint(node.results):
            yield f"{node.op} defines a value again"
        defined.update(filter(None, node.results))
    if not defined.issuperset(after.outputs):
        yield "an output is not defined"
    if _types(after.outputs) != _types(before.outputs):
        yield "the types of the outputs have changed"
    checks = [[node.slot for node in f.nodes if node.call.can_fail] for f in (before, after)]
    if checks[0] != checks[1]:
        yield "the checks have changed"


def _trace_problems(before: Trace, after: Trace) -> Iterator[str]:
    if after.inputs != before.inputs:
        yield "the inputs have changed"
    defined = {*after.inputs, *after.constants}
    for step in after.steps:
        if not defined.issuperset(step.operands):
            yield f"{step.name} reads a value before it is defined"
        if not defined.isdisjoint(step.results):
            yield f"{step.name} defines a value again"
        defined.update(step.results)
    if not defined.issuperset(after.outputs):
        yield "an output is not defined"
    types = [[(v.shape, v.dtype) for v in trace.outputs] for trace in (before, after)]
    if types[0] != types[1]:
        yield "the types of the outputs have changed"
