"""Scaled dot-product attention, as one node forward and one backward.

The operators are those of PyTorch's CPU flash kernel, which have a derivative and a meta kernel.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_weft.compiler.rules.context import target
from torch_weft.compiler.rules.dtypes import Array, Number, cast, is_constant, widen
from torch_weft.compiler.rules.ops.matmul import contract
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals import cudnn_attention

_BATCH = ((0, 1), (0, 1))  # operands are (batch, head, position, feature)
_CUDNN_TILE = 64
_CAUSAL_BLOCKS, _MIN_LENGTH_FOR_BLOCKS = 4, 256


def _product(a: Array, a_axis: int, b: Array, b_axis: int) -> Array:
    return contract(cast(a, b.dtype), b, (((a_axis,), (b_axis,)), _BATCH))


def _for_each_head(shared: Array, query: Array) -> Array:
    repeats = query.shape[1] // shared.shape[1]
    return shared if repeats == 1 else jnp.repeat(shared, repeats, axis=1)


def _scale(query: Array, scale: Number | None) -> Number:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _blocks(query: Array, key: Array, is_causal: bool, mask: Array | None) -> list[tuple[Any, Any]]:
    """Ranges of queries, each with the keys that it sees. This skips most of a causal mask."""
    length = query.shape[2]
    is_long_square = length == key.shape[2] >= _MIN_LENGTH_FOR_BLOCKS
    if not (is_causal and is_long_square and mask is None and target().platform == "cpu"):
        return [(np.s_[:, :, 0:], np.s_[:, :, :])]
    edges = [length * index // _CAUSAL_BLOCKS for index in range(_CAUSAL_BLOCKS + 1)]
    return [(np.s_[:, :, start:end], np.s_[:, :, :end]) for start, end in itertools.pairwise(edges)]


def _scores(
    query: Array, key: Array, first_row: int, is_causal: bool, mask: Array | None, scale: Number
) -> Array:
    scores = _product(query, 3, key, 3) * scale
    if mask is not None:
        scores = scores + widen(mask)
    if is_causal:
        row, column = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
        scores = jnp.where(column <= row + first_row, scores, -jnp.inf)
    return scores


def _with_cudnn(
    kernel: Any, operands: tuple[Array, ...], is_causal: bool, mask: Array | None, scale: Number
) -> Any:
    """What `kernel` returns, or None where cuDNN does not surely apply.

    Its logsumexp is that of the plain formula, so either forward pass suits either backward pass.
    """
    lengths = {x.shape[2] for x in operands}
    if not (
        target().platform == "cuda"
        and operands[0].dtype in (jnp.float16, jnp.bfloat16)
        and mask is None  # a row that is masked whole would give NaN
        and is_constant(scale)
        and scale > 0
        and all(length % _CUDNN_TILE == 0 for length in lengths)
        and (len(lengths) == 1 or not is_causal)
    ):
        return None
    kernel = functools.partial(kernel, is_causal=is_causal, scale=float(scale))
    try:  # JAX checks the head size, the GPU and the version of cuDNN while it traces
        jax.eval_shape(kernel, *operands)
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError):
        return None
    return kernel(*operands)


@rule(aten._scaled_dot_product_flash_attention_for_cpu, varying=("scale",))
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Array | None,
    scale: Number | None,
) -> tuple[Array, Array]:
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    options = is_causal, attn_mask, _scale(query, scale)
    if fused := _with_cudnn(cudnn_attention.forward, (query, key, value), *options):
        return fused
    parts = [
        _attend(query[rows], key[seen], value[seen], rows[2].start, *options)
        for rows, seen in _blocks(query, key, is_causal, attn_mask)
    ]
    results, log_totals = zip(*parts, strict=True)
    return jnp.concatenate(results, 2), jnp.concatenate(log_totals, 2)


def _attend(query: Array, key: Array, value: Array, *options: Any) -> tuple[Array, Array]:
    scores = _scores(query, key, *options)
    # A row that is masked whole gives zeros, not NaN.
    peak = scores.max(-1, keepdims=True)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    weights = lax.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return _product(weights, 3, value, 2) / total, (peak + lax.log(total))[..., 0]


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, varying=("scale",))
def attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    log_total: Array,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Array | None,
    scale: Number | None,
) -> tuple[Array, ...]:
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    operands = grad, query, keys, values, result, log_total
    options = is_causal, attn_mask, _scale(query, scale)
    fused = _with_cudnn(cudnn_attention.backward, operands, *options)
    grad_query, *shared = fused or _gradients(*operands, *options)
    return grad_query, *(widen(x).reshape(*key.shape[:2], -1, *x.shape[2:]).sum(2) for x in shared)


def _gradients(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    log_total: Array,
    is_causal: bool,
    mask: Array | None,
    scale: Number,
) -> tuple[Array, Array, Array]:
    along = (widen(grad) * widen(result)).sum(-1, keepdims=True)
    for_query, for_key, for_value = [], [], []
    for rows, seen in _blocks(query, key, is_causal, mask):
        scores = _scores(query[rows], key[seen], rows[2].start, is_causal, mask, scale)
        weights = lax.exp(scores - log_total[rows][..., None])
        grad_scores = weights * (_product(grad[rows], 3, value[seen], 3) - along[rows]) * scale
        unseen = [(0, 0), (0, 0), (0, key.shape[2] - scores.shape[3]), (0, 0)]
        for_query.append(_product(grad_scores, 3, key[seen], 2))
        for_key.append(jnp.pad(_product(grad_scores, 2, query[rows], 2), unseen))
        for_value.append(jnp.pad(_product(weights, 2, grad[rows], 2), unseen))
    total = functools.partial(functools.reduce, lax.add)
    return jnp.concatenate(for_query, 2), total(for_key), total(for_value)
