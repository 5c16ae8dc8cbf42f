"""Finds the layouts of an operator's results, and its errors, without running it on real data.

Meta kernels accept much that the CPU refuses, and differ from it in strides and dtypes. So a small
call is put to the CPU kernel itself, on made-up data. A large one goes to the meta kernel, and a
shrunken copy of it to the CPU kernel for the errors that only concern dtypes.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_weft.graph.layout import Layout, layout_of, row_major
from torch_weft.graph.nodes import Call, Scalar
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.lowerings.dtypes import numpy_dtype
from torch_weft.lowerings.table import Rule
from torch_weft.runtime.interpreter import fresh_results

MAX_PROBE_ELEMENTS = 1 << 16
_CPU, _META = torch.device("cpu"), torch.device("meta")
_ABOUT_DTYPES = re.compile(
    r"dtype|scalar type|not implemented for|result type|\btensors? type", re.I
)


def infer_outputs(call: Call, rule: Rule, scalars: Sequence[Scalar]) -> tuple[Layout | None, ...]:
    def run(function: Any, tensors: list[torch.Tensor], device: torch.device) -> Any:
        args, kwargs = call.bind(tensors, scalars)
        return function(*args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))

    with plain_kernels():
        may_probe = rule.probe and bool(call.inputs)
        if may_probe and is_small(call.inputs):
            returned = probe(
                call.inputs, lambda tensors: run(call.op, tensors, _CPU), rule.is_random
            )
            if returned is not NotImplemented:
                return layouts_from(call, returned)
        tensors = [_stand_in(layout, None) for layout in call.inputs]
        returned = run(rule.infer or call.op, tensors, _META)
        if may_probe:
            _check_dtypes(call, lambda tensors: run(call.op, tensors, _CPU), rule.is_random)
        if not rule.overwrites or len(call.inputs) > 1:
            refuse_broadcast_destinations(call)
        return layouts_from(call, returned)


def layouts_from(call: Call, returned: Any) -> tuple[Layout | None, ...]:
    fresh = [None if t is None else layout_of(t).packed for t in fresh_results(call, returned)]
    for layout in filter(None, fresh):
        numpy_dtype(layout.dtype)  # refuses what XLA cannot hold
    return (*fresh, *(call.inputs[index].packed for index in call.written))


def is_small(layouts: Sequence[Layout]) -> bool:
    return sum(max(layout.numel, layout.span) for layout in layouts) <= MAX_PROBE_ELEMENTS


def probe(
    layouts: Sequence[Layout], run: Callable[[list[torch.Tensor]], Any], is_random: bool = False
) -> Any:
    """What the CPU kernel returns or raises. NotImplemented if that says nothing about the call."""
    state = torch.get_rng_state() if is_random else None
    errors = []
    try:
        # Zeros are safe as indices and ones as divisors: only an error that both give is real.
        for integer in (0, 1):
            try:
                return run([_stand_in(layout, integer) for layout in layouts])
            except torch.linalg.LinAlgError:
                return NotImplemented
            except Exception as error:
                if "with arguments from the 'CPU' backend" in str(error):
                    return NotImplemented
                errors.append(error)
    finally:
        if state is not None:
            torch.set_rng_state(state)
    raise errors[0]


def _stand_in(layout: Layout, integer: int | None) -> torch.Tensor:
    """A CPU tensor of ones (or of `integer`, if its dtype is one), or a meta tensor for None."""
    if integer is None:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_META)
    value = 1 if layout.dtype.is_floating_point or layout.dtype.is_complex else integer
    memory = torch.full((layout.span,), value, dtype=layout.dtype, device=_CPU)
    return memory.as_strided(layout.shape, layout.strides)


def _check_dtypes(call: Call, run: Callable[[list[torch.Tensor]], Any], is_random: bool) -> None:
    shrunken = [
        row_major([min(n, 2) for n in layout.shape], layout.dtype) for layout in call.inputs
    ]
    if any(type(arg) is list and any(type(n) is int and n > 64 for n in arg) for arg in call.args):
        return  # a size among the arguments no longer fits the tensors
    try:
        with warnings.catch_warnings(action="ignore"):
            probe(shrunken, run, is_random)
    except Exception as error:
        if isinstance(error, NotImplementedError) or _ABOUT_DTYPES.search(str(error)):
            raise


def refuse_broadcast_destinations(call: Call) -> None:
    if any(call.inputs[index].is_broadcast and call.inputs[index].numel for index in call.written):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
