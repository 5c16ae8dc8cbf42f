"""Runs a graph node by node: with PyTorch's kernels where it can, else with a program per node.

An interrupted run can start again, since the graph's inputs are whole. Only the closing updates,
such as an optimizer's, may overwrite those that are donated, which spares a copy of every weight.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_weft.compiler.rules.schemas import returns_self
from torch_weft.compiler.rules.table import rule_for
from torch_weft.graph.layout import Layout, row_major
from torch_weft.graph.nodes import Builtin, Call, Graph, Scalar
from torch_weft.graph.tape import Segment
from torch_weft.internals.torch_names import OpOverload, entry_point, has_kernel
from torch_weft.runtime import faults, launches
from torch_weft.runtime.backend import backend
from torch_weft.runtime.buffers import Buffer, allocate, view_of
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.options import options
from torch_weft.runtime.programs import programs
from torch_weft.runtime.ranks import members_of

_BORROWED = (Builtin.INPUT, Builtin.READ_VIEW)
_WORTH_OVERWRITING = 16 << 20  # bytes
_MAX_CLOSING_PASSES = 16  # over the donated bytes; Adam makes three
Results = list[Buffer | None]
Disturb = Callable[[Call, Buffer], Buffer]


def interpret(
    segment: Segment,
    with_torch: bool,
    disturb: Disturb | None = None,
    before_overwriting: Callable[[], object] | None = None,
) -> list[Buffer]:
    """`disturb` replaces each operand of each operator.

    With `before_overwriting`, inputs may be overwritten, and it is called once if they will be.
    """
    graph = segment.graph
    values = dict(zip(graph.input_slots(), segment.inputs, strict=True))
    order = graph.needed()
    closing = _first_closing_update(graph, order) if before_overwriting and with_torch else None
    for slot, dead, reusable in _schedule(graph, order, closing):
        if before_overwriting and slot == closing:
            before_overwriting()
        call, scalars, site = graph.calls[slot], segment.scalars[slot], segment.sites.get(slot)
        operands = [values[operand] for operand in graph.operands[slot]]
        if disturb and type(call.op) is not Builtin:
            operands = [disturb(call, operand) for operand in operands]
        use_torch = with_torch and has_torch_kernel(call.op)
        if use_torch and launches.in_flight:
            launches.settle()
        results: Results
        try:
            if inherited := [operand.fault for operand in operands if operand.fault]:
                results = _poisoned(call, inherited[0])
            elif use_torch:
                results = _run_with_torch(call, operands, scalars, reusable)
            else:
                results = _run_with_xla(call, operands, scalars, site)
        except Exception as error:
            results = _poisoned(call, faults.fault_from(error, call.op, site))
        values.update((s, result) for s, result in enumerate(results, slot) if result)
        for finished in dead:
            values.pop(finished, None)
        counters.interpreted_ops += type(call.op) is not Builtin
    return [values[slot] for slot in graph.outputs]


def _first_closing_update(graph: Graph, order: list[int]) -> int | None:
    """Where the elementwise work at the end begins, as far as it is too short to interrupt."""
    donated_bytes = sum(graph.calls[slot].nbytes for slot in graph.donated)
    if donated_bytes < _WORTH_OVERWRITING:
        return None
    first, budget = None, _MAX_CLOSING_PASSES * donated_bytes
    for slot in reversed(order):
        call = graph.calls[slot]
        budget -= call.nbytes
        is_brief = type(call.op) is Builtin or call.written or rule_for(call.op).is_pointwise
        if budget < 0 or not is_brief or members_of(call):
            break
        first = slot
    return first


def _schedule(
    graph: Graph, order: list[int], closing: int | None
) -> list[tuple[int, list[int], list[int]]]:
    """Per node: its slot, the values that die there, and the operands that it may overwrite."""
    donated = set(graph.donated)
    owner: dict[int, int] = {}  # a view shares the memory of its storage
    last_use: dict[int, int] = {}
    for slot in order:
        call, operands = graph.calls[slot], graph.operands[slot]
        if call.op is Builtin.READ_VIEW:
            owner[slot] = operands[0]
        for used in (*range(slot, slot + len(call.outputs)), *operands):
            last_use[used] = last_use[owner.get(used, used)] = slot
    for slot in graph.outputs:
        last_use.pop(slot, None)
    dying = collections.defaultdict(list)
    for value, slot in last_use.items():
        dying[slot].append(value)

    def reusable(slot: int) -> list[int]:
        operands = graph.operands[slot]
        memories = [owner.get(operand, operand) for operand in operands]
        spent = donated if closing is not None and slot >= closing else ()
        return [
            index
            for index, operand in enumerate(operands)
            if last_use.get(operand) == slot
            and (operand in spent or graph.calls[operand].op not in _BORROWED)
            and memories.count(operand) == 1
        ]

    def writes(call: Call) -> bool:
        return bool(call.written) or call.op is Builtin.WRITE_VIEW

    return [(s, dying[s], reusable(s) if writes(graph.calls[s]) else []) for s in order]


def _poisoned(call: Call, fault: faults.Fault) -> Results:
    return [Buffer(layout, fault=fault) if layout else None for layout in call.outputs]


@functools.cache
def has_torch_kernel(op: OpOverload | Builtin) -> bool:
    if isinstance(op, Builtin):
        return True
    rule = rule_for(op)
    if rule.can_fail and not backend().platform.kernels_raise:
        return False
    if rule.is_random:  # PyTorch's own kernel would draw other numbers
        return rule.torch_kernel is not None
    keys = (
        backend().torch_device.type.upper(),
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    return any(has_kernel(op, key) for key in keys)


def call_torch_kernel(
    call: Call, tensors: Sequence[torch.Tensor], scalars: Sequence[Scalar], device: torch.device
) -> Any:
    args, kwargs = call.bind(tensors, scalars)
    if "device" in kwargs:
        kwargs["device"] = device
    if call.is_random and (kernel := rule_for(call.op).torch_kernel):
        return kernel(*args, **kwargs, stream=scalars[-1])
    return entry_point(call.op)(*args, **kwargs)


def fresh_results(call: Call, returned: Any) -> Sequence[torch.Tensor | None]:
    """What an operator returned, less the arguments that it updated in place."""
    if returned is None or (call.written and returns_self(call.op)):
        return ()
    return returned if isinstance(returned, tuple | list) else (returned,)


def adopt(tensor: torch.Tensor, layout: Layout) -> Buffer:
    """A kernel's result as a buffer with the recorded layout."""
    if not layout.numel:
        tensor = allocate(layout)
    elif (
        (tensor.shape, tensor.stride(), tensor.dtype) != layout.key
        or tensor.storage_offset()
        or tensor.is_conj()
    ):
        tensor = allocate(layout).copy_(tensor)
    return Buffer(layout, None, tensor)


