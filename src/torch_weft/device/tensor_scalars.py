"""Lets optimizers, which are written for Python numbers, compute with 0-dim device tensors."""

import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.optim import ASGD, Optimizer, RAdam, Rprop
from torch.overrides import TorchFunctionMode

from torch_weft.compiler.rules.dtypes import widen_tensor
from torch_weft.dispatch.tensors import DEVICE
from torch_weft.types import Kwargs

Comparison = Callable[[Any, Any], bool]
_COMPARISONS: dict[str, Comparison] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def settings_for(optimizer: Optimizer) -> Kwargs:
    """The options, where a group has them, under which no such tensor is read on the host."""
    # Only these branch on their state. Adam's `capturable` form divides by the rate, 0 included.
    branches = isinstance(optimizer, ASGD | RAdam | Rprop)
    return {"foreach": False, "capturable": True} if branches else {"foreach": False}


def _is_scalar(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.device == DEVICE and value.numel() == 1


class TensorScalars(TorchFunctionMode):
    """PyTorch would read such a tensor on the host wherever it expects a number."""

    def __init__(self, defers_items: bool) -> None:
        super().__init__()
        self.numbers: set[int] = set()  # the ids of tensors that stand for a group's numbers
        # By a tensor's id, what answers its comparisons with numbers without the device.
        self.comparers: dict[int, Callable[[Comparison, float], bool]] = {}
        self._defers_items = defers_items

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        name, options = getattr(func, "__name__", "").strip("_"), dict(kwargs or {})
        if name in _COMPARISONS and id(args[0]) in self.comparers:
            if isinstance(args[1], int | float):
                return self.comparers[id(args[0])](_COMPARISONS[name], args[1])
        elif name == "item" and self._defers_items and _is_scalar(args[0]):
            return args[0].to(torch.float64, copy=True).reshape(())
        elif name == "to" and id(args[0]) in self.numbers:
            return args[0]  # in bfloat16, a beta of 0.999 would be 1
        elif name == "rpow" and _is_scalar(args[0]):
            return func(args[0].double(), args[1])  # RAdam subtracts `beta ** step` from 1
        elif name == "add" and _is_scalar(options.get("alpha")):
            # A kernel applies its scalar in float32 at least. In float16 the product may underflow.
            return func(args[0], widen_tensor(args[1]) * options["alpha"]).to(args[0].dtype)
        elif name in ("addcmul", "addcdiv") and _is_scalar(options.get("value")):
            scaled = widen_tensor(args[1]) * options["value"]
            return func(args[0], scaled, args[2]).to(args[0].dtype)
        elif name == "foreach_lerp" and func is torch._foreach_lerp_ and _is_scalar(args[2]):
            for start, end in zip(args[0], args[1], strict=True):
                start.lerp_(end, args[2])
            return None
        return func(*args, **options)


def extreme(choose: Callable[..., object], beats: Comparison) -> Callable[..., object]:
    """`max` or `min` that leaves the choice to the device. As in Python, a NaN beats nothing."""

    def either(*values: Any) -> object:
        if len(values) != 2 or not any(map(_is_scalar, values)):
            return choose(*values)
        first, second = values
        return torch.where(beats(second, first), second, first)  # type: ignore[call-overload]

    return either
