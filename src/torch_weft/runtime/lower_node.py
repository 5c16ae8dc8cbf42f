"""Lowers one node of a graph: by its rule, or in the way that the graph's plan has chosen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from torch_weft.compiler.rules import memory
from torch_weft.compiler.rules.dtypes import cast, numpy_dtype, opaque
from torch_weft.compiler.rules.ops.losses import cross_entropy_backward
from torch_weft.compiler.rules.ops.matmul import product, transposed_product
from torch_weft.compiler.rules.table import rule_for
from torch_weft.graph.layout import Layout, row_major
from torch_weft.graph.nodes import Builtin, Call, Graph
from torch_weft.runtime.fusion import Plan, is_elementwise

Values = dict[int, jax.Array]


def lower_node(graph: Graph, plan: Plan, slot: int, values: Values, scalars: list[Any]) -> None:
    """Add the node's results to `values`."""
    call = graph.calls[slot]
    results = _results(graph, plan, slot, values, scalars)
    for output, (result, layout) in enumerate(zip(results, call.outputs, strict=True), slot):
        if layout is not None:
            values[output] = _conform(result, layout, call)
    has_channels_last = slot in plan.channels_last
    if slot in plan.opaque_when_made:
        values[slot] = _apply(opaque, values[slot], has_channels_last)
    if slot in plan.stored and slot in values:
        values[slot] = _apply(lax.optimization_barrier, values[slot], has_channels_last)
    if (weight := plan.last_reads.get(slot)) is not None:
        values[slot], values[weight] = lax.optimization_barrier((values[slot], values[weight]))


def _results(
    graph: Graph, plan: Plan, slot: int, values: Values, scalars: list[Any]
) -> Sequence[Any]:
    call = graph.calls[slot]
    operands = [values[operand] for operand in graph.operands[slot]]
    if terms := plan.sums_of_products.get(slot):
        return _one_product([graph.operands[term] for term in terms], values)
    if slot in plan.transposed_products:
        return [transposed_product(*operands)]
    if slot in plan.cross_entropy_gradients:
        return _cross_entropy_gradient(graph, slot, values)
    if is_elementwise(call):
        for index, operand in enumerate(graph.operands[slot]):
            if operand in plan.opaque_when_read:
                operands[index] = _apply(opaque, operands[index], operand in plan.channels_last)
        if slot in plan.channels_last:
            return _with_channels_last(call, operands, scalars)
    return _by_rule(call, operands, scalars)


def _apply(function: Any, value: jax.Array, has_channels_last: bool) -> jax.Array:
    """In the value's own order, so that the transposes on both sides of it cancel."""
    if not has_channels_last:
        return function(value)
    return jnp.moveaxis(function(jnp.moveaxis(value, 1, -1)), -1, 1)


def _with_channels_last(call: Call, operands: list[jax.Array], scalars: list[Any]) -> list[Any]:
    output: Any = call.outputs[0]
    batch, channels, *rest = output.shape
    moved = [
        jnp.moveaxis(lax.broadcast_to_rank(x, len(output.shape)), 1, -1) if x.ndim else x
        for x in operands
    ]
    call = dataclasses.replace(call, outputs=(row_major((batch, *rest, channels), output.dtype),))
    return [jnp.moveaxis(_by_rule(call, moved, scalars)[0], -1, 1)]


def _cross_entropy_gradient(graph: Graph, slot: int, values: Values) -> list[Any]:
    of_loss, log_softmax = graph.operands[slot]
    args, _ = graph.calls[of_loss].bind(map(values.get, graph.operands[of_loss]), ())
    return [cross_entropy_backward(values[log_softmax], *args)]


def _one_product(factors: list[tuple[int, ...]], values: Values) -> Sequence[Any]:
    left = jnp.concatenate([values[slot].T for slot, _ in factors]).T
    return [product(left, jnp.concatenate([values[slot] for _, slot in factors]))]


def _by_rule(call: Call, operands: list[jax.Array], scalars: list[Any]) -> Sequence[Any]:
    output: Any = call.outputs[0] if call.outputs else None
    match call.op:
        case Builtin.BLANK:
            return [jnp.zeros(output.shape, numpy_dtype(output.dtype))]
        case Builtin.READ_VIEW:
            return [memory.read_view(operands[0], call.inputs[0], output, call.args[0], scalars[0])]
        case Builtin.WRITE_VIEW:
            (storage, new), view = operands, call.inputs[1]
            return [memory.write_view(storage, output, new, view, call.args[0], scalars[0])]
        case Builtin.BITCAST:
            return [memory.bitcast(operands[0], call.inputs[0], output)]
    args, kwargs = call.bind(operands, scalars)
    types = [
        layout and jax.ShapeDtypeStruct(layout.shape, numpy_dtype(layout.dtype))
        for layout in call.outputs
    ]
    stream = scalars[-1] if call.is_random else None
    return rule_for(call.op).apply(call.op, args, kwargs, types, stream)


def _conform(result: Any, layout: Layout, call: Call) -> jax.Array:
    """Give a rule's result the dtype that was recorded, and hold it to the shape."""
    dtype = numpy_dtype(layout.dtype)
    if not layout.numel:
        return jnp.zeros(layout.shape, dtype)
    if jnp.shape(result) != layout.shape:
        raise RuntimeError(f"the rule for {call.op} gave shape {jnp.shape(result)}, not {layout}")
    return cast(result, dtype)
