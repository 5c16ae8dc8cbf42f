"""Embedding tables."""

from typing import Any

import jax.numpy as jnp

from torch_weft.lowerings.context import require
from torch_weft.lowerings.dtypes import Array, widen
from torch_weft.lowerings.table import aten, rule


@rule(aten.embedding, can_fail=True)
def embedding(weight: Array, indices: Array, *gradient_options: Any, out: Any) -> Array:
    rows = len(weight)
    message = f"index {{}} is out of range for an embedding of {rows} rows"
    require((indices >= 0) & (indices < rows), IndexError, message, indices)
    return weight.at[indices].get(mode="clip") if out.size and rows else jnp.zeros(out.shape)


@rule(aten.embedding_dense_backward)
def embedding_backward(
    grad: Array, indices: Array, rows: int, padding_index: int, scale_by_frequency: bool
) -> Array:
    indices = indices.ravel()
    grad = widen(grad).reshape(indices.size, grad.shape[-1])
    if scale_by_frequency:
        grad = grad / jnp.zeros(rows, grad.dtype).at[indices].add(1)[indices, None]
    if padding_index >= 0:
        indices = jnp.where(indices == padding_index, rows, indices)
    return jnp.zeros((rows, grad.shape[1]), grad.dtype).at[indices].add(grad, mode="drop")
