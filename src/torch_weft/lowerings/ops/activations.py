"""Activation functions and their gradients."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.dtypes import Array, cast, widen
from torch_weft.lowerings.elementwise import elementwise
from torch_weft.lowerings.table import aten, rule

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@elementwise(aten.relu)
def relu(x: Array) -> Array:
    return jnp.maximum(x, jnp.zeros((), x.dtype))


@elementwise(aten.threshold_backward, operands=2)
def threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


elementwise(aten.sigmoid)(lax.logistic)


@elementwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj((1 - y) * y)


@elementwise(aten.tanh_backward)
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@elementwise(aten.silu)
def silu(x: Array) -> Array:
    return x / (1 + lax.exp(-x))


@elementwise(aten.silu_backward.default)
def silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


@elementwise(aten.gelu)
def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3)))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@elementwise(aten.gelu_backward)
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        t = lax.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))
        slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return grad * 0.5 * (1 + t + x * (1 - t * t) * slope)
    density = lax.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return grad * (0.5 * (1 + lax.erf(x * math.sqrt(0.5))) + x * density)


def _axis(x: Array, dim: int) -> int | None:
    return dim if x.ndim else None


def _shifted(x: Array, dim: int) -> Array:
    x = widen(x)
    return x - x.max(_axis(x, dim), keepdims=True, initial=-jnp.inf)


@rule(aten._softmax)
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    weights = lax.exp(_shifted(x, dim))
    return weights / weights.sum(_axis(x, dim), keepdims=True)


@rule(aten._safe_softmax)
def safe_softmax(x: Array, dim: int, dtype: Any, *, out: Any) -> Array:
    x = cast(x, out.dtype)
    is_masked = (x == -jnp.inf).all(_axis(x, dim), keepdims=True)
    return jnp.where(is_masked, 0, softmax(x, dim, False))


@rule(aten._log_softmax)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    x = _shifted(x, dim)
    return x - lax.log(lax.exp(x).sum(_axis(x, dim), keepdims=True))


@rule(aten._softmax_backward_data)
def softmax_backward(grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    grad, y = widen(grad), widen(y)
    return y * (grad - (grad * y).sum(_axis(y, dim), keepdims=True))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    grad = widen(grad)
    return grad - lax.exp(widen(y)) * grad.sum(_axis(y, dim), keepdims=True)
