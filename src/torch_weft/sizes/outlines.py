"""Takes the sizes out of a call or a graph, and puts others in."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Builtin, Call, Graph
from torch_weft.graph.subgraph import Scalars
from torch_weft.graph.views import Window
from torch_weft.internals.torch_names import OpOverload, schema

VIEWS = (Builtin.READ_VIEW, Builtin.WRITE_VIEW)
_CACHED_CALLS = 1 << 13
# Is given each number that may be a size, and whether it is that of a dimension.
Visitor = Callable[[int, bool], Any]


class Outline(NamedTuple):
    """Those parts of a call that have sizes. Its operands' shapes are other calls' results'."""

    shapes: list[Any]  # of its outputs
    args: list[Any]
    kwargs: dict[str, Any]


def outline_of(call: Call, visit: Visitor) -> Outline:
    def dimensions(sizes: Sequence[int]) -> tuple[Any, ...]:
        return tuple([visit(size, True) for size in sizes])

    def numbers(value: object) -> object:
        if type(value) is list:
            return [numbers(item) for item in value]
        return visit(value, False) if type(value) is int else value

    shapes = [layout and dimensions(layout.shape) for layout in call.outputs]
    if call.op in VIEWS:
        [window] = call.args
        if window is None:
            view = call.inputs[1] if call.op is Builtin.WRITE_VIEW else call.outputs[0]
            return Outline(shapes, [None, numbers(list(view.strides))], {})  # type: ignore[union-attr]
        parts = dimensions(window.grid), dimensions(window.sizes), numbers(list(window.steps))
        return Outline(shapes, [Window(*parts, window.dims)], {})  # type: ignore[arg-type]
    sized = _sized_arguments(call.op, bool(call.inputs)) if isinstance(call.op, OpOverload) else ()
    args = [numbers(value) if i in sized else value for i, value in enumerate(call.args)]
    kwargs = {key: numbers(value) if key in sized else value for key, value in call.kwargs.items()}
    return Outline(shapes, args, kwargs)


@functools.cache
def _sized_arguments(op: OpOverload, has_operands: bool) -> set[int | str]:
    """By position and by name. The other integers, such as a dimension's number, are no sizes."""
    return {
        key
        for position, argument in enumerate(schema(op).arguments)
        if _is_symbolic(argument.real_type) or not has_operands
        for key in (position, argument.name)
    }


def _is_symbolic(kind: Any) -> bool:
    return kind.kind() == "SymIntType" or any(map(_is_symbolic, kind.containedTypes()))


def frozen(value: object) -> Hashable:
    """Equal only for the same value of the same type: not for 1 and 1.0, nor for 0.0 and -0.0."""
    if isinstance(value, dict):
        return frozen(list(value.items()))
    if isinstance(value, list | tuple) and not isinstance(value, Graph):
        return tuple(map(frozen, value))
    return repr(value) if isinstance(value, bool | float | complex) else value


def _kind(layout: Layout | None) -> Hashable:
    return layout and (layout.dtype, layout.order, layout.is_broadcast)


class _Dissected(NamedTuple):
    skeleton: Hashable
    numbers: np.ndarray
    are_dimensions: np.ndarray


class _Skeleton:
    """A key that is hashed once."""

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Skeleton) and self._parts == other._parts


@functools.lru_cache(_CACHED_CALLS)
def _dissected(call: Call) -> _Dissected:
    found: list[tuple[int, bool]] = []

    def erase(number: int, is_dimension: bool) -> int | None:
        if abs(number) >> 62:
            return number
        found.append((number, is_dimension))
        # Sizes of 0 and 1 mean something else to nearly every operator.
        return min(number, 2) if is_dimension else None

    outline = frozen(outline_of(call, erase))
    kinds = tuple(map(_kind, (*call.inputs, *call.outputs)))
    skeleton = _Skeleton((call.op, outline, kinds, call.scalar_types, call.written, call.site))
    numbers, are_dimensions = np.array(found, np.int64).reshape(-1, 2).T
    return _Dissected(skeleton, numbers, are_dimensions.astype(bool))


def skeleton_of(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in sizes."""
    return _Skeleton((tuple([_dissected(call).skeleton for call in graph.calls]), *graph[1:]))


def numbers_of(call: Call) -> np.ndarray:
    return _dissected(call).numbers


def are_dimensions(call: Call) -> np.ndarray:
    return _dissected(call).are_dimensions


def with_sizes(call: Call, sizes: Sequence[Any]) -> Outline:
    """`sizes` stand for the call's numbers."""
    waiting = iter(sizes)
    return outline_of(call, lambda number, _: number if abs(number) >> 62 else next(waiting))


def starts_of(graph: Graph, scalars: Scalars, views: Sequence[int]) -> list[list[int]]:
    """Where each of these views begins, along each axis of its window."""
    return [_starts(graph.calls[slot], scalars[slot][0]) for slot in views]


@functools.lru_cache(_CACHED_CALLS)
def _starts(call: Call, offset: int) -> list[int]:
    return call.args[0].starts(offset) if call.args[0] else []
