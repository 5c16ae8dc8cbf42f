"""Keeps channels last in the elementwise work, padding and pooling between convolutions.

That is the order of the fast kernels. Their rules move the channels there and back, and XLA drops
two transposes that meet, so no image is transposed between them.
"""

import dataclasses

from torch_weft.compiler.ir import Function, Intrinsic, Node, Value
from torch_weft.compiler.operators import BATCH_NORMS, CONVOLUTIONS
from torch_weft.compiler.passes import tuning
from torch_weft.compiler.rewriter import Rewriter
from torch_weft.compiler.rules.ops.pooling import max_pool_channels_last
from torch_weft.compiler.rules.table import aten
from torch_weft.graph.layout import Layout, row_major
from torch_weft.internals.lazy_jax import jnp, lax

_WITH_CHANNELS_LAST = (*CONVOLUTIONS, *BATCH_NORMS)
_TO_LAST = Intrinsic(
    "channels_to_last", lambda x, rank: jnp.moveaxis(lax.broadcast_to_rank(x, rank), 1, -1)
)
_TO_FIRST = Intrinsic("channels_to_first", lambda x: jnp.moveaxis(x, -1, 1))
_MAX_POOL = Intrinsic("max_pool_channels_last", max_pool_channels_last)


@tuning
def channels_last(function: Function) -> Function:
    rewriter = Rewriter(function)
    images: set[Value] = set()
    moved: dict[tuple[Value, int], Value] = {}

    def to_last(value: Value, rank: int) -> Value:
        if value.layout.shape and (value, rank) not in moved:
            layouts = [_moved(value.layout, rank)]
            (moved[value, rank],) = rewriter.apply(_TO_LAST, value, rank, layouts=layouts)
        return moved.get((value, rank), value)

    for node in rewriter:
        image = node.results[0] if node.results else None
        rank = len(image.layout.shape) if image else 0
        if image and rank >= 3 and _is_pooling_alone(node, images, function):
            geometry = node.call.args[1:5]
            pooled = rewriter.apply(
                _MAX_POOL,
                to_last(node.operands[0], rank),
                image.layout.shape[2:],
                *geometry,
                layouts=[_moved(image.layout, rank)],
            )
            (moved[image, rank],) = pooled
            rewriter.compute(image, _TO_FIRST, *pooled)
            images.add(image)
        elif image and rank >= 3 and _follows_an_image(node, images):
            operands = tuple(to_last(operand, rank) for operand in node.operands)
            result = moved[image, rank] = Value(_moved(image.layout, rank))
            inputs = tuple(operand.layout for operand in operands)
            call = dataclasses.replace(node.call, inputs=inputs, outputs=(result.layout,))
            if node.op is aten.constant_pad_nd.default:
                call.args = (call.args[0], [0, 0, *call.args[1]], *call.args[2:])
            rewriter.keep(dataclasses.replace(node, call=call, results=(result,)), operands)
            rewriter.compute(image, _TO_FIRST, result)
            images.add(image)
        else:
            rewriter.keep(node)
            if image and rank >= 3 and node.op in _WITH_CHANNELS_LAST:
                images.add(image)
    return rewriter.finish()


def _follows_an_image(node: Node, images: set[Value]) -> bool:
    if len(node.results) > 1 or node.call.can_fail or node.call.is_random:
        return False
    if node.op is aten.constant_pad_nd.default:
        padded_axes = len(node.call.args[1]) // 2
        return node.operands[0] in images and padded_axes <= len(node.result.layout.shape) - 2
    return (node.is_elementwise or node.is_identity) and any(
        operand in images and operand.layout.shape == node.result.layout.shape
        for operand in node.operands
    )


def _is_pooling_alone(node: Node, images: set[Value], function: Function) -> bool:
    """Max pooling whose indices nothing reads, as in inference."""
    if node.op is not aten.max_pool2d_with_indices.default or node.operands[0] not in images:
        return False
    indices = node.results[1]
    is_read = indices in function.outputs or (indices and function.readers[indices])
    return len(node.result.layout.shape) == 4 and not is_read


def _moved(layout: Layout, rank: int) -> Layout:
    batch, channels, *rest = (1,) * (rank - len(layout.shape)) + layout.shape
    return row_major((batch, *rest, channels), layout.dtype)
