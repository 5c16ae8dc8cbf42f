"""Nests of containers, split into their weft tensors and a hashable form that holds the rest."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch

from torch_weft.dispatch.tensors import DEVICE
from torch_weft.internals.torch_names import pytree

# A nest less its tensors: TENSOR, an `Opaque`, or (type, context, *the forms of its children).
Form = object
TENSOR = "tensor"
VALUE_TYPES = (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Unreplayable(Exception):
    """Says why a recording cannot stand in for its function. It never reaches the user."""


class Opaque:
    """An object in a form, compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value


class _Context(Opaque):
    """What a pytree node keeps beside its children: comparable, but often not hashable."""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Context) and bool(other.value == self.value)


def is_device_tensor(value: Any) -> TypeGuard[torch.Tensor]:
    return type(value) in _PLAIN_TENSORS and value.device == DEVICE and not value.is_sparse


def split(value: Any, tensors: list[torch.Tensor]) -> Form:
    """Append the weft tensors in `value` to `tensors`, and return its form."""
    kind = type(value)
    if kind is tuple or kind is list:
        return (kind, None, *[split(item, tensors) for item in value])
    if is_device_tensor(value):
        tensors.append(value)
        return TENSOR
    if kind is dict:
        return (kind, tuple(value), *[split(item, tensors) for item in value.values()])
    if kind is float or kind is complex:
        return (kind, repr(value))  # tells -0.0 from 0.0, and finds NaN equal to itself
    if isinstance(value, VALUE_TYPES):
        return (Opaque, (kind, value))
    if kind in pytree.SUPPORTED_NODES:
        children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
        return (kind, _Context(context), *[split(child, tensors) for child in children])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return (kind, None, *[split(item, tensors) for item in value])
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__") and not callable(value):
        return (kind, tuple(vars(value)), *[split(item, tensors) for item in vars(value).values()])
    return Opaque(value)


def join(form: Any, tensors: Iterator[torch.Tensor]) -> object:
    """The inverse of `split`."""
    if form is TENSOR:
        return next(tensors)
    if type(form) is Opaque:
        return form.value
    kind, context, *parts = form
    if kind is Opaque:
        return context[1]
    if kind is float or kind is complex:
        return kind(context)
    children = [join(part, tensors) for part in parts]
    if context is None:
        return kind(children) if kind is tuple or kind is list else kind(*children)
    if type(context) is _Context:
        return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context.value)
    if kind is dict:
        return dict(zip(context, children, strict=True))
    instance = object.__new__(kind)
    vars(instance).update(zip(context, children, strict=True))
    return instance


def objects_in(form: Any) -> Iterator[object]:
    if type(form) is Opaque:
        yield form.value
    elif form is not TENSOR:
        for part in form[2:]:
            yield from objects_in(part)
