"""Nests of containers, split into their weft tensors and a hashable form that holds the rest."""

import collections
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeGuard

import torch

from torch_weft.dispatch.tensors import DEVICE
from torch_weft.internals.ecosystem_names import IMMUTABLE_TYPE
from torch_weft.internals.torch_names import pytree

# A nest less its tensors: TENSOR, an `Opaque`, or (type, context, *the forms of its children).
Form = object
TENSOR = "tensor"
VALUE_TYPES = (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum)
_COMMON_VALUES = frozenset(VALUE_TYPES)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Unreplayable(Exception):
    """Says why a recording cannot stand in for its function. It never reaches the user."""

    def __init__(self, reason: str, site: str | None = None) -> None:
        super().__init__(reason)
        self.site = site  # the user's line

    def __str__(self) -> str:
        return f"{self.args[0]} (at {self.site})" if self.site else str(self.args[0])


class Incomplete(Unreplayable):
    """This recording taught something that the next one needs."""


class Opaque:
    """An object in a form, compared by identity."""

    def __init__(self, value: object) -> None:
        self.value: Any = value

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


class _Address(Opaque):
    """Equal to the `Opaque` of an object, which it does not keep alive."""

    def __init__(self, value: object) -> None:
        super().__init__(id(value))
        self._reference = weakref.ref(value) if takes_weak_reference(value) else None

    def __hash__(self) -> int:
        return int(self.value)

    def __eq__(self, other: object) -> bool:
        if self._reference is not None and self._reference() is None:
            return False
        if isinstance(other, _Address):
            return other.value == self.value and other._reference is self._reference
        return type(other) is Opaque and id(other.value) == self.value


def takes_weak_reference(value: object) -> bool:
    """One that lasts. PyTorch cannot swap a tensor that has one."""
    kind = type(value)
    is_in_python = not (kind.__flags__ & IMMUTABLE_TYPE or issubclass(kind, torch.Tensor))
    return is_in_python and bool(kind.__weakrefoffset__)


def by_address(nest: Any) -> Any:
    """An equal key for a table, from tuples and forms. It is valid while their objects live."""
    if type(nest) is tuple:
        return tuple(map(by_address, nest))
    return _Address(nest.value) if type(nest) is Opaque else nest


def is_device_tensor(value: Any) -> TypeGuard[torch.Tensor]:
    return (
        type(value) in _PLAIN_TENSORS and value.device == DEVICE and value.layout == torch.strided
    )


def split(
    value: Any, tensors: list[torch.Tensor], is_old: Callable[[object], bool] | None = None
) -> Form:
    """Append the weft tensors in `value` to `tensors`, and return its form.

    With `is_old`, an old object stays itself, and any new one of plain Python is taken apart.
    """
    kind = type(value)
    if kind in _COMMON_VALUES and not is_old:
        return (Opaque, (kind, value))
    if is_old and is_old(value) and not (isinstance(value, tuple) or is_device_tensor(value)):
        return Opaque(value)
    if kind is tuple or kind is list:
        return (kind, None, *[split(item, tensors, is_old) for item in value])
    if is_device_tensor(value):
        tensors.append(value)
        return TENSOR
    if kind is dict:
        return (kind, tuple(value), *[split(item, tensors, is_old) for item in value.values()])
    if kind is float or kind is complex:
        return (kind, repr(value))  # tells -0.0 from 0.0, and finds NaN equal to itself
    if isinstance(value, VALUE_TYPES):
        return (Opaque, (kind, value))
    if kind in pytree.SUPPORTED_NODES:
        children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
        return (kind, _Context(context), *[split(child, tensors, is_old) for child in children])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return (kind, None, *[split(item, tensors, is_old) for item in value])
    is_record = dataclasses.is_dataclass(kind) or isinstance(value, collections.UserDict)
    if (is_record or is_old) and _is_only_attributes(kind) and not callable(value):
        fields = vars(value)
        return (kind, tuple(fields), *[split(item, tensors, is_old) for item in fields.values()])
    return Opaque(value)


def _is_only_attributes(kind: type) -> bool:
    """Whether all of an instance's state is in its `__dict__`."""
    if kind is SimpleNamespace:
        return True
    is_in_python = all(not base.__flags__ & IMMUTABLE_TYPE for base in kind.__mro__[:-1])
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return bool(kind.__dictoffset__) and is_in_python and not has_slots and _has_plain_size(kind)


def _has_plain_size(kind: type) -> bool:
    """A class from an extension may be mutable, but it keeps fields of its own."""
    return kind.__basicsize__ <= Opaque.__basicsize__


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
    instance = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(instance).update(zip(context, children, strict=True))
    return instance


def objects_in(form: Any) -> Iterator[object]:
    if type(form) is Opaque:
        yield form.value
    elif form is not TENSOR:
        for part in form[2:]:
            yield from objects_in(part)
