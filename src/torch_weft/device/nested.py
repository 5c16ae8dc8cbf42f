"""The nested tensors that `TransformerEncoder` makes from a padded batch in evaluation.

Each is PyTorch's container over the padded batch itself, so its shapes do not depend on the
lengths. Only the operators of an encoder layer take them.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_weft.compiler.rules.ops.transformer import KEY_PADDING
from torch_weft.compiler.rules.schemas import with_defaults
from torch_weft.internals.sparse_names import borrowed_kernel
from torch_weft.internals.torch_names import OpOverload, pytree
from torch_weft.types import Kernel

aten = torch.ops.aten

_BY_POSITION = (
    aten.add.Tensor,
    aten.clone.default,
    aten.gelu.default,
    aten.linear.default,
    aten.native_dropout.default,
    aten.native_layer_norm.default,
    aten.relu.default,
)
_ATTENDING = (
    aten._native_multi_head_attention.default,
    aten._transformer_encoder_layer_fwd.default,
)
# Autograd asks for a result's sizes from a function that may not throw, so a refusal would abort.
_DESCRIBING = (
    aten._nested_tensor_size.default,
    aten._nested_tensor_storage_offsets.default,
    aten._nested_tensor_strides.default,
)
_KEY = "NestedTensorPrivateUse1"
_ONLY_IN_ENCODERS = (
    "weft has strided nested tensors only inside TransformerEncoder: use layout=torch.jagged, or "
    "a padded batch"
)
_everything_else = torch.library.Library("_", "IMPL")
_view_as_nested = borrowed_kernel(aten._nested_view_from_buffer.default, "CPU")


def install(library: torch.library.Library) -> None:
    library.impl(
        aten._nested_tensor_from_mask_left_aligned.default, _is_left_aligned, "PrivateUse1"
    )
    library.impl(aten._nested_tensor_from_mask.default, _from_mask, "PrivateUse1")
    kernels: dict[OpOverload, Kernel] = {
        **{op: functools.partial(_on_padded, op) for op in (*_BY_POSITION, *_ATTENDING)},
        **{op: borrowed_kernel(op, "NestedTensorCPU") for op in _DESCRIBING},
        aten.to_padded_tensor.default: _to_padded,
    }
    for op, kernel in kernels.items():
        library.impl(op, kernel, _KEY)
    _everything_else.fallback(_refuse, _KEY)


def _refuse(op: OpOverload, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(f"{op} cannot run: {_ONLY_IN_ENCODERS}")


def _is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    if mask.dtype != torch.bool or x.ndim != 3 or mask.shape != x.shape[:2]:
        raise RuntimeError(
            f"Expected a 3-dimensional input and a boolean mask for its first two dimensions, but "
            f"got size {list(x.shape)} and a {mask.dtype} mask of size {list(mask.shape)}"
        )
    return not (mask[:, 1:] > mask[:, :-1]).any()


def _from_mask(x: Tensor, mask: Tensor, mask_check: bool = True) -> Tensor:
    if mask_check and not _is_left_aligned(x, mask):
        raise RuntimeError("Mask must be left-aligned without gaps")
    lengths = mask.sum(1)
    is_padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return _nest(x.masked_fill(is_padding[..., None], 0), is_padding, lengths.cpu())


def _nest(padded: Tensor, is_padding: Tensor, lengths: Tensor) -> Tensor:
    padded = padded.contiguous()
    batch, positions, width = padded.shape
    storage: Any = padded.untyped_storage()
    storage.weft_nesting = (padded.shape, is_padding, lengths)
    sizes = torch.stack([lengths, torch.full_like(lengths, width)], 1)
    strides = lengths.new_tensor([width, 1]).repeat(batch, 1)
    offsets = torch.arange(batch, device="cpu") * positions * width
    return _view_as_nested(padded.view(-1), sizes, strides, offsets)


def _unnest(nested: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    storage: Any = nested.untyped_storage()
    if not hasattr(storage, "weft_nesting"):
        raise NotImplementedError(_ONLY_IN_ENCODERS)
    shape, is_padding, lengths = storage.weft_nesting
    padded = torch.empty(0, dtype=nested.dtype, device=nested.device).set_(storage)
    return padded.view(shape), is_padding, lengths


def _on_padded(op: OpOverload, *args: object, **kwargs: object) -> object:
    named = with_defaults(op, args, kwargs)
    nested = {id(x): _unnest(x) for x in named.values() if isinstance(x, Tensor) and x.is_nested}
    _, is_padding, lengths = next(iter(nested.values()))
    named = {name: nested.get(id(x), (x,))[0] for name, x in named.items()}
    if op in _ATTENDING:
        named |= {"mask": is_padding, "mask_type": KEY_PADDING}
    (result, *others), structure = pytree.tree_flatten(op(**named))
    return pytree.tree_unflatten([_nest(result, is_padding, lengths), *others], structure)


def _to_padded(nested: Tensor, padding: float, output_size: list[int] | None = None) -> Tensor:
    padded, is_padding, lengths = _unnest(nested)
    least = [len(padded), int(lengths.max()), padded.shape[2]]
    size = output_size or least
    if len(size) != 3 or any(n < m for n, m in zip(size, least, strict=True)):
        raise RuntimeError(f"output_size {size} cannot hold a nested tensor of size {least}")
    margins = [m for dim in (2, 1, 0) for m in (0, size[dim] - padded.shape[dim])]
    return aten.constant_pad_nd(
        padded.masked_fill(is_padding[..., None], padding), margins, padding
    )
