"""Layer and batch normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.dtypes import Array, Number, widen
from torch_weft.lowerings.table import aten, rule


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * widen(weight)
    return x if bias is None else x + widen(bias)


@rule(aten.native_layer_norm, varying=("eps",))
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: Number
) -> tuple[Array, Array, Array]:
    x = widen(x)
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = lax.rsqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    scale: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: Sequence[bool],
) -> tuple[Array, Array, Array]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, scale = widen(grad), widen(scale)
    normal = (widen(x) - widen(mean)) * scale
    weighted = _affine(grad, weight, None)
    along = (weighted * normal).mean(inner, keepdims=True)
    grad_x = scale * (weighted - weighted.mean(inner, keepdims=True) - normal * along)
    return grad_x, (grad * normal).sum(outer), grad.sum(outer)


def _per_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [v if v is None else widen(v).reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _other_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _infer_batch_norm(*args: Any) -> Any:
    """In evaluation the CPU saves no statistics, whereas the meta kernel does."""
    result, mean, scale = aten.native_batch_norm(*args)
    training = args[5]
    return (result, mean, scale) if training else (result, mean.new_empty(0), scale.new_empty(0))


@rule(
    aten.native_batch_norm.default,
    varying=("momentum", "eps"),
    mutates=("running_mean", "running_var"),
    infer=_infer_batch_norm,
)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> list[Array]:
    x = widen(x)
    running = [v for v in (running_mean, running_var) if v is not None]
    if training:
        mean, variance = _moments(x, _other_axes(x))
        count = math.prod(x.shape[axis] for axis in _other_axes(x))
        unbiased = variance * count / (count - 1)
        running = [
            momentum * new.ravel() + (1 - momentum) * widen(old)
            for old, new in ((running_mean, mean), (running_var, unbiased))
            if old is not None
        ]
    else:
        mean, variance = _per_channel(x, running_mean, running_var)
    scale = lax.rsqrt(variance + eps)
    result = _affine((x - mean) * scale, *_per_channel(x, weight, bias))
    return [result, mean.ravel(), scale.ravel(), *running]


@rule(aten.native_batch_norm_backward.default, varying=("eps",))
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    saved_mean: Array | None,
    saved_scale: Array | None,
    training: bool,
    eps: Number,
    output_mask: Sequence[bool],
) -> tuple[Array, Array, Array]:
    if training:
        mean, scale = _per_channel(x, saved_mean, saved_scale)
    else:
        mean, variance = _per_channel(x, running_mean, running_var)
        scale = lax.rsqrt(variance + eps)
    grad, normal = widen(grad), (widen(x) - mean) * scale
    grad_bias = grad.sum(_other_axes(x), keepdims=True)
    grad_weight = (grad * normal).sum(_other_axes(x), keepdims=True)
    if training:
        count = math.prod(x.shape[axis] for axis in _other_axes(x))
        grad = grad - grad_bias / count - normal * (grad_weight / count)
    grad_x = grad * _affine(scale, *_per_channel(x, weight, None))
    return grad_x, grad_weight.ravel(), grad_bias.ravel()
