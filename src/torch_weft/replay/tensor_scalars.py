"""Lets code that was written for Python numbers compute with 0-dim device tensors instead."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_weft.replay.nests import is_device_tensor
from torch_weft.types import Kwargs

Comparison = Callable[[Any, Any], bool]
_COMPARISONS: dict[str, Comparison] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


class TensorScalars(TorchFunctionMode):
    """PyTorch would read such a tensor on the host wherever it expects a number."""

    def __init__(self, defers_items: bool) -> None:
        super().__init__()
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
        elif name == "item" and self._defers_items and is_device_tensor(args[0]):
            return args[0].to(torch.float64, copy=True).reshape(())
        elif name == "add" and is_device_tensor(options.get("alpha")):
            is_in_place = func.__name__.endswith("_")
            add: Any = torch.Tensor.addcmul_ if is_in_place else torch.addcmul
            return add(*args, options["alpha"]).to(args[0].dtype)
        elif name in ("addcmul", "addcdiv") and is_device_tensor(options.get("value")):
            return func(args[0], args[1] * options["value"], args[2]).to(args[0].dtype)
        elif name == "foreach_lerp" and func is torch._foreach_lerp_ and is_device_tensor(args[2]):
            for start, end in zip(args[0], args[1], strict=True):
                start.lerp_(end, args[2])
            return None
        return func(*args, **options)


def extreme(choose: Callable[..., object], bound: str) -> Callable[..., object]:
    """`max` or `min` that leaves the choice to the device. `bound` is `clamp`'s keyword for it."""

    def either(*values: Any) -> object:
        tensors = [value for value in values if is_device_tensor(value)]
        if len(values) != 2 or not tensors:
            return choose(*values)
        other = values[1] if values[0] is tensors[0] else values[0]
        return tensors[0].clamp(**{bound: other})

    return either
