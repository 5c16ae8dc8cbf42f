"""Chooses the nodes for which a program calls ATen's kernel, by their kind and their size.

XLA keeps what it fuses well or multiplies as fast. `python -m benchmarks.survey` has the evidence.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch

from torch_weft.compiler.ir import Function, Node, ScalarInput, Value
from torch_weft.compiler.operators import BATCH_NORMS, CONVOLUTIONS
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules import schemas
from torch_weft.compiler.rules.dtypes import Array, Number, widen
from torch_weft.compiler.rules.table import aten
from torch_weft.graph.layout import Layout, layout_for, row_major_strides
from torch_weft.graph.nodes import Call
from torch_weft.internals.torch_names import OpOverload
from torch_weft.platforms.cpu.aten_calls import call_aten

# Elements of an operand or a result, from which ATen's gain outweighs waking its threads.
_FEW, _MANY = 1 << 14, 1 << 19
_NARROW = (torch.float16, torch.bfloat16)
_SMALL_KERNEL = 9  # taps
_INT4_PRODUCT = "_weight_int4pack_mm_for_cpu"
Test = Callable[[Call], bool]


def _elements(call: Call) -> int:
    return max(layout.numel for layout in (*call.inputs, *call.outputs) if layout)


def _from(least: int) -> Test:
    return lambda call: _elements(call) >= least


def _has_many_scores(call: Call) -> bool:
    query, key = call.inputs[len(call.outputs) - 2 :][:2]
    return query.shape[2] > 1 and math.prod(query.shape[:3]) * key.shape[2] >= _FEW


def _has_transposed_left_factor(call: Call) -> bool:
    """As a gradient has. XLA leaves that to Eigen, one matrix after another."""
    left = call.inputs[0]
    is_transposed = left.order[-1] == len(left.shape) - 2
    return is_transposed and left.dtype not in _NARROW and _elements(call) >= _FEW


def _scans_short_steps(call: Call) -> bool:
    """XLA's loop takes a slice at a time, which is fast only if that lies together in memory."""
    [layout] = call.inputs
    is_innermost = bool(layout.shape) and layout.strides[call.args[1]] == 1
    return is_innermost and layout.dtype.is_floating_point and _elements(call) >= _FEW


def _kinds(names: str, test: Test) -> dict[str, Test]:
    return {name + suffix: test for name in names.split() for suffix in ("", "_backward")}


TESTS = {
    **_kinds("_scaled_dot_product_flash_attention_for_cpu", _has_many_scores),
    **_kinds("bmm", _has_transposed_left_factor),
    **_kinds("cumsum cumprod", _scans_short_steps),
    **_kinds("sort topk kthvalue median nanmedian", _from(_FEW)),
    **_kinds("_fft_r2c _fft_c2r", _from(_FEW)),
    **_kinds("linalg_cholesky_ex linalg_solve_triangular linalg_qr _linalg_solve_ex", _from(_FEW)),
    **_kinds("native_layer_norm native_group_norm _softmax _softmax_backward_data", _from(_MANY)),
    **_kinds("native_batch_norm max_pool2d_with_indices max_pool3d_with_indices", _from(_MANY)),
    **_kinds("_adaptive_avg_pool2d upsample_bilinear2d grid_sampler_2d", _from(_MANY)),
    **_kinds("reflection_pad2d", _from(_MANY)),
    # It has vector instructions for bfloat16 alone, and unpacks the weight anew every few rows.
    _INT4_PRODUCT: lambda call: (
        call.inputs[0].dtype is torch.bfloat16 and call.inputs[0].shape[0] <= 16
    ),
}
_BETWEEN_CONVOLUTIONS = (
    *BATCH_NORMS,
    aten.constant_pad_nd.default,
    aten.max_pool2d_with_indices.default,
)


@tuning
def aten_kernels(function: Function) -> Function:
    rewriter, images = Rewriter(function), _images_between_convolutions(function)
    for node in rewriter:
        is_among_images = not images.isdisjoint((*node.operands, *node.results))
        if _can_be_called(node) and is_faster(node.call, is_among_images):
            has_channels_last = is_among_images and node.op in CONVOLUTIONS
            node = dataclasses.replace(node, kernel=functools.partial(_call, has_channels_last))
        rewriter.keep(node)
    return rewriter.finish()


