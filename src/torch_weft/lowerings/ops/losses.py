"""Loss functions and their gradients."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.context import require
from torch_weft.lowerings.dtypes import Array, cast, widen
from torch_weft.lowerings.table import aten, rule

NONE, MEAN, SUM = range(3)  # ATen's codes for `reduction`


def _reduce(loss: Array, reduction: int) -> Array:
    return loss if reduction == NONE else loss.mean() if reduction == MEAN else loss.sum()


@rule(aten.mse_loss)
def mse_loss(x: Array, target: Array, reduction: int) -> Array:
    return _reduce(jnp.square(widen(x) - widen(target)), reduction)


@rule(aten.mse_loss_backward)
def mse_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    scale = 2 / max(x.size, 1) if reduction == MEAN else 2
    return scale * (widen(x) - widen(target)) * widen(grad)


def _class_axis(x: Array) -> int:
    return min(1, x.ndim - 1)


def _labels(x: Array, target: Array, weight: Array | None, ignore_index: int) -> tuple[Any, ...]:
    """The labels, whether each counts, and its weight; all with a class axis of size 1."""
    axis = _class_axis(x)
    target = cast(target, jnp.int64).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    counts = target != ignore_index
    weights = 1 if weight is None else widen(weight).ravel().at[target].get(mode="clip")
    return target, counts, cast(jnp.where(counts, weights, 0), widen(x).dtype)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward, can_fail=True)
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int, *, out: Any
) -> tuple[Array, Array]:
    axis = _class_axis(x)
    target, counts, weights = _labels(x, target, weight, ignore_index)
    in_range = (target >= 0) & (target < x.shape[axis])
    require(in_range | ~counts, IndexError, "Target {} is out of bounds.", target)
    picked = widen(jnp.take_along_axis(x, target, axis, mode="clip"))
    losses = jnp.where(counts, -picked * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses.reshape(out[0].shape), jnp.zeros(())
    total = weights.sum()
    return losses.sum() / total if reduction == MEAN else losses.sum(), total


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    target, counts, weights = _labels(x, target, weight, ignore_index)
    grad = widen(grad).reshape(target.shape if reduction == NONE else ())
    if reduction == MEAN:
        grad = grad / widen(total_weight)
    # A comparison fuses into the softmax's gradient; a scatter would be stored whole.
    is_label = lax.broadcasted_iota(jnp.int32, x.shape, _class_axis(x)) == cast(target, jnp.int32)
    return jnp.where(is_label, jnp.where(counts, -grad * weights, 0), 0)
