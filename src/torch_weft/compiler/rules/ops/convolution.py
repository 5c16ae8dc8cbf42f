"""Convolution in one to three dimensions, plain and transposed, and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from torch_weft.compiler.rules.context import target
from torch_weft.compiler.rules.dtypes import Array, cast, widen
from torch_weft.compiler.rules.ops.matmul import precision
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.compiler.rules.windows import per_axis
from torch_weft.internals.memory_formats import suggest_memory_format

Ints = Sequence[int]
_MAX_TAPS = 49  # that are written out one by one


def _convolve(
    x: Array,
    weight: Array,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation, output_padding = (
        per_axis(values, rank) for values in (stride, padding, dilation, output_padding)
    )
    pads, spread = [(p, p) for p in padding], [1] * rank
    if transposed:
        inputs, outputs, *kernel = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
        weight = lax.rev(weight.reshape(-1, inputs // groups, *kernel), range(2, rank + 2))
        reach = [(size - 1) * d - p for size, d, p in zip(kernel, dilation, padding, strict=True)]
        pads = [(r, r + extra) for r, extra in zip(reach, output_padding, strict=True)]
        stride, spread = spread, stride
    # Channels last is the order of XLA's fast kernels, on every platform.
    x, image = jnp.moveaxis(x, 1, -1), (0, rank + 1, *range(1, rank + 1))
    if _is_depthwise_on_cpu(weight, groups):
        gaps = [(*pad, step - 1) for pad, step in zip(pads, spread, strict=True)]
        return jnp.moveaxis(_depthwise(x, weight, stride, gaps, dilation), -1, 1)
    result = lax.conv_general_dilated(
        x,
        weight,
        stride,
        pads,
        spread,
        dilation,
        lax.ConvDimensionNumbers(image, tuple(range(rank + 2)), image),
        feature_group_count=groups,
        precision=precision(target().fast_convolution),
    )
    return jnp.moveaxis(result, -1, 1)


def _is_depthwise_on_cpu(weight: Array, groups: int) -> bool:
    is_depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
    return is_depthwise and target().platform == "cpu" and weight.size <= groups * _MAX_TAPS


def _depthwise(x: Array, weight: Array, stride: Ints, gaps: list[Any], dilation: Ints) -> Array:
    """A weighted sum of shifted images. XLA's CPU kernel takes one channel at a time."""
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    kernel, weight = np.array(weight.shape[2:]), jnp.moveaxis(weight[:, 0], 0, -1)
    spans = x.shape[1:-1] - (kernel - 1) * dilation

    def term(tap: tuple[int, ...]) -> Array:
        start = np.multiply(tap, dilation)
        limits = (len(x), *start + spans, x.shape[-1])
        return lax.slice(x, (0, *start, 0), limits, (1, *stride, 1)) * weight[tap]

    return functools.reduce(lax.add, map(term, np.ndindex(*kernel)))


def _for_kernel(x: Array) -> Array:
    return widen(x) if target().platform == "cpu" else x


def _like_cpu(x: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The CPU keeps channels last if either operand has them last; the meta kernel does not."""
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    if x.ndim == 5 and x.dtype == torch.float64:  # only oneDNN has that format in three dimensions
        formats.clear()
    return torch.empty_like(result, memory_format=next(iter(formats), torch.contiguous_format))


def _infer(x: torch.Tensor, weight: torch.Tensor, bias: Any, *geometry: Any) -> torch.Tensor:
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise RuntimeError(
                f"Input type ({x.dtype}) and {name} type ({tensor.dtype}) should be the same"
            )
    return _like_cpu(x, weight, aten.convolution(x, weight, bias, *geometry))


def _infer_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    *gradients, bias = aten.convolution_backward(grad, x, weight, *rest)
    return *(g if g is None else _like_cpu(x, weight, g) for g in gradients), bias


@rule(aten.convolution.default, infer=_infer)
def convolution(x: Array, weight: Array, bias: Array | None, *geometry: Any, out: Any) -> Array:
    if not (x.size and weight.size):
        return jnp.zeros(out.shape)
    result = widen(_convolve(_for_kernel(x), _for_kernel(weight), *geometry))
    if bias is None:
        return result
    return jnp.moveaxis(jnp.moveaxis(result, 1, -1) + widen(bias).ravel(), -1, 1)


@rule(aten.convolution_backward.default, infer=_infer_backward)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Any, *rest: Any
) -> tuple[Array, ...]:
    *geometry, _output_mask = rest  # XLA drops the gradients that are not asked for
    if not (x.size and weight.size):
        return jnp.zeros_like(x), jnp.zeros_like(weight), jnp.zeros(bias_sizes or ())
    x, weight = _for_kernel(x), _for_kernel(weight)
    grad_bias = jnp.moveaxis(widen(grad), 1, -1).sum(range(grad.ndim - 1))
    return *_gradients(cast(grad, x.dtype), x, weight, *geometry), grad_bias


def _gradients(grad: Array, x: Array, weight: Array, *geometry: Any) -> tuple[Array, Array]:
    *window, groups = geometry
    if groups == 1 or target().platform != "cpu" or _is_depthwise_on_cpu(weight, groups):
        return jax.vjp(lambda x, weight: _convolve(x, weight, *geometry), x, weight)[1](grad)
    # JAX's own gradient of a grouped weight takes XLA's CPU backend a hundred times as long.
    ungrouped = (*window, 1)
    per_group = jax.vmap(lambda g, x, w: _gradients(g, x, w, *ungrouped), (1, 1, 0), (1, 0))
    grads, xs = (image.reshape(len(image), groups, -1, *image.shape[2:]) for image in (grad, x))
    grad_x, grad_weight = per_group(grads, xs, weight.reshape(groups, -1, *weight.shape[1:]))
    return grad_x.reshape(x.shape), grad_weight.reshape(weight.shape)


@composite(aten.convolution_overrideable.default, probe=False)
def convolution_overrideable(*args: Any) -> Any:
    return aten.convolution.default(*args)


@composite(aten.convolution_backward_overrideable.default, probe=False)
def convolution_backward_overrideable(grad: Any, x: Any, weight: Any, *rest: Any) -> Any:
    return aten.convolution_backward.default(grad, x, weight, [grad.shape[1]], *rest)