def is_faster(call: Call, is_among_images: bool) -> bool:
    """Between convolutions XLA keeps the channels last, and fuses the rest of a layer."""
    if call.op in CONVOLUTIONS:
        return _elements(call) >= _FEW and _is_slow_convolution(call, is_among_images)
    is_fused = is_among_images and call.op in _BETWEEN_CONVOLUTIONS
    return not is_fused and TESTS[schemas.base_name(call.op)](call)


def _is_slow_convolution(call: Call, is_among_images: bool) -> bool:
    named = schemas.with_defaults(call.op, *call.bind(call.inputs, ()))
    outputs, inputs, *kernel = named["weight"].shape
    taps, groups = math.prod(kernel), named["groups"]
    if groups > 1:
        is_depthwise = (outputs, inputs) == (groups, 1)
        return not (is_depthwise and taps <= _SMALL_KERNEL and is_among_images)
    if taps == 1:
        return not is_among_images
    # XLA spreads an image out by the stride, and multiplies the zeros in between.
    is_backward, is_transposed = "output_mask" in named, named["transposed"]
    spreads = not is_transposed and named["output_mask"][0] if is_backward else is_transposed
    return len(kernel) != 2 or (spreads and max(named["stride"]) > 2)


def _can_be_called(node: Node) -> bool:
    call = node.call
    if not isinstance(call.op, OpOverload):
        return False
    if call.op not in CONVOLUTIONS and schemas.base_name(call.op) not in TESTS:
        return False
    named = schemas.with_defaults(call.op, call.args, call.kwargs)
    if call.can_fail and named.get("check_errors", True):  # only a rule can report a failure
        return False
    layouts = [*call.inputs, *filter(None, call.outputs)]
    cannot_widen = call.written or torch.dtype in map(type, named.values())
    if cannot_widen and any(layout.dtype in _NARROW for layout in layouts):
        return False
    is_constant = ScalarInput not in map(type, node.scalars)
    is_plain = schemas.is_functional(call.op) and all(layout.numel for layout in layouts)
    return is_constant and is_plain


def _call(
    has_channels_last: bool, call: Call, operands: Sequence[Array], scalars: Sequence[Number]
) -> Sequence[Array]:
    """In float32 at least: few processors have instructions for the narrow types."""
    if schemas.base_name(call.op) == _INT4_PRODUCT:
        return call_aten(call, operands, scalars)
    inputs, outputs = list(map(_wide, call.inputs)), [x and _wide(x) for x in call.outputs]
    if has_channels_last:
        images = 1 + CONVOLUTIONS.index(call.op)
        inputs[:images] = map(_channels_last, inputs[:images])
        outputs[0] = outputs[0] and _channels_last(outputs[0])
    call = dataclasses.replace(call, inputs=tuple(inputs), outputs=tuple(outputs))
    return call_aten(call, list(map(widen, operands)), scalars)


def _wide(layout: Layout) -> Layout:
    return layout_for(*layout.key[:2], torch.float32) if layout.dtype in _NARROW else layout


def _channels_last(layout: Layout) -> Layout:
    batch, channels, *sizes = layout.shape
    first, *middle, last = row_major_strides((batch, *sizes, channels))
    return layout_for(layout.shape, (first, last, *middle), layout.dtype)


def _images_between_convolutions(function: Function) -> set[Value | None]:
    """Those that come from one and lead to another, through the work that XLA fuses with them."""

    def passes_on(node: Node) -> bool:
        return node.is_elementwise or node.op in _BETWEEN_CONVOLUTIONS

    def images(values: Sequence[Value | None]) -> list[Value | None]:
        return [value for value in values if value and len(value.layout.shape) >= 3]

    after, before = set[Value | None](), set[Value | None]()
    for node in function.nodes:
        if node.op in CONVOLUTIONS or (passes_on(node) and not after.isdisjoint(node.operands)):
            after.update(images(node.results[:1]))
    for node in reversed(function.nodes):
        if node.op in CONVOLUTIONS:
            before.update(node.operands[: 1 + CONVOLUTIONS.index(node.op)])
        elif passes_on(node) and not before.isdisjoint(node.results):
            before.update(images(node.operands))
    return after & before
