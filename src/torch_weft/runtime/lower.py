"""Turns a graph into a JAX function: one loop over its nodes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_weft.graph.layout import Layout, row_major
from torch_weft.graph.nodes import Builtin, Call, Graph, Scalar
from torch_weft.internals.jax_names import with_weak_type
from torch_weft.lowerings import memory
from torch_weft.lowerings.context import Check, Target, lowering_for
from torch_weft.lowerings.dtypes import cast, numpy_dtype, opaque
from torch_weft.lowerings.ops.losses import cross_entropy_backward
from torch_weft.lowerings.ops.matmul import product, transposed_product
from torch_weft.lowerings.table import rule_for
from torch_weft.runtime.fusion import Plan, is_elementwise

Position = tuple[int, int]  # of a scalar: its node's slot, and its index there
_PACKED_DTYPES = {float: np.float64, int: np.int64}


class CheckSite(NamedTuple):
    """A check in a program. Its row of the status array is (failed, *details)."""

    slot: int
    kind: type[Exception]
    message: str


class ScalarInputs(NamedTuple):
    """The scalars that are inputs of a program, packed into one array per type."""

    floats: tuple[Position, ...]
    ints: tuple[Position, ...]

    @classmethod
    def at(cls, graph: Graph, positions: set[Position]) -> "ScalarInputs":
        ordered = sorted(positions)
        floats = {(s, i) for s, i in ordered if graph.calls[s].scalar_types[i] is float}
        return cls(tuple(sorted(floats)), tuple(p for p in ordered if p not in floats))

    def pack(self, scalars: Sequence[Sequence[Scalar]]) -> list[np.ndarray]:
        return [
            np.array([scalars[slot][index] for slot, index in positions], dtype)
            for positions, dtype in zip(self, _PACKED_DTYPES.values(), strict=True)
            if positions
        ]


@contextlib.contextmanager
def jax_settings() -> Iterator[None]:
    """What the rules assume, whatever the user's own JAX code has configured."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def physical_type(layout: Layout, sharding: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(layout.physical_shape, numpy_dtype(layout.dtype), sharding=sharding)


def as_function(
    graph: Graph,
    scalars: Sequence[Sequence[Scalar]],
    scalar_inputs: ScalarInputs,
    target: Target,
    check_sites: list[CheckSite],
) -> Callable[..., tuple[jax.Array, ...]]:
    """(*inputs, *packed scalars) -> (*outputs, status). Tracing it fills `check_sites`."""

    def weft_program(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        slots = graph.input_slots()
        values = {
            slot: memory.to_logical(array, graph.layout(slot))
            for slot, array in zip(slots, arrays, strict=False)
        }
        numbers: dict[Position, Any] = {}
        for positions, packed in zip(
            filter(None, scalar_inputs), arrays[len(slots) :], strict=True
        ):
            numbers.update((p, with_weak_type(packed[i], True)) for i, p in enumerate(positions))
        checks = evaluate(graph, values, scalars, numbers, target)
        check_sites[:] = [CheckSite(slot, check.kind, check.message) for slot, check in checks]
        outputs = [memory.to_physical(values[slot], graph.layout(slot)) for slot in graph.outputs]
        return (*outputs, status_of([check for _, check in checks]))

    return weft_program


def evaluate(
    graph: Graph,
    values: dict[int, jax.Array],
    scalars: Sequence[Sequence[Scalar]],
    traced_scalars: Mapping[Position, Any],
    target: Target,
) -> list[tuple[int, Check]]:
    """Add every needed node's value to `values`, which starts with the inputs."""
    found = []
    order = graph.needed()
    plan = Plan.of(graph, order, target.platform)
    for slot in order:
        call = graph.calls[slot]
        operands = [values[operand] for operand in graph.operands[slot]]
        if is_elementwise(call):
            pairs = zip(graph.operands[slot], operands, strict=True)
            operands = [opaque(x) if operand in plan.opaque else x for operand, x in pairs]
        numbers = [traced_scalars.get((slot, i), value) for i, value in enumerate(scalars[slot])]
        name = f"{call.op} at {call.site}" if call.site else str(call.op)
        with lowering_for(target) as checks, jax.named_scope(name):
            if terms := plan.sums_of_products.get(slot):
                results = _one_product([graph.operands[term] for term in terms], values)
            elif slot in plan.transposed_products:
                results = [transposed_product(*operands)]
            elif slot in plan.cross_entropy_gradients:
                results = _cross_entropy_gradient(graph, slot, values)
            elif slot in plan.channels_last and is_elementwise(call):
                results = _with_channels_last(call, operands, numbers)
            else:
                results = _lower_node(call, operands, numbers)
        assert call.can_fail or not checks, f"the rule for {call.op} must declare can_fail=True"
        found += [(slot, check) for check in checks]
        for index, (result, layout) in enumerate(zip(results, call.outputs, strict=True)):
            if layout is not None:
                values[slot + index] = _conform(result, layout, call)
        if slot in plan.stored and slot in values:
            values[slot] = _stored(values[slot], slot in plan.channels_last)
        if (weight := plan.last_reads.get(slot)) is not None:
            values[slot], values[weight] = lax.optimization_barrier((values[slot], values[weight]))
    return found


def _stored(value: jax.Array, has_channels_last: bool) -> jax.Array:
    if not has_channels_last:
        return lax.optimization_barrier(value)
    return jnp.moveaxis(lax.optimization_barrier(jnp.moveaxis(value, 1, -1)), -1, 1)


def _with_channels_last(call: Call, operands: list[jax.Array], scalars: list[Any]) -> list[Any]:
    output: Any = call.outputs[0]
    batch, channels, *rest = output.shape
    moved = [
        jnp.moveaxis(lax.broadcast_to_rank(x, len(output.shape)), 1, -1) if x.ndim else x
        for x in operands
    ]
    call = dataclasses.replace(call, outputs=(row_major((batch, *rest, channels), output.dtype),))
    return [jnp.moveaxis(_lower_node(call, moved, scalars)[0], -1, 1)]


def _cross_entropy_gradient(graph: Graph, slot: int, values: dict[int, jax.Array]) -> list[Any]:
    of_loss, log_softmax = graph.operands[slot]
    args, _ = graph.calls[of_loss].bind(map(values.get, graph.operands[of_loss]), ())
    return [cross_entropy_backward(values[log_softmax], *args)]


def _one_product(factors: list[tuple[int, ...]], values: dict[int, jax.Array]) -> Sequence[Any]:
    left = jnp.concatenate([values[slot].T for slot, _ in factors]).T
    return [product(left, jnp.concatenate([values[slot] for _, slot in factors]))]


def _lower_node(call: Call, operands: list[jax.Array], scalars: list[Any]) -> Sequence[Any]:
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


def status_of(checks: list[Check]) -> jax.Array:
    """A row per check: whether it failed, then the details for its message."""
    width = max((len(check.details) for check in checks), default=0)
    rows = [
        jnp.stack(
            [cast(x, np.int64) for x in (c.failed, *c.details, *[0] * (width - len(c.details)))]
        )
        for c in checks
    ]
    return jnp.stack(rows) if rows else jnp.zeros((), np.int8)
