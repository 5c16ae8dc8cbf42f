"""`torch_xla.distributed.fsdp`, on PyTorch's `fully_shard`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_weft.compat import processes
from torch_weft.dispatch.tensors import DEVICE

Policy = Callable[..., bool]
# These tune torch_xla's own implementation, and change no result.
_IGNORED = frozenset(
    {
        "execute_sharding_on_init",
        "flatten_parameters",
        "mark_step_on_finalization",
        "optimization_barrier_in_backward",
        "optimization_barrier_in_forward",
        "pin_layout_in_collective_ops",
        "shard_param_on_dim_0",
    }
)


class XlaFullyShardedDataParallel(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        *,
        compute_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        auto_wrap_policy: Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        **tuning: object,
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # it takes seconds

        super().__init__()
        if unknown := sorted(set(tuning) - _IGNORED):
            raise NotImplementedError(f"weft's FSDP does not take {', '.join(unknown)}")
        processes.join(always=True)
        self.module = module.to(DEVICE)
        if auto_wrap_policy is not None:
            wrap = functools.partial(
                auto_wrapper_callable or XlaFullyShardedDataParallel,
                reshard_after_forward=reshard_after_forward,
                compute_dtype=compute_dtype,
                fp32_reduce_scatter=fp32_reduce_scatter,
            )
            _wrap_children(module, auto_wrap_policy, wrap)
        reduce_dtype = torch.float32 if fp32_reduce_scatter else None
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype)
        fully_shard(self, reshard_after_forward=reshard_after_forward, mp_policy=precision)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        norm: Any = nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return norm.full_tensor()


def _unwrapped_size(module: nn.Module) -> int:
    if isinstance(module, XlaFullyShardedDataParallel):
        return 0
    own = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    return own + sum(map(_unwrapped_size, module.children()))


def _wrap_children(parent: nn.Module, policy: Policy, wrap: Callable[..., nn.Module]) -> None:
    for name, child in list(parent.named_children()):
        if isinstance(child, XlaFullyShardedDataParallel):
            continue
        if policy(module=child, recurse=True, unwrapped_params=_unwrapped_size(child)):
            _wrap_children(child, policy, wrap)
            if policy(module=child, recurse=False, unwrapped_params=_unwrapped_size(child)):
                setattr(parent, name, wrap(child))


def size_based_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, min_num_params: float = 1e8
) -> bool:
    """Attention reads its children's weights without calling them, and a list is never called."""
    if recurse and isinstance(module, nn.MultiheadAttention):
        return False
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return unwrapped_params >= min_num_params and (recurse or not is_container)


def transformer_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    transformer_layer_cls: Collection[type[nn.Module]],
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def checkpoint_module(module: nn.Module) -> nn.Module:
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return module
