"""What kind of thing a Python object is, and what C code can reach through it."""

import collections
import functools
import gc
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
)
from typing import Any

import torch

from torch_weft.diagnostics.events import LIBRARY_PATHS
from torch_weft.internals.capture_names import wrapped_in_cache
from torch_weft.replay import places
from torch_weft.replay.nests import IMMUTABLE_TYPE

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, object, type(...)}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
SEQUENCES = (list, collections.deque)
_HEAP_TYPE = 1 << 9  # a flag of a class
_ITEM_METHODS = ("get", "__getitem__", "__setitem__")


def table_of(proxy: object) -> Any:
    """The mapping behind a `mappingproxy`."""
    return gc.get_referents(proxy)[0]


def is_dictionary_view(kind: type) -> bool:
    return kind is MappingProxyType or kind.__name__.startswith(("dict_", "odict_"))


def unproxied(value: Any) -> Any:
    return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value


def parts_of(value: Any) -> Iterable[object]:
    """What C code can reach through `value` without naming an attribute."""
    kind = type(value)
    if issubclass(kind, dict):
        return (*dict.keys(value), *dict.values(value))
    if issubclass(kind, (tuple, set, frozenset, *SEQUENCES)):
        return places.members(value)
    if kind is SimpleNamespace:
        return [vars(value)]
    is_method_in_c = kind is MethodType and type(value.__func__) is not FunctionType
    if is_method_in_c or kind in (BuiltinMethodType, MethodWrapperType):
        return [value.__self__]
    if kind in (operator.attrgetter, operator.methodcaller):
        return [repr(value)]  # it has the names
    return gc.get_referents(value) if holds_references(value) or kind is functools.partial else ()


def keeps_attributes_as_items(kind: type) -> bool:
    """As after `__getattr__ = dict.get`, which runs no Python."""
    methods = (getattr(kind, name, None) for name in ("__getattr__", "__setattr__"))
    return any(getattr(method, "__name__", "") in _ITEM_METHODS for method in methods)


def is_plain_key(key: object) -> bool:
    """Whether a guard may keep `key`, and look it up without running the user's code."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    return type(key) in ATOMS or isinstance(key, type | FunctionType | str)


def holds_references(value: object) -> bool:
    """For the standard library's iterators, views, queues and caches, which are written in C."""
    kind = type(value)
    if (function := wrapped_in_cache(value)) is not None:
        return not _is_library_function(function)
    is_in_c = kind.__flags__ & IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE
    if not is_in_c or kind is GeneratorType:
        return False
    is_holder = kind.__module__ in ("itertools", "_queue", "operator", "_collections")
    is_view = is_dictionary_view(kind)
    return is_holder or is_view or (kind.__module__ == "builtins" and issubclass(kind, Iterator))


def _is_library_function(function: Callable[..., object]) -> bool:
    """Others fill a library's cache too, so only the entries that a step uses are guarded."""
    code = getattr(function, "__code__", None)
    return code is None or code.co_filename.startswith(LIBRARY_PATHS)
