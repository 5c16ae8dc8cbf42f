"""What becomes of an `out=` tensor whose shape is not the result's, as each CPU kernel has it.

A resized view covers other elements of its base, so one must be resized only where the CPU's is.
"""

import functools
import warnings

import torch

from torch_weft.compiler.rules import schemas
from torch_weft.dispatch import inference
from torch_weft.dispatch.inference import Layouts, example_layouts, patterned_on
from torch_weft.dispatch.probing import Question
from torch_weft.graph.layout import Layout, layout_of
from torch_weft.internals.torch_names import OpOverload, with_own_warnings
from torch_weft.types import Args, Kwargs

aten = torch.ops.aten

# These fill a tensor of any shape that has the right number of elements, in row-major order.
_RANGES = frozenset({aten.arange, aten.range, aten.linspace, aten.logspace})
_RESIZE_SILENTLY = frozenset(
    {
        aten.addbmm,
        aten.bernoulli,
        aten.eye,
        aten.linspace,
        aten.log_sigmoid_forward,
        aten.logspace,
        aten.multinomial,
        aten.narrow_copy,
        aten.rand,
        aten.randperm,
        aten.range,
    }
)
_RESIZED = "An output with one or more elements was resized"
_RANGE_RESIZED = "The number of elements in the out tensor"


def layouts_of_outs(question: Question) -> Layouts:
    """As `example_layouts`, less the warnings that the CPU gives about the made-up tensors."""
    return _ask_quietly(question, inference.MAX_PROBE_ELEMENTS, torch.get_default_dtype())


@functools.lru_cache(maxsize=4096)  # every change of the filters makes all warnings show again
def _ask_quietly(question: Question, *_: object) -> Layouts:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"{_RESIZED}|{_RANGE_RESIZED}")
        return with_own_warnings(functools.partial(example_layouts, question))


def widened_to(out: torch.Tensor, op: OpOverload, args: Args) -> Args:
    """Given one deviation, `normal` broadcasts its means with `out`, and fills all of it."""
    if op is not aten.normal.Tensor_float_out:
        return args
    return (args[0].expand(torch.broadcast_shapes(args[0].shape, out.shape)), *args[1:])


def fit(
    out: torch.Tensor,
    result: torch.Tensor,
    example: Layout | None,
    op: OpOverload,
    args: Args,
    kwargs: Kwargs,
) -> torch.Tensor:
    """Give the two one shape, and return the result. `example` is the CPU's `out`, if known."""
    packet = op.overloadpacket
    if packet in _RANGES and out.numel() == result.numel():
        return result.view(out.shape)
    if packet is aten.kthvalue and out.ndim == result.ndim + 1:
        dim = schemas.with_defaults(op, args, kwargs)["dim"]
        if result.unsqueeze(dim).shape == out.shape:
            out.squeeze_(dim)
            return result
    if out.numel() and packet not in _RESIZE_SILENTLY:
        warnings.warn(_warning(op, list(out.shape), list(result.shape)), stacklevel=2)
    strides = patterned_on(example, layout_of(result)).strides
    out.resize_(result.shape).as_strided_(result.shape, strides)
    return result


def _warning(op: OpOverload, old: list[int], new: list[int]) -> str:
    """Each begins as the CPU's does, so that one filter serves both."""
    remedy = "Pass an `out` tensor of that shape, or an empty one."
    if op.overloadpacket is aten.arange:
        found = f"{_RANGE_RESIZED} of shape {old} is not the range's, so it was resized to {new}."
        return f"{found} {remedy}"
    return (
        f"{_RESIZED} since it had shape {old}, which does not match the required output shape "
        f"{new}. {remedy}"
    )
