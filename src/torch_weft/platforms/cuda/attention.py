"""Half-precision attention by cuDNN.

Its logsumexp is that of the plain formula, so either forward pass suits either backward pass.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from torch_weft.compiler.rules.dtypes import Array, is_constant
from torch_weft.compiler.rules.ops import attention
from torch_weft.compiler.rules.ops.attention import Scoring
from torch_weft.internals import cudnn_attention as cudnn

R = TypeVar("R")
_TILE = 64


@attention.attend.tuned
def cudnn_attention(scoring: Scoring, *operands: Array) -> tuple[Array, Array] | None:
    return _where_it_surely_applies(cudnn.forward, scoring, operands)


@attention.gradients.tuned
def cudnn_attention_gradients(scoring: Scoring, *operands: Array) -> tuple[Array, ...] | None:
    return _where_it_surely_applies(cudnn.backward, scoring, operands)


def _where_it_surely_applies(
    kernel: Callable[..., R], scoring: Scoring, operands: tuple[Array, ...]
) -> R | None:
    is_causal, mask, scale = scoring
    lengths = {x.shape[2] for x in operands}
    if not (
        operands[0].dtype in (jnp.float16, jnp.bfloat16)
        and mask is None  # a row that is masked whole would give NaN
        and is_constant(scale)
        and scale > 0
        and all(length % _TILE == 0 for length in lengths)
        and (len(lengths) == 1 or not is_causal)
    ):
        return None
    kernel = functools.partial(kernel, is_causal=is_causal, scale=float(scale))
    try:  # JAX checks the head size, the GPU and the version of cuDNN while it traces
        jax.eval_shape(kernel, *operands)
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError):
        return None
    return kernel(*operands)
