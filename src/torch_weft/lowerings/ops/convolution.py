"""Convolution in one to three dimensions, plain and transposed, and its gradients."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from torch_weft.internals.memory_formats import suggest_memory_format
from torch_weft.lowerings.context import target
from torch_weft.lowerings.dtypes import Array, cast, widen
from torch_weft.lowerings.ops.matmul import precision
from torch_weft.lowerings.table import aten, composite, rule
from torch_weft.lowerings.windows import per_axis

Ints = Sequence[int]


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
    return lax.conv_general_dilated(
        x,
        weight,
        stride,
        pads,
        spread,
        dilation,
        feature_group_count=groups,
        precision=precision(target().fast_convolution),
    )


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
    return result if bias is None else result + widen(bias).reshape(-1, *[1] * (x.ndim - 2))


@rule(aten.convolution_backward.default, infer=_infer_backward)
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Any, *rest: Any
) -> tuple[Array, ...]:
    *geometry, _output_mask = rest  # XLA drops the gradients that are not asked for
    if not (x.size and weight.size):
        return jnp.zeros_like(x), jnp.zeros_like(weight), jnp.zeros(bias_sizes or ())
    x, weight = _for_kernel(x), _for_kernel(weight)
    _, pull_back = jax.vjp(lambda x, weight: _convolve(x, weight, *geometry), x, weight)
    return *pull_back(cast(grad, x.dtype)), widen(grad).sum((0, *range(2, grad.ndim)))


@composite(aten.convolution_overrideable.default, probe=False)
def convolution_overrideable(*args: Any) -> Any:
    return aten.convolution.default(*args)


@composite(aten.convolution_backward_overrideable.default, probe=False)
def convolution_backward_overrideable(grad: Any, x: Any, weight: Any, *rest: Any) -> Any:
    return aten.convolution_backward.default(grad, x, weight, [grad.shape[1]], *rest)
