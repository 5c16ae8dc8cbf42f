"""Runs an operator at once, with PyTorch's kernel on the device's memory, and learns its call.

This is how work that is new starts as fast as eager PyTorch: nothing is inferred or recorded.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_weft.device import rng
from torch_weft.device.inference import infer_outputs, layouts_from
from torch_weft.device.operands import ForeignTensorError, package
from torch_weft.device.signatures import CALLS, Signatures, draws_of
from torch_weft.device.tensors import check_bounds, tensor_over
from torch_weft.graph.layout import Layout, layout_of
from torch_weft.graph.tape import Cell
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.runtime import launches
from torch_weft.runtime.backend import backend
from torch_weft.runtime.buffers import Buffer, allocate, view_of
from torch_weft.runtime.engine import engine
from torch_weft.runtime.interpreter import adopt, call_torch_kernel, fresh_results
from torch_weft.runtime.metrics import counters

Location = tuple[Cell, Layout, int]


def _locate(tensor: Any, key: list[Any]) -> Location:
    try:
        cell = tensor.untyped_storage().weft_cell
    except AttributeError:
        raise ForeignTensorError from None
    key.append(layout := layout_of(tensor))
    return cell, layout, tensor.storage_offset()


def run(signatures: Signatures, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    key, locations, scalars = signatures.scan(args, kwargs, _locate)
    known = CALLS.find(key)
    call = known or signatures.outline(args, kwargs)
    if call.is_random:
        if known is None:
            call = dataclasses.replace(call, outputs=infer_outputs(call, signatures.rule, scalars))
        scalars.append(rng.source(args, kwargs, draws_of(call))())
    launches.settle()
    with plain_kernels():
        for index in call.written:
            _prepare_for_writing(locations[index], locations, keep=not signatures.rule.overwrites)
        tensors = [_tensor_at(*location) for location in locations]
        returned = call_torch_kernel(call, tensors, scalars, backend().torch_device)
        if known is None:
            call = CALLS.add(key, dataclasses.replace(call, outputs=layouts_from(call, returned)))
            engine.go_direct()
        buffers = [
            layout and adopt(result, layout)  # type: ignore[arg-type]
            for result, layout in zip(fresh_results(call, returned), call.outputs, strict=False)
        ]
    counters.ops += 1
    engine.ran_directly(call)
    results = [b and tensor_over(Cell(b.layout, None, b), b.layout) for b in buffers]
    return package(call.op, results, args)


def _prepare_for_writing(location: Location, among: list[Location], keep: bool) -> None:
    cell, layout, _ = location
    buffer = cell.buffer
    if buffer is None or (buffer.array is None and buffer.fault is None):
        return
    is_whole = layout.is_dense and layout.nbytes == cell.layout.nbytes
    if not keep and is_whole and sum(other is cell for other, _, _ in among) == 1:
        cell.buffer = None
    else:
        cell.buffer = buffer.writable()


def _tensor_at(cell: Cell, layout: Layout, offset: int) -> torch.Tensor:
    if cell.buffer is None:
        cell.buffer = Buffer(cell.layout, tensor=allocate(cell.layout))
    storage = cell.buffer.as_tensor()
    if layout is cell.layout and not offset:
        return storage
    check_bounds(cell, layout, offset)
    return view_of(storage, layout, offset)
