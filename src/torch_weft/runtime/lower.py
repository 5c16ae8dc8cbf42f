"""Turns a graph into a JAX function: one loop over its nodes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from torch_weft.compiler.rules import memory
from torch_weft.compiler.rules.context import Check, Target, lowering_for
from torch_weft.compiler.rules.dtypes import cast, numpy_dtype
from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Graph, Scalar
from torch_weft.internals.jax_names import with_weak_type
from torch_weft.runtime.fusion import Plan
from torch_weft.runtime.lower_node import lower_node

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
        numbers = [traced_scalars.get((slot, i), value) for i, value in enumerate(scalars[slot])]
        name = f"{call.op} at {call.site}" if call.site else str(call.op)
        with lowering_for(target) as checks, jax.named_scope(name):
            lower_node(graph, plan, slot, values, numbers)
        assert call.can_fail or not checks, f"the rule for {call.op} must declare can_fail=True"
        found += [(slot, check) for check in checks]
    return found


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
