"""Stands in for the CPU's random kernels where the native front runs them directly.

Those would draw other numbers than a program does. The front hands these the operands' memory.
"""

import functools
from typing import Any

import torch

from torch_weft.dispatch import rng
from torch_weft.dispatch.signatures import draws_for, tensors_in
from torch_weft.internals.torch_names import OpOverload, schema
from torch_weft.scheduling.session import session
from torch_weft.types import Kernel

_library = torch.library.Library("weft_draws", "DEF")


def stand_in_for(op: OpOverload, torch_kernel: Kernel) -> str:
    """The name of an operator with the same schema, whose CPU kernel draws from weft's stream."""
    declined = None if len(schema(op).returns) == 1 else [None] * len(schema(op).returns)
    return twin_of(op, functools.partial(_draw, torch_kernel, declined))


def twin_of(op: OpOverload, kernel: Kernel) -> str:
    """The name of a new operator with the same schema, and this for its CPU kernel."""
    name, text = str(op).replace(".", "_"), str(schema(op))
    _library.define(name + text[text.index("(") :])
    _library.impl(name, kernel, "CPU")
    return f"weft_draws::{name}"


def _draw(torch_kernel: Kernel, declined: object, *args: Any, **kwargs: Any) -> object:
    """What it declines goes the long way, which has the CPU's strides and errors."""
    generator = kwargs.get("generator")
    stream = rng.default_stream if generator is None else rng.stream_of(generator)
    if stream is None or not all(x.is_contiguous() for x in tensors_in(args, kwargs)):
        return declined
    with session.lock:
        try:
            results = torch_kernel(*args, **kwargs, stream=stream.advance(0))
        except (RuntimeError, TypeError, ValueError):
            return declined
        first = results[0] if type(results) is tuple else results
        stream.advance(draws_for(first.numel()))
    return results
