"""The convolutions for which XLA's own CPU kernels take up to a hundred times ATen's time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.rules.ops import convolution
from torch_weft.compiler.rules.ops.convolution import Geometry, Sweep

_MAX_TAPS = 49  # that are written out one by one


def _is_depthwise(weight: Array, groups: int) -> bool:
    return groups > 1 and weight.shape[:2] == (groups, 1) and weight.size <= groups * _MAX_TAPS


@convolution.correlate.tuned
def depthwise_convolution(x: Array, weight: Array, sweep: Sweep) -> Array | None:
    """A weighted sum of shifted images. XLA's kernel takes one channel at a time."""
    if not _is_depthwise(weight, sweep.groups):
        return None
    gaps = [(*pad, step - 1) for pad, step in zip(sweep.pads, sweep.spread, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    kernel, weight = np.array(weight.shape[2:]), jnp.moveaxis(weight[:, 0], 0, -1)
    spans = x.shape[1:-1] - (kernel - 1) * sweep.dilation

    def term(tap: tuple[int, ...]) -> Array:
        start = np.multiply(tap, sweep.dilation)
        limits = (len(x), *start + spans, x.shape[-1])
        return lax.slice(x, (0, *start, 0), limits, (1, *sweep.stride, 1)) * weight[tap]

    return functools.reduce(lax.add, map(term, np.ndindex(*kernel)))


@convolution.gradients.tuned
def grouped_gradients(
    grad: Array, x: Array, weight: Array, geometry: Geometry
) -> tuple[Array, Array] | None:
    """Each group as a convolution of its own."""
    groups = geometry.groups
    if groups == 1 or _is_depthwise(weight, groups):
        return None
    ungrouped = functools.partial(convolution.gradients, geometry=geometry._replace(groups=1))
    grads, xs = (image.reshape(len(image), groups, -1, *image.shape[2:]) for image in (grad, x))
    weights = weight.reshape(groups, -1, *weight.shape[1:])
    grad_x, grad_weight = jax.vmap(ungrouped, (1, 1, 0), (1, 0))(grads, xs, weights)
    return grad_x.reshape(x.shape), grad_weight.reshape(weight.shape)
