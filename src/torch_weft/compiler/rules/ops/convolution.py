"""Convolution in one to three dimensions, plain and transposed, and its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results, refuse_if, swept_shape, to_sizes
from torch_weft.compiler.rules.context import overridable, target
from torch_weft.compiler.rules.dtypes import Array, ArrayType, cast, widen
from torch_weft.compiler.rules.ops.matmul import as_factor, precision
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.compiler.rules.windows import per_axis
from torch_weft.internals.lazy_jax import jax, jnp, lax
from torch_weft.internals.memory_formats import suggest_memory_format
from torch_weft.types import Nest

Ints = Sequence[int]


class Geometry(NamedTuple):
    """The operators' arguments."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int


class Sweep(NamedTuple):
    """A plain convolution's, with an entry per axis. A transposed one spreads its input out."""

    stride: Ints
    pads: Sequence[tuple[int, int]]
    spread: Ints
    dilation: Ints
    groups: int


def _convolve(x: Array, weight: Array, geometry: Geometry, is_general: bool = False) -> Array:
    rank, groups = x.ndim - 2, geometry.groups
    stride, padding, dilation, output_padding = (
        per_axis(values, rank) for values in (*geometry[:3], geometry.output_padding)
    )
    sweep = Sweep(stride, [(p, p) for p in padding], [1] * rank, dilation, groups)
    if geometry.transposed:
        inputs, outputs, *kernel = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
        weight = lax.rev(weight.reshape(-1, inputs // groups, *kernel), range(2, rank + 2))
        reach = [(size - 1) * d - p for size, d, p in zip(kernel, dilation, padding, strict=True)]
        pads = [(r, r + extra) for r, extra in zip(reach, output_padding, strict=True)]
        sweep = sweep._replace(stride=sweep.spread, pads=pads, spread=stride)
    apply = correlate.general if is_general else correlate
    return jnp.moveaxis(apply(jnp.moveaxis(x, 1, -1), weight, sweep), -1, 1)


@overridable
def correlate(x: Array, weight: Array, sweep: Sweep) -> Array:
    """On images with their channels last: the order of XLA's fast kernels, on every platform."""
    image = (0, x.ndim - 1, *range(1, x.ndim - 1))
    return lax.conv_general_dilated(
        x,
        weight,
        *sweep[:4],
        lax.ConvDimensionNumbers(image, tuple(range(x.ndim)), image),
        feature_group_count=sweep.groups,
        precision=precision(target().fast_convolution),
    )


def _like_cpu(x: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The CPU keeps channels last if either operand has them last; the meta kernel does not."""
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    if x.ndim == 5 and x.dtype == torch.float64:  # only oneDNN has that format in three dimensions
        formats.clear()
    return torch.empty_like(result, memory_format=next(iter(formats), torch.contiguous_format))


def _infer(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: object
) -> torch.Tensor:
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise RuntimeError(
                f"Input type ({x.dtype}) and {name} type ({tensor.dtype}) should be the same"
            )
    return _like_cpu(x, weight, aten.convolution(x, weight, bias, *geometry))


def _infer_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: object
) -> Nest:
    *found, bias = aten.convolution_backward(grad, x, weight, *rest)
    return *(g if g is None else _like_cpu(x, weight, g) for g in found), bias


def _convolution_axes(node: PaddedCall) -> Results:
    """Zeros in the padding are what the true image has beyond its edge."""
    x, weight, grad = node["input"], node["weight"], node.get("grad_output")
    refuse_if(weight.varying() or not x.layout.numel)
    image = range(2, x.ndim)
    node.pack(x, image)
    swept = swept_shape(aten.convolution.default, x, weight, None, *map(node.get, Geometry._fields))
    if grad is None:
        [result] = node.run(input=x.filled(0, image), shapes=[[x.dims[0], *swept[1:]]])
        return [to_sizes(result, node.shapes[0], image)]
    return node.run(grad_output=to_sizes(grad.filled(0), swept, image), input=x.filled(0))


@rule(aten.convolution.default, infer=_infer, axes=_convolution_axes)
def convolution(
    x: Array, weight: Array, bias: Array | None, *geometry: Any, out: ArrayType
) -> Array:
    if not (x.size and weight.size):
        return jnp.zeros(out.shape)
    result = widen(_convolve(as_factor(x), as_factor(weight), Geometry(*geometry)))
    if bias is None:
        return result
    return jnp.moveaxis(jnp.moveaxis(result, 1, -1) + widen(bias).ravel(), -1, 1)


@rule(aten.convolution_backward.default, infer=_infer_backward, axes=_convolution_axes)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Ints | None, *rest: Any, out: list[ArrayType]
) -> tuple[Array, ...]:
    *geometry, _output_mask = rest  # XLA drops the gradients that are not asked for
    if not (x.size and weight.size):
        return jnp.zeros_like(x), jnp.zeros_like(weight), jnp.zeros(bias_sizes or ())
    x, weight = as_factor(x), as_factor(weight)
    grad_bias = jnp.moveaxis(widen(grad), 1, -1).sum(range(grad.ndim - 1))
    find = _transposed_gradients if Geometry(*geometry).transposed else gradients
    grad_x, grad_weight = find(cast(grad, x.dtype), x, weight, Geometry(*geometry))
    # Beside a bias's gradient the CPU may give the weight's unasked, and then with an extra axis.
    return grad_x, grad_weight.reshape(out[1].shape) if out[1] else grad_weight, grad_bias


def _transposed_gradients(
    grad: Array, x: Array, weight: Array, geometry: Geometry
) -> tuple[Array, Array]:
    """By the plain convolution that it transposes, which multiplies no zeros between the pixels."""
    plain = geometry._replace(transposed=False)
    grad_x = _convolve(grad, weight, plain)  # output padding may leave it longer than `x`
    margins = [(0, longer - size) for longer, size in zip(grad_x.shape, x.shape, strict=True)]
    _, grad_weight = gradients(jnp.pad(x, margins), grad, weight, plain)
    return lax.slice(grad_x, [0] * x.ndim, x.shape), grad_weight


@overridable
def gradients(grad: Array, x: Array, weight: Array, geometry: Geometry) -> tuple[Array, Array]:
    """Of a convolution that is not transposed."""
    return jax.vjp(lambda x, weight: _convolve(x, weight, geometry, is_general=True), x, weight)[1](
        grad
    )


@composite(aten.convolution_overrideable.default, probe=False)
def convolution_overrideable(*args: object) -> torch.Tensor:
    return aten.convolution.default(*args)


@composite(aten.convolution_backward_overrideable.default, probe=False)
def convolution_backward_overrideable(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: object
) -> Nest:
    return aten.convolution_backward.default(grad, x, weight, [grad.shape[1]], *rest)