def _run_with_torch(
    call: Call, operands: list[Buffer], scalars: Sequence[Scalar], reusable: list[int]
) -> Results:
    tensors = [operand.as_tensor() for operand in operands]
    for index in (0,) if call.op is Builtin.WRITE_VIEW else call.written:
        if index not in reusable or operands[index].array is not None:
            tensors[index] = allocate(call.inputs[index]).copy_(tensors[index])
    if isinstance(call.op, Builtin):
        return [_run_builtin(call, tensors, scalars)]
    returned = call_torch_kernel(call, tensors, scalars, backend().torch_device)
    results: Any = [*fresh_results(call, returned), *(tensors[index] for index in call.written)]
    return [
        adopt(result, layout) if layout else None
        for result, layout in zip(results, call.outputs, strict=True)
    ]


def _run_builtin(call: Call, tensors: list[torch.Tensor], scalars: Sequence[Scalar]) -> Buffer:
    (layout,) = call.outputs
    assert layout is not None
    if call.op is Builtin.READ_VIEW:
        return Buffer(layout, tensor=view_of(tensors[0], layout, int(scalars[0])))
    if call.op is Builtin.WRITE_VIEW:
        view, new = view_of(tensors[0], call.inputs[1], int(scalars[0])), tensors[1]
        for dim in [dim for dim, stride in enumerate(view.stride()) if not stride]:
            view, new = view.narrow(dim, 0, 1), new.narrow(dim, 0, 1)
        view.copy_(new)
        return Buffer(layout, tensor=tensors[0])
    result = allocate(layout)
    if options.verify:  # as a program has the memory that nothing has written
        result.zero_()
    if call.op is Builtin.BITCAST:
        kept = row_major((min(layout.nbytes, call.inputs[0].nbytes),), torch.uint8)
        view_of(result, kept, 0).copy_(view_of(tensors[0], kept, 0))
    return Buffer(layout, tensor=result)


def _run_with_xla(
    call: Call, operands: list[Buffer], scalars: Sequence[Scalar], site: str | None
) -> Results:
    program = programs.program_of_node(call)
    slot = len(operands)
    layouts = [layout.packed for layout in call.outputs if layout]
    launches.make_room(program)
    sites = {slot: site} if site else {}
    outputs = iter(launches.launch(program, operands, [*[()] * slot, scalars], layouts, sites))
    return [next(outputs) if layout else None for layout in call.outputs]
