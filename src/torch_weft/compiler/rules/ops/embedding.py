"""Embedding tables."""

from torch_weft.compiler.rules.axes import PaddedCall, Results, for_reading, refuse_if
from torch_weft.compiler.rules.context import require
from torch_weft.compiler.rules.dtypes import Array, ArrayType, Number, cast, widen
from torch_weft.compiler.rules.indices import read_at, reduce_at, require_in_bounds
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jnp


def _embedding_axes(node: PaddedCall) -> Results:
    return node.run(indices=for_reading(node, node.x, 0, node["indices"]))


@rule(aten.embedding, can_fail=True, axes=_embedding_axes)
def embedding(weight: Array, indices: Array, *gradient_options: object, out: ArrayType) -> Array:
    rows = len(weight)
    message = f"index {{}} is out of range for an embedding of {rows} rows"
    require((indices >= 0) & (indices < rows), IndexError, message, indices)
    return read_at(weight, (indices,), out)


def _backward_axes(node: PaddedCall) -> Results:
    refuse_if(node["scale_grad_by_freq"] or not isinstance(node["num_weights"], int))
    return node.run(grad_output=node.x.filled(0), indices=node["indices"].filled(0))


@rule(aten.embedding_dense_backward, axes=_backward_axes)
def embedding_backward(
    grad: Array, indices: Array, rows: int, padding_index: int, scale_by_frequency: bool
) -> Array:
    indices = indices.ravel()
    grad = widen(grad).reshape(indices.size, grad.shape[-1])
    if scale_by_frequency and rows:
        grad = grad / jnp.zeros(rows, grad.dtype).at[indices].add(1)[indices, None]
    if padding_index >= 0:
        indices = jnp.where(indices == padding_index, rows, indices)
    return reduce_at(jnp.zeros((rows, grad.shape[1]), grad.dtype), (indices,), grad, "sum")


@rule(aten.embedding_renorm.default, can_fail=True, varying=("max_norm",))
def embedding_renorm(weight: Array, indices: Array, max_norm: Number, norm_type: float) -> Array:
    require_in_bounds(indices, 0, len(weight), wraps=True)
    if not weight.size:
        return weight
    rows = widen(weight.at[indices].get(mode="clip"))
    norms = jnp.linalg.norm(rows, norm_type, axis=-1, keepdims=True)
    limit = cast(max_norm, norms.dtype)
    scaled = jnp.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return reduce_at(weight, (indices,), scaled, None)
