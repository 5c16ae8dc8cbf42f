"""`torch.autocast("weft")`, with CUDA's policy: which operators run in which precision."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeGuard

import torch

from torch_weft.compiler.rules.schemas import with_defaults
from torch_weft.dispatch.signatures import tensors_in
from torch_weft.dispatch.tensors import DEVICE_TYPE, is_weft
from torch_weft.internals.ecosystem_names import without_autocast
from torch_weft.internals.torch_names import OpOverload, has_kernel, overloads
from torch_weft.types import Args, Kernel, Kwargs

# Given the operator and its arguments, the dtype to cast them to, or None to leave them.
Policy = Callable[[OpOverload, Args, Kwargs], torch.dtype | None]

_KEY = "AutocastPrivateUse1"


def _is_eligible(value: object) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(value, torch.Tensor)
        and is_weft(value)
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _lower_precision(*_: object) -> torch.dtype:
    return torch.get_autocast_dtype(DEVICE_TYPE)


def _float32(*_: object) -> torch.dtype:
    return torch.float32


def _float32_unless_given(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    return torch.float32 if with_defaults(op, args, kwargs).get("dtype") is None else None


def _widest(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors_in(args, kwargs) if _is_eligible(tensor))
    return functools.reduce(torch.promote_types, dtypes, _lower_precision())


def _banned(*_: object) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid."
    )


_POLICIES: dict[Policy, str] = {
    _lower_precision: """
        _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
        addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell
        linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell
        rnn_tanh_cell scaled_dot_product_attention
    """,
    _float32: """
        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin
        binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity dist
        erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss
        layer_norm linalg_matrix_sqrth log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
        multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm
        nuclear_norm pdist poisson_nll_loss pow reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss
        soft_margin_loss softplus tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d
        upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d
    """,
    _float32_unless_given: """
        cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum
    """,
    _widest: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
    """,
    _banned: "binary_cross_entropy",
}


def _operators(names: str) -> Iterator[OpOverload]:
    """The overloads that CUDA autocasts in the installed version of PyTorch."""
    for name in names.split():
        if packet := getattr(torch.ops.aten, name, None):
            yield from (op for op in overloads(packet) if has_kernel(op, "AutocastCUDA"))


def _cast(value: object, dtype: torch.dtype) -> object:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _kernel(op: OpOverload, policy: Policy) -> Kernel:
    def cast_first(*args: object, **kwargs: object) -> object:
        dtype = policy(op, args, kwargs)
        with without_autocast():
            if dtype is None:
                return op(*args, **kwargs)
            cast_kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
            return op(*(_cast(value, dtype) for value in args), **cast_kwargs)

    return cast_first


_everything_else = torch.library.Library("_", "IMPL")


def install(aten: torch.library.Library) -> None:
    _everything_else.fallback(torch.library.fallthrough_kernel, _KEY)
    for policy, names in _POLICIES.items():
        for op in _operators(names):
            aten.impl(op, _kernel(op, policy), _KEY)
