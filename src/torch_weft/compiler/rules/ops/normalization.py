"""Layer, group, batch and weight normalisation."""

import functools
import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results, apart, refuse_if
from torch_weft.compiler.rules.dtypes import Array, Number, widen
from torch_weft.compiler.rules.moments import moments
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.internals.lazy_jax import jnp, lax
from torch_weft.internals.memory_formats import suggest_memory_format
from torch_weft.sizes.values import Padded
from torch_weft.types import Shape

Tensor = torch.Tensor
Tensors = tuple[Tensor, ...]


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * widen(weight)
    return x if bias is None else x + widen(bias)


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """The CPU keeps statistics in the parameters' dtype, and its gradient expects them so."""
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None} or {x.dtype}
    allowed = ({x.dtype}, {torch.promote_types(x.dtype, torch.float32)})
    if dtypes not in allowed:
        raise RuntimeError(f"mixed dtype: the input is {x.dtype}, but the parameters are {dtypes}")
    return dtypes.pop()


def _in_same_format(x: Tensor) -> Tensor:
    """For a result like `x`, on the CPU: channels last or contiguous, and no other order."""
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


def _infer_layer_norm(
    x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensors:
    _, *statistics = aten.native_layer_norm(x, shape, weight, bias, eps)
    dtype = _statistics_dtype(x, weight, bias)
    return x.new_empty(x.shape), *(x.new_empty(s.shape, dtype=dtype) for s in statistics)


def _infer_layer_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *_, weight, bias, output_mask = rest
    pairs = zip((x, weight, bias), output_mask, strict=True)
    return tuple(like.new_empty(like.shape) if wanted else None for like, wanted in pairs)


def _layer_norm_axes(node: PaddedCall) -> Results:
    """The parameters' gradients are sums over the rows."""
    refuse_if(node["input"].varying(range(-len(node["normalized_shape"]), 0)))
    if not any(node.get("output_mask", [])[1:]):
        return node.run()
    return node.run({name: x.filled(0) for name, x in node.operands.items()})


def _normalized(x: Padded, dims: Sequence[int], eps: object) -> tuple[Padded, ...]:
    """With the mean, the variance and the scale, all of the true elements."""
    rough = x.mean(dims)
    error = (x - rough).mean(dims)  # as in `moments`
    deviations = x - rough - error
    variance = (deviations * deviations).mean(dims)
    scale = (variance + eps).elementwise(aten.rsqrt.default)
    return deviations * scale, rough + error, variance, scale


def _normalized_backward(
    grad: Padded, normal: Padded, scale: Padded, dims: Sequence[int]
) -> Padded:
    return (grad - grad.mean(dims) - normal * (grad * normal).mean(dims)) * scale


def _by_channel(x: Padded, weight: Padded | None, bias: Padded | None = None) -> Padded:
    x = x * weight.widened().along(1, x.ndim) if weight else x
    return x + bias.widened().along(1, x.ndim) if bias else x


def _beside_channels(x: Padded) -> list[int]:
    return [0, *range(2, x.ndim)]


def _affine_gradients(grad: Padded, normal: Padded) -> list[Padded]:
    return [x.sum(_beside_channels(x)) for x in (grad * normal, grad)]


@rule(aten.native_layer_norm, varying=("eps",), infer=_infer_layer_norm, axes=_layer_norm_axes)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: Number
) -> tuple[Array, Array, Array]:
    outer = x.shape[: x.ndim - len(shape)]
    # Over several axes at once, XLA's own sums add tens of thousands of terms one after another.
    mean, variance, deviations = moments(widen(x).reshape(*outer, math.prod(shape)), [-1])
    scale = lax.rsqrt(variance + eps)
    result = _affine((deviations * scale).reshape(x.shape), weight, bias)
    kept = (*outer, *[1] * len(shape))
    return result, mean.reshape(kept), scale.reshape(kept)


@rule(aten.native_layer_norm_backward, infer=_infer_layer_norm_backward, axes=_layer_norm_axes)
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


def _flat(*vectors: Array | None) -> list[Any]:
    return [v if v is None else widen(v).ravel() for v in vectors]


def _channels_last(x: Array) -> Array:
    """As the convolutions on both sides of a batch norm have them."""
    return jnp.moveaxis(widen(x), 1, -1)


def _infer_channel_gradients(
    x: Tensor, like: Tensor, output_mask: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    vector = x.new_empty(x.shape[1], dtype=like.dtype)
    pairs = zip((_in_same_format(x), vector, vector), output_mask, strict=True)
    return tuple(gradient if wanted else None for gradient, wanted in pairs)


def _infer_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: float
) -> Tensors:
    _, *statistics = aten.native_group_norm(x, weight, bias, *rest)
    dtype = _statistics_dtype(x, weight, bias)
    return _in_same_format(x), *(s.to(dtype) for s in statistics)


