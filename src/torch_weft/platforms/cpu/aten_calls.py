"""Writes a call of ATen's CPU kernel into a program. `native/aten_calls.h` reads and makes it."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_weft.compiler.rules import schemas
from torch_weft.compiler.rules.dtypes import Array, ArrayType, Number, numpy_dtype
from torch_weft.compiler.rules.memory import to_logical, to_physical
from torch_weft.graph.layout import Layout, layout_for
from torch_weft.graph.nodes import Call
from torch_weft.internals.lazy_jax import jax, lax
from torch_weft.internals.torch_names import OpOverload, dtype_code, has_kernel, schema

HANDLER = "weft_aten"
_IN_PLACE = -1  # as a result's position: it is an operand that the kernel updates


class _Tag(enum.IntEnum):
    NONE, BOOL, INT, FLOAT, OPERAND, RESULT, TEXT, BOOLS, INTS, FLOATS = range(10)


class _Operand(NamedTuple):
    number: int


def call_aten(call: Call, operands: Sequence[Array], scalars: Sequence[Number]) -> list[Any]:
    """The kernel sees each operand with its dimensions in the order that the call has them."""
    inputs = [_without_gaps(layout) for layout in call.inputs]
    results = {place: layout.packed for place, layout in enumerate(call.outputs) if layout}
    fresh = len(call.outputs) - len(call.written)
    op = _writing_form(call.op) if len(results) == len(call.outputs) else call.op
    words: list[int] = []
    for place, layout in results.items():
        words += place if place < fresh else _IN_PLACE, *_layout_words(layout)
    markers = map(_Operand, range(len(operands)))
    arguments = schemas.with_defaults(call.op, *call.bind(markers, scalars))
    outs = schemas.out_names(op)
    for declared in schema(op).arguments:
        if declared.name in outs:
            words += _Tag.RESULT, outs.index(declared.name)
        else:
            words += _argument_words(arguments[declared.name], str(declared.type), inputs)
    types = [ArrayType(x.physical_shape, numpy_dtype(x.dtype)) for x in results.values()]
    updated = dict(
        zip(call.written, range(len(types) - len(call.written), len(types)), strict=True)
    )
    found = jax.ffi.ffi_call(HANDLER, types, input_output_aliases=updated)(
        *map(_stored_once, operands, inputs),
        name=schema(op).name,
        overload=schema(op).overload_name,
        words=np.array(words, np.int64),
    )
    logical = dict(zip(results, map(to_logical, found, results.values()), strict=True))
    return [logical.get(place) for place in range(len(call.outputs))]


@functools.cache
def _writing_form(op: OpOverload) -> OpOverload:
    """An `out=` form with a kernel of its own writes to XLA's buffer, which saves a copy."""
    return next((form for form in schemas.out_forms(op) if has_kernel(form, "CPU")), op)


def _distinct(layout: Layout) -> Layout:
    """Of its elements, where some dimensions only repeat them."""
    sizes = [n if stride else min(n, 1) for n, stride in zip(*layout.key[:2], strict=True)]
    return layout_for(sizes, layout.strides, layout.dtype).packed


def _without_gaps(layout: Layout) -> Layout:
    if layout.is_dense:
        return layout
    pairs = zip(layout.strides, _distinct(layout).strides, strict=True)
    return layout_for(layout.shape, [old and new for old, new in pairs], layout.dtype)


def _stored_once(operand: Array, layout: Layout) -> Array:
    distinct = _distinct(layout)
    return to_physical(lax.slice(operand, [0] * operand.ndim, distinct.shape), distinct)


def _counted(items: Sequence[int]) -> list[int]:
    return [len(items), *items]


def _layout_words(layout: Layout) -> list[int]:
    return [dtype_code(layout.dtype), *_counted(layout.shape), *_counted(layout.strides)]


def _bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def _argument_words(value: Any, declared: str, inputs: Sequence[Layout]) -> Iterator[int]:
    match value:
        case None:
            yield _Tag.NONE
        case _Operand(number):
            yield from (_Tag.OPERAND, number, *_layout_words(inputs[number]))
        case str():
            yield from (_Tag.TEXT, *_counted(value.encode()))
        case list() | tuple() if "float" in declared:
            yield from (_Tag.FLOATS, *_counted([*map(_bits, value)]))
        case list() | tuple():
            yield from (_Tag.BOOLS if "bool" in declared else _Tag.INTS, *_counted(value))
        case bool():
            yield from (_Tag.BOOL, value)
        case torch.dtype():
            yield from (_Tag.INT, dtype_code(value))
        case int() if "float" not in declared:
            yield from (_Tag.INT, value)
        case _:
            yield from (_Tag.FLOAT, _bits(value))
