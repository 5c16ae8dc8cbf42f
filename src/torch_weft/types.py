"""The few types that every layer speaks of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

Scalar: TypeAlias = int | float
Shape: TypeAlias = Sequence[int]
# Tensors and plain values, in tuples, lists and dicts to any depth.
Nest: TypeAlias = (
    "torch.Tensor | complex | str | Sequence[Nest] | Mapping[str, Nest] | Mapping[int, Nest] | None"
)
# An operator's schema fixes the types of these, and only at run time.
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]
Kernel: TypeAlias = Callable[..., Any]
