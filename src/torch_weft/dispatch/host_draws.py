"""The option `cpu_random`: every draw is made by the CPU's own kernel, from its own generator."""

import functools
import warnings
from collections.abc import Iterator

import torch

from torch_weft.dispatch.fallback import compute_on_cpu
from torch_weft.internals.ecosystem_names import aten_schemas, remove_kernels
from torch_weft.internals.torch_names import OpOverload, has_kernel, is_dispatched
from torch_weft.runtime.options import options
from torch_weft.scheduling.session import session

_libraries: list[torch.library.Library] = []


def follow_option() -> None:
    """These kernels lie over the device's own, which come back when they are removed."""
    if options.cpu_random and not _libraries:
        _libraries.append(aten := torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op in _random_operators():
                aten.impl(op, functools.partial(_draw, op), "PrivateUse1", allow_override=True)
    elif _libraries and not options.cpu_random:
        remove_kernels(_libraries.pop())


def _random_operators() -> Iterator[OpOverload]:
    """An implicit composite calls the others, and attention leaves its draws to dropout."""
    for schema in aten_schemas():
        packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"), None)
        op = getattr(packet, schema.overload_name or "default", None)
        if op is None or torch.Tag.nondeterministic_seeded not in op.tags or not is_dispatched(op):
            continue
        if not (has_kernel(op, "CompositeImplicitAutograd") or "attention" in schema.name):
            yield op


def _draw(op: OpOverload, *args: object, **kwargs: object) -> object:
    if session.is_capturing:  # a replay or a loop would keep these numbers as constants
        session.cut("the option `cpu_random` draws on the host")
    return compute_on_cpu(op, args, kwargs, _with_same_strides)


def _with_same_strides(tensor: torch.Tensor) -> torch.Tensor:
    """The CPU fills a tensor that has gaps in another way than a contiguous one."""
    copy = tensor.cpu()
    if tensor.layout != torch.strided or copy.stride() == tensor.stride() or 0 in tensor.stride():
        return copy
    return copy.new_empty_strided(tensor.shape, tensor.stride()).copy_(copy)
