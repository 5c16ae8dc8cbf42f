"""The kernel of every operator that has a rule: it adds one node to the tape."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import ref

import torch

from torch_weft.device import direct, rng
from torch_weft.device.inference import infer_outputs
from torch_weft.device.operands import (
    ForeignTensorError,
    on_device,
    package,
    refuse_partial_overlap,
)
from torch_weft.device.signatures import CALLS, Signatures, draws_of, tensors_in
from torch_weft.device.tensors import check_bounds, is_weft, locate, tensor_over
from torch_weft.graph.layout import Layout, layout_of
from torch_weft.graph.nodes import NEXT_OUTPUT, Call, Scalar
from torch_weft.graph.tape import Cell
from torch_weft.internals.torch_names import OpOverload, schema
from torch_weft.lowerings.table import Rule
from torch_weft.runtime.backend import uses_torch_kernels
from torch_weft.runtime.engine import engine
from torch_weft.runtime.events import user_site
from torch_weft.runtime.faults import is_out_of_memory
from torch_weft.runtime.interpreter import has_torch_kernel
from torch_weft.runtime.metrics import counters

_known_calls = CALLS.recent


def _read(tensor: Any, key: list[Any]) -> int:
    """The slot that holds `tensor`'s elements."""
    try:
        cell = tensor.untyped_storage().weft_cell
    except AttributeError:
        raise ForeignTensorError from None
    layout, offset = cell.layout, tensor.storage_offset()
    # Most tensors cover their storage, and comparing is cheaper than hashing.
    is_whole = tensor.stride() == layout.strides and tensor.shape == layout.shape and not offset
    if is_whole and tensor.dtype is layout.dtype:
        key.append(layout)
        slot = cell.slot
        return engine.tape.contents(cell) if slot is None else slot
    key.append(layout := layout_of(tensor))
    check_bounds(cell, layout, offset)
    return engine.tape.read(cell, layout, offset)


def _read_unless_first(tensor: Any, key: list[Any]) -> int:
    if any(type(part) is Layout for part in key):
        return _read(tensor, key)
    if not is_weft(tensor):
        raise ForeignTensorError
    key.append(layout := locate(tensor)[1])
    return engine.tape.blank(layout)


def recording_kernel(op: OpOverload, rule: Rule) -> Callable[..., Any]:
    signatures = Signatures(op, rule)
    scan, lock = signatures.scan, engine.lock
    read = _read_unless_first if rule.overwrites else _read
    is_simple = [str(result.type) for result in schema(op).returns] == ["Tensor"] and not (
        signatures.mutates or rule.can_fail or rule.is_random
    )

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with lock:
            if engine.countdown <= 0:
                engine.before_operator()
            try:
                if engine.is_direct:
                    return _run_now(signatures, read, args, kwargs)
                key, operands, scalars = scan(args, kwargs, read)
            except ForeignTensorError:
                moved_args, moved_kwargs = on_device(signatures, args, kwargs)
                return kernel(*moved_args, **moved_kwargs)
            call = _known_calls.get(key) or CALLS.find(key)
            if call is None:
                if engine.go_direct():
                    return _run_now(signatures, read, args, kwargs)
                call = _new_call(signatures, key, args, kwargs, scalars)
            engine.countdown -= 1
            counters.ops += 1
            if not is_simple:
                return _record(call, operands, scalars, args, kwargs)
            tape, layout = engine.tape, call.outputs[0]
            cell = Cell(layout, len(tape.nodes))  # type: ignore[arg-type]
            tape.nodes.append((call, tuple(operands), tuple(scalars)))
            tape.cells.append(ref(cell))
            return tensor_over(cell, layout)  # type: ignore[arg-type]

    return kernel


def _new_call(
    signatures: Signatures,
    key: tuple[Any, ...],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    scalars: list[Scalar],
) -> Call:
    outline = signatures.outline(args, kwargs)
    outputs = infer_outputs(outline, signatures.rule, scalars)
    return CALLS.add(key, dataclasses.replace(outline, outputs=outputs))


def _record(
    call: Call,
    operands: list[int],
    scalars: list[Scalar],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Any call: with several results, with arguments that it writes to, with checks or draws."""
    tape = engine.tape
    slot = len(tape.nodes)
    destinations = []
    if call.written:
        tensors = tensors_in(args, kwargs)
        destinations = [locate(tensors[index]) for index in call.written]
        refuse_partial_overlap(call, tensors)
    if call.can_fail:
        tape.sites[slot] = user_site()
    if call.is_random:
        tape.draws[slot] = rng.source(args, kwargs, draws_of(call))
        scalars.append(tape.draws[slot]())
    node = (call, tuple(operands), tuple(scalars))
    tape.nodes += [node, *[NEXT_OUTPUT] * (len(call.outputs) - 1)]

    fresh = len(call.outputs) - len(destinations)
    for value, destination in enumerate(destinations, slot + fresh):
        tape.write(*destination, value)
    results: list[torch.Tensor | None] = []
    for value, layout in enumerate(call.outputs[:fresh], slot):
        if layout is None:
            results.append(None)
        else:
            cell = Cell(layout)
            tape.assign(cell, layout, value)
            results.append(tensor_over(cell, layout))
    return package(call.op, results, args)


def _run_now(
    signatures: Signatures, read: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if uses_torch_kernels() and has_torch_kernel(signatures.op):
        try:
            return direct.run(signatures, args, kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(*error.args) from None
            raise
    key, operands, scalars = signatures.scan(args, kwargs, read)
    call = CALLS.find(key) or _new_call(signatures, key, args, kwargs, scalars)
    counters.ops += 1
    results = _record(call, operands, scalars, args, kwargs)
    engine.flush_directly()
    return results
