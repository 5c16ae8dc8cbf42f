"""cuDNN's flash attention, as JAX binds it. Operands are (batch, head, position, feature).

JAX's public function hides the logsumexp from its caller's gradient, so using it from a separate
backward operator would run the forward pass again. These names are looked up at each call: if JAX
moves them, the callers' trial fails and they take the plain formula.
"""

import importlib
import inspect
from types import ModuleType

import jax
import jax.numpy as jnp


def _bindings(is_causal: bool) -> tuple[ModuleType, object]:
    module = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    if not module.check_compute_capability("8.0"):
        raise NotImplementedError("cuDNN's flash attention needs an Ampere GPU or a later one")
    return module, module.MaskType.CAUSAL if is_causal else module.MaskType.NO_MASK


def forward(
    query: jax.Array, key: jax.Array, value: jax.Array, *, is_causal: bool, scale: float
) -> tuple[jax.Array, jax.Array]:
    """The result, and the logsumexp of each row of scores."""
    module, mask_type = _bindings(is_causal)
    result, log_total = module.dot_product_attention(
        query, key, value, scale=scale, mask_type=mask_type, qkv_layout="BNTH", return_residual=True
    )
    return result, log_total


def backward(
    grad: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    result: jax.Array,
    log_total: jax.Array,
    *,
    is_causal: bool,
    scale: float,
) -> tuple[jax.Array, ...]:
    module, mask_type = _bindings(is_causal)
    layout = module.AttentionLayout.BNTH.value
    version = module.check_cudnn_version()
    module.check_is_flash_attention(query, key, value, layout, version, False, is_training=True)
    # No bias, lengths, offsets or page tables.
    unused: list[object] = [jnp.zeros(0, query.dtype)] * 7
    rule = module._dot_product_attention_bwd_rule
    by_version: dict[str, object] = {"is_training": True}
    if "score_mod" in inspect.signature(rule).parameters:  # as jax 0.12 has it
        by_version, unused = {"score_mod": None, "cudnn_version": version}, [*unused, ()]
    gradients = rule(
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(False, False),
        mask_type=mask_type,
        layout=layout,
        sliding_window_length=None,
        return_residual=False,
        res=(query, key, value, *unused, log_total, result),
        grad_output=grad,
        **by_version,
    )
    return tuple(gradients[:3])