def _in_groups(x: Padded, groups: int) -> Padded:
    refuse_if(x.varying([1]) or not isinstance(groups, int))
    return x.reshape([x.dims[0], groups, x.layout.shape[1] // groups, *x.dims[2:]])


def _group_norm_axes(node: PaddedCall) -> Results:
    x = _in_groups(node.x.widened(), node["group"])
    normal, mean, _, scale = _normalized(x, range(2, x.ndim), node["eps"])
    return _by_channel(normal.reshape(node.x.dims), node["weight"], node["bias"]), mean, scale


def _group_norm_backward_axes(node: PaddedCall) -> Results:
    grad, x = node.x.widened(), _in_groups(node["input"].widened(), node["group"])
    mean, scale = (
        node[name].widened().spread([0, 1], [(1,)] * x.ndim) for name in ("mean", "rstd")
    )
    normal, weighted = (
        (x - mean) * scale,
        _in_groups(_by_channel(grad, node["weight"]), node["group"]),
    )
    grad_x = _normalized_backward(weighted, normal, scale, range(2, x.ndim))
    return grad_x, *_affine_gradients(grad, normal.reshape(grad.dims))


@rule(aten.native_group_norm, varying=("eps",), infer=_infer_group_norm, axes=_group_norm_axes)
def group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: Number,
) -> tuple[Array, Array, Array]:
    grouped = widen(x).reshape(batch, groups, channels // groups * area)
    normal, mean, scale = layer_norm(grouped, grouped.shape[2:], None, None, eps)
    result = _affine(normal.reshape(x.shape), *_per_channel(x, weight, bias))
    return result, mean[..., 0], scale[..., 0]


@rule(
    aten.native_group_norm_backward,
    infer=lambda grad, x, mean, *rest: _infer_channel_gradients(x, mean, rest[-1]),
    axes=_group_norm_backward_axes,
)
def group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Array | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array, Array, Array]:
    shape = (batch, groups, channels // groups, area)
    grad, mean, scale = widen(grad).reshape(shape), widen(mean), widen(scale)[..., None, None]
    normal = (widen(x).reshape(shape) - mean[..., None, None]) * scale
    weight = weight if weight is None else weight.reshape(*shape[1:3], 1)
    # Two passes over the data give the sums per channel; those per group follow from them.
    sums = grad.sum(3, keepdims=True), (grad * normal).sum(3, keepdims=True)
    offset, along = (_affine(s, weight, None).mean(2, keepdims=True) / area for s in sums)
    grad_x = scale * (_affine(grad, weight, None) - offset - normal * along)
    return grad_x.reshape(x.shape), sums[1].sum(0).ravel(), sums[0].sum(0).ravel()


def _infer_batch_norm(x: Tensor, *rest: Any) -> Tensors:
    """In evaluation the CPU saves no statistics, whereas the meta kernel does."""
    aten.native_batch_norm(x, *rest)
    training = rest[4]
    saved = x.new_empty(x.shape[1] * training, dtype=_statistics_dtype(x, *rest[:4]))
    return _in_same_format(x), saved, saved


def _infer_batch_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    like = next((t for t in rest[:5] if t is not None), x)
    return _infer_channel_gradients(x, like, rest[-1])


def _batch_norm_axes(node: PaddedCall) -> Results:
    x, dims = node.x.widened(), _beside_channels(node.x)
    if not (node["training"] and x.varying(dims)):
        return node.run()
    normal, mean, variance, scale = _normalized(x, dims, node["eps"])
    count = x.count(dims)
    news = {"running_mean": mean, "running_var": variance * count / (count - 1)}
    olds = {name: node[name].widened().along(1, x.ndim) for name in news if node[name]}
    running = [(news[name] - old) * node["momentum"] + old for name, old in olds.items()]
    return _by_channel(normal, node["weight"], node["bias"]), mean, scale, *running


def _batch_norm_backward_axes(node: PaddedCall) -> Results:
    if not node["train"]:
        return node.run(grad_out=node.x.filled(0), input=node["input"].filled(0))
    grad, x = node.x.widened(), node["input"].widened()
    mean, scale = (node[name].widened().along(1, x.ndim) for name in ("save_mean", "save_invstd"))
    normal = (x - mean) * scale
    grad_x = _normalized_backward(grad, normal, scale, _beside_channels(x))
    return _by_channel(grad_x, node["weight"]), *_affine_gradients(grad, normal)


@rule(
    aten.native_batch_norm.default,
    varying=("momentum", "eps"),
    mutates=("running_mean", "running_var"),
    infer=_infer_batch_norm,
    axes=_batch_norm_axes,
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
    x = _channels_last(x)
    running = [v for v in (running_mean, running_var) if v is not None]
    if training:
        count = math.prod(x.shape[:-1])
        mean, variance, deviations = moments(x.reshape(count, x.shape[-1]), [0])
        unbiased = variance * count / (count - 1)
        running = [
            momentum * new.ravel() + (1 - momentum) * widen(old)
            for old, new in ((running_mean, mean), (running_var, unbiased))
            if old is not None
        ]
    else:
        mean, variance = _flat(running_mean, running_var)
        deviations = x - mean
    scale = lax.rsqrt(variance + eps)
    result = _affine(deviations * scale, *_flat(weight, bias)).reshape(x.shape)
    return [jnp.moveaxis(result, -1, 1), mean.ravel(), scale.ravel(), *running]


@rule(
    aten._native_batch_norm_legit_no_training,
    varying=("momentum", "eps"),
    infer=lambda *args: _infer_batch_norm(*args[:5], False, *args[5:]),
    axes=apart,
)
def batch_norm_in_evaluation(*args: Any) -> list[Array]:
    x, weight, bias, mean, variance, momentum, eps = args
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


@composite(aten.native_batch_norm.default)
def choose_batch_norm(*args: Any) -> Tensors | NotImplementedType:
    """Evaluation goes to the operator that does not write to the running statistics."""
    *tensors, training, momentum, eps = args
    if training:
        return NotImplemented
    if tensors[3] is None or tensors[4] is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    return aten._native_batch_norm_legit_no_training(*tensors, momentum, eps)


@composite(aten._native_batch_norm_legit.default, probe=False)
def batch_norm_with_statistics(*args: object) -> Tensors:
    return aten.native_batch_norm(*args)


@composite(aten._native_batch_norm_legit.no_stats, probe=False)
def batch_norm_without_statistics(*args: object) -> Tensors:
    return aten.native_batch_norm(*args[:3], None, None, *args[3:])


def _batch_norm_with_reserve(training: bool, x: Tensor, *rest: object) -> Tensors:
    """The reserve is cuDNN's scratch memory."""
    results = aten.native_batch_norm(x, *rest[:4], training, *rest[4:])
    return *results, x.new_empty(0, dtype=torch.uint8)


for _op, _training in ((aten._batch_norm_with_update, True), (aten._batch_norm_no_update, False)):
    composite(_op.default, probe=False)(functools.partial(_batch_norm_with_reserve, _training))


@composite(aten.batch_norm_backward.default, probe=False)
def batch_norm_backward_with_reserve(*args: object) -> Tensors:
    return aten.native_batch_norm_backward(*args[:-1])


@rule(
    aten.native_batch_norm_backward.default,
    varying=("eps",),
    infer=_infer_batch_norm_backward,
    axes=_batch_norm_backward_axes,
)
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
        mean, scale = _flat(saved_mean, saved_scale)
    else:
        mean, variance = _flat(running_mean, running_var)
        scale = lax.rsqrt(variance + eps)
    grad, normal = _channels_last(grad), (_channels_last(x) - mean) * scale
    grad_bias, grad_weight = grad.sum(range(x.ndim - 1)), (grad * normal).sum(range(x.ndim - 1))
    if training:
        count = math.prod(grad.shape[:-1])
        grad = grad - grad_bias / count - normal * (grad_weight / count)
    grad_x = grad * _affine(scale, *_flat(weight, None))
    return jnp.moveaxis(grad_x, -1, 1), grad_weight, grad_bias


def _all_but(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(other for other in range(x.ndim) if other != axis % x.ndim)


@rule(aten._weight_norm_interface)
def weight_norm(direction: Array, length: Array, axis: int) -> tuple[Array, Array]:
    direction = widen(direction)
    norm = jnp.sqrt(jnp.square(direction).sum(_all_but(axis, direction), keepdims=True))
    return direction * (widen(length).reshape(norm.shape) / norm), norm.reshape(length.shape)


@rule(aten._weight_norm_interface_backward)
def weight_norm_backward(
    grad: Array, direction: Array, length: Array, norm: Array, axis: int
) -> tuple[Array, Array]:
    grad, direction = widen(grad), widen(direction)
    along = (grad * direction).sum(_all_but(axis, direction), keepdims=True)
    norm = widen(norm).reshape(along.shape)
    gain, grad_length = widen(length).reshape(along.shape) / norm, along / norm
    return gain * (grad - direction * (grad_length / norm)), grad_length.reshape(length.shape)
