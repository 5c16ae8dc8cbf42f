"""What a call reads of its arguments. Python code is watched as it runs, but C code cannot be."""

import functools
import operator
from collections.abc import Sequence
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch

from torch_weft.patches.aliases import Translating
from torch_weft.replay.ledger import Ledger
from torch_weft.replay.nests import Unreplayable
from torch_weft.replay.purity import HOST_DRAW, PYBIND_RECORDS, module_of, obstacle_in

_BY_NAME = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "__getattribute__", "__setattr__", "__delattr__"}
)
_BY_KEY = frozenset(
    {"get", "pop", "setdefault", "__getitem__", "__setitem__", "__delitem__", "__contains__"}
)
_READS_NOTHING = frozenset({"isinstance", "issubclass", "id", "type", "callable", "super"})
_READS_LENGTH = frozenset({"len", "bool", "__len__"})
_READS_FIRST = frozenset({"append", "appendleft", "insert", "keys", "values", "items", "copy"})
_ITERATES = frozenset({"iter", "next", "list", "tuple", "enumerate", "zip", "reversed", "extend"})
_READS_ATTRIBUTES = frozenset({"format", "format_map", "dir", "__reduce_ex__", "__getstate__"})
_BUILT_IN = frozenset({"builtins", "collections", "_collections"})
# These read numbers, containers and arrays, and reach other objects through special methods.
_PLAIN_LIBRARIES = _BUILT_IN | {"torch", "numpy", "math", "itertools", "functools", "_functools"}
_PLAIN_LIBRARIES |= {"_operator", "weakref", "_weakref", "_contextvars", "_abc", "_thread", "types"}
_CALLS_ARGUMENTS = _BUILT_IN | {"itertools", "functools", "_functools", "_operator"}
_MUTATORS = frozenset(
    {"setattr", "delattr", "__setattr__", "__setitem__", "__delitem__", "setdefault", "update"}
    | {"append", "appendleft", "extend", "insert", "add", "pop", "popleft", "remove", "clear"}
)
_PLACEHOLDER = getattr(functools, "Placeholder", object())  # new in Python 3.14


def resolve(callee: Any, args: Sequence[object]) -> tuple[Any, Sequence[object]]:
    """The function that a call comes down to, and its arguments. None if it is in Python."""
    while True:
        kind = type(callee)
        if kind is FunctionType:
            return None, args
        if kind is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        elif kind is functools.partial:
            callee, args = callee.func, _with_bound(callee, args)
        elif kind is Translating:
            callee = callee.__wrapped__
        elif issubclass(kind, type):
            is_in_python = FunctionType in (type(callee.__init__), type(callee.__new__))
            return None if is_in_python else callee, args
        elif type(kind.__call__) is FunctionType:
            return None, args
        else:
            owner = getattr(callee, "__self__", None)
            is_bound = owner is not None and not isinstance(owner, ModuleType)
            is_bound = is_bound and not type(owner).__name__.startswith(PYBIND_RECORDS)
            return callee, (owner, *args) if is_bound else args


def _with_bound(partial: functools.partial, args: Sequence[object]) -> Sequence[object]:
    given = iter(args)
    bound = [next(given, arg) if arg is _PLACEHOLDER else arg for arg in partial.args]
    return (*bound, *given, *partial.keywords.values())


def changes_first(callee: object, args: Sequence[Any]) -> bool:
    """Whether C code is about to change a container or an attribute of its first argument."""
    name = getattr(callee, "__name__", None)
    if name == "setdefault" and len(args) > 1 and type(args[0]) is dict:
        return args[1] not in args[0]
    return name in _MUTATORS and bool(args) and not isinstance(args[0], torch.Tensor)


def note_call(ledger: Ledger, callee: object, module: str, args: Sequence[Any]) -> bool:
    """Of C code. True if it may also read what Python code returns to it."""
    if obstacle := obstacle_in(callee, module, args):
        raise Unreplayable(obstacle)
    name, library = getattr(callee, "__name__", ""), module.partition(".")[0]
    if library in _BUILT_IN and args and _note_exactly(ledger, name, args):
        return False
    for arg in args if library in _CALLS_ARGUMENTS else ():  # as in `map(print, lines)`
        is_in_c = type(arg) in (BuiltinFunctionType, MethodDescriptorType)
        if is_in_c and (obstacle := obstacle_in(arg, module_of(arg), ())):
            raise Unreplayable(obstacle)
    if name == "seed" and (len(args) < 2 or args[1] is None):
        raise Unreplayable(HOST_DRAW)
    if args and args[0] is torch.default_generator and _only_restores(ledger, name, args):
        return False
    reads_attributes = (
        library not in _PLAIN_LIBRARIES
        or name in _READS_ATTRIBUTES
        or any(map(_takes_names, (callee, *args)))
    )
    if hasattr(callee, "cache_info"):
        reads_attributes = False  # the cached function is watched, if it runs
    ledger.expose(tuple(args) if isinstance(callee, type) else (callee, *args), reads_attributes)
    return True


def _takes_names(value: object) -> bool:
    is_getter = type(value) in (operator.attrgetter, operator.methodcaller)
    return is_getter or value is getattr or value is hasattr or value is vars


def _note_exactly(ledger: Ledger, name: str, args: Sequence[Any]) -> bool:
    first = args[0]
    if name in _BY_NAME and len(args) > 1 and isinstance(args[1], str):
        ledger.attribute(first, args[1])
    elif name == "vars":
        ledger.attribute(first, "__dict__")
    elif name in _BY_KEY and len(args) > 1 and issubclass(type(first), dict | MappingProxyType):
        ledger.item(first, args[1])
        if name in _MUTATORS and type(first) is not dict:
            ledger.open(first)  # its order may matter
    elif name in _READS_LENGTH:
        ledger.length(first)
    elif name in _READS_FIRST:
        ledger.open(first)
    elif name in _ITERATES and not callable(first):
        for arg in args:
            ledger.open(arg)
    else:
        return name in _READS_NOTHING
    return True


def _only_restores(ledger: Ledger, name: str, args: Sequence[object]) -> bool:
    """As `checkpoint` does. The recorder compares this generator's state after the call."""
    return name == "get_state" or (name == "set_state" and not ledger.is_old(args[-1]))
