"""Checks on scalar values, which are no part of a signature and so must run on every call."""

import functools

import torch

from torch_weft.internals.torch_names import OpOverload, plain_kernels


@functools.lru_cache(maxsize=1024, typed=True)
def refuse_what_cpu_refuses(
    op: OpOverload, self_dtype: torch.dtype | None, *args: object, **kwargs: object
) -> None:
    """Raise what `op` raises for a tiny CPU tensor of `self_dtype`, which is None for a factory."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        kwargs["generator"] = torch.Generator()  # not the user's
    with plain_kernels():
        if self_dtype is None:
            op(*args, **kwargs, device="cpu")
        else:
            op(torch.empty(2, dtype=self_dtype, device="cpu"), *args, **kwargs)
